"""The release's verbs, flags, variables and settings, and the fields of all that it printed as JSON or CSV."""

import json
import math
import sys

import pytest
from aiohttp import web
from mock_endpoint import Mock
from released_commands import LOAD, ROOT, asv_project, import_history, in_subprocess, json_lines, longwatch
from released_surface import command_line, csv_header, load_output, missing_fields, outputs_on_history, released

VERBS = released("commands.toml")


@pytest.fixture(scope="module")
def verbs():
    return command_line()


@pytest.fixture
def history(tmp_path):
    import_history(tmp_path)
    return tmp_path


def still_accepts(old, new):
    return (
        all(new.get(fact) == old.get(fact) for fact in ("type", "default"))
        and all(new.get(fact) == old[fact] for fact in ("variable", "many") if fact in old)
        and set(old.get("choices", ())) <= set(new.get("choices", ()))
        and new.get("min", -math.inf) <= old.get("min", -math.inf)
        and new.get("max", math.inf) >= old.get("max", math.inf)
        and new.get("required", False) <= old.get("required", False)
    )


def by_spelling(params):
    return {spelling: facts for key, facts in params.items() for spelling in (key.split() if key[0] == "-" else [key])}


@pytest.mark.parametrize("verb", VERBS)
def test_a_verb_keeps_every_argument_spelling_default_choice_and_variable(verb, verbs):
    old, new = by_spelling(VERBS[verb]), by_spelling(verbs[verb])
    assert [name for name in old if name not in new] == []
    assert {name: (old[name], new[name]) for name in old if not still_accepts(old[name], new[name])} == {}
    assert [name for name in new if name not in old and new[name].get("required")] == []


def test_export_compare_regressions_and_notify_keep_their_fields(history):
    missing = {name: missing_fields(name, output) for name, output in outputs_on_history(history).items()}
    assert missing == {"export": [], "compare": [], "regressions": [], "notify": []}


def test_the_csv_export_starts_with_the_released_columns(history):
    columns = released("fields.toml")["columns"]["export"]
    assert csv_header(longwatch(history, "export --format csv"))[: len(columns)] == columns


def test_load_keeps_its_fields(tmp_path):
    assert missing_fields("load", load_output(tmp_path)) == []


def test_doctor_keeps_its_fields_and_finds_the_kernel_cache_by_its_variable(tmp_path):
    cache = str(tmp_path / "compiled")
    report = json.loads(longwatch(tmp_path, "doctor --seconds 1 --format json", LONGWATCH_CACHE=cache))
    assert missing_fields("doctor", report) == []
    details = {finding["check"]: finding["detail"] for finding in report["findings"]}
    assert details.keys() >= {"python", "extras", "git", "asv", "database", "disk", "engine", "kernels"}
    assert cache in details["kernels"]


def test_bisect_keeps_its_fields_in_a_project_that_names_the_plugin(tmp_path):
    good, bad = asv_project(tmp_path)
    found = json.loads(in_subprocess(tmp_path, f"bisect {good} {bad} --bench cost --format json", exits=1).stdout)
    assert missing_fields("bisect", found) == []
    assert (found["commit"], found["last_good"], found["verdict"]) == (bad, good, "regressed")


def test_bare_asv_run_takes_the_database_the_machine_and_the_time_budget_from_variables(tmp_path):
    _, head = asv_project(tmp_path)
    asv = [sys.executable, "-m", "asv"]
    refusal = in_subprocess(tmp_path, "run", exits=2, program=asv, LONGWATCH_TIME_BUDGET="soonish")
    assert "soonish" in refusal.stdout + refusal.stderr
    in_subprocess(tmp_path, "run", program=asv, LONGWATCH_DB="other.db", LONGWATCH_MACHINE="named")
    assert not (tmp_path / "longwatch.db").exists()
    (row,) = [
        row for row in json_lines(longwatch(tmp_path, "export", LONGWATCH_DB="other.db")) if row["kind"] != "probe"
    ]
    expected = {"project": "plain", "commit": head, "machine": "named", "benchmark": "work.track_cost", "value": 20}
    expected |= {"params": {"size": 2}, "version": "first", "unit": "seconds", "kind": "latency"}
    assert {name: row[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("variables", "key"),
    [({"OPENAI_API_KEY": "theirs"}, "theirs"), ({"OPENAI_API_KEY": "theirs", "LONGWATCH_API_KEY": "ours"}, "ours")],
)
def test_load_takes_its_key_model_and_jobs_from_variables(tmp_path, variables, key):
    server = Mock(models=("first", "second"))
    with server.in_thread() as url:
        command = f"load {url} {LOAD} --context-length 32,64 --format json"
        output = longwatch(tmp_path, command, LONGWATCH_MODEL="second", LONGWATCH_JOBS="1-2", **variables)
    (cell,) = json.loads(output)["cells"]
    assert (cell["params"]["model"], cell["params"]["context_length"]) == ("second", 64)
    assert set(server.authorizations) == {f"Bearer {key}"}


def test_notify_posts_to_the_url_in_its_variable_once_and_under_the_released_id(history):
    posts = []

    async def receive(request):
        posts.append((request.path, request.headers["Idempotency-Key"], await request.json()))
        return web.Response()

    with Mock(override=receive).in_thread() as url:
        for _ in range(2):
            longwatch(history, "notify", LONGWATCH_WEBHOOK_URL=f"{url}/hook")
    ((path, key, message),) = posts
    assert (path, key, message["id"]) == ("/hook", "2963923e1d9a7e79cd6e71caf48261b0", key)
    assert missing_fields("notify", message) == []


def test_the_nightly_workflow_reads_the_documented_variables():
    workflow = (ROOT / ".github/workflows/nightly.yml").read_text()
    names = ("vars.LONGWATCH_RUNNER", "vars.LONGWATCH_PROFILE", "secrets.LONGWATCH_WEBHOOK_URL")
    assert [name for name in names if name not in workflow] == []


@pytest.mark.parametrize(
    ("settings", "verdict"),
    [
        ("", "regressed"),
        ("threshold = 200", "unchanged"),
        ("metrics.latency.threshold = 200", "unchanged"),
        ("metrics.prefill.threshold = 200", "unchanged"),
        ("metrics.'toy.pre*'.threshold = 200", "unchanged"),
        ("metrics.prefill.floor = 100", "unchanged"),
        ("metrics.prefill.better = 'higher'", "improved"),
        ("metrics.prefill.better = 'lower'", "regressed"),
        ("metrics.prefill.ignore = true", None),
    ],
)
def test_every_setting_in_pyproject_takes_effect(history, settings, verdict):
    (history / "pyproject.toml").write_text(f"[tool.longwatch]\n{settings}\n")
    rows = json.loads(longwatch(history, "compare c5 c6 --format json", exits=1))["rows"]
    assert {row["verdict"] for row in rows if row["benchmark"] == "toy.prefill"} == {verdict} - {None}
