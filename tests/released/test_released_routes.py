"""The release's HTTP routes, on a real `longwatch serve` and a real `longwatch dashboard`."""

import json
import re
import time

import pytest
from released_commands import http, import_history, longwatch, restore_database, serving
from released_surface import TABLES, csv_header, fields, released

KEY = "a-test-key"
METRICS = {
    "gauge": "num_requests_running num_requests_waiting kv_cache_usage_perc worker_up resident_memory_bytes",
    "counter": "prompt_tokens_total generation_tokens_total prefix_cache_queries_total prefix_cache_hits_total"
    " num_preemptions_total request_success_total worker_restarts_total http_errors_total",
    "histogram": "time_to_first_token_seconds inter_token_latency_seconds e2e_request_latency_seconds"
    " request_queue_time_seconds request_prompt_tokens request_generation_tokens",
}
ANSWER = "id object created model choices[].index choices[].finish_reason choices[].logprobs"
USAGE = "usage.prompt_tokens usage.completion_tokens usage.total_tokens usage.prompt_tokens_details.cached_tokens"
CARD = "id object created owned_by max_model_len"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    command = "serve builtin:tiny --num-kv-blocks 32 --threads 1"
    with serving(tmp_path_factory.mktemp("server"), command, LONGWATCH_API_KEY=KEY) as url:
        deadline = time.monotonic() + 300
        while http(f"{url}/health")[0] != 200:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        yield url


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dashboard")
    restore_database(folder)
    import_history(folder)
    return folder


@pytest.fixture(scope="module")
def dashboard(folder):
    with serving(folder, "dashboard --project toy", LONGWATCH_TOKEN=KEY) as url:
        yield url


@pytest.mark.parametrize(
    ("path", "body", "names"),
    [
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 2}, f"{ANSWER} {USAGE} choices[].text"),
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
            f"{ANSWER} {USAGE} choices[].message.role choices[].message.content",
        ),
        ("/v1/models", None, "object " + " ".join(f"data[].{name}" for name in CARD.split())),
        ("/v1/models/builtin:tiny", None, CARD),
    ],
    ids=["completion", "chat", "models", "model"],
)
def test_an_api_route_answers_whoever_has_the_key_from_the_variable(server, path, body, names):
    status, text = http(server + path, body, KEY)
    assert status == 200
    assert set(names.split()) - {one.partition(":")[0] for one in fields(json.loads(text))} == set()
    status, text = http(server + path, body)
    error = json.loads(text)["error"]
    assert (status, error["code"]) == (401, "invalid_api_key") and error.keys() >= {"message", "type", "param"}


def test_health_needs_no_key(server):
    health = json.loads(http(f"{server}/health")[1])
    assert health["status"] == "ok" and health["worker_pid"] > 0
    assert http(f"{server}/health", method="HEAD")[0] == 200


def test_metrics_keep_their_names_types_and_labels(server):
    assert http(f"{server}/v1/models")[0] == 401
    status, page = http(f"{server}/metrics")
    assert status == 200
    expected = {(name, kind) for kind, names in METRICS.items() for name in names.split()}
    assert expected - set(re.findall(r"(?m)^# TYPE longwatch_(\w+) (\w+)$", page)) == set()
    samples = re.findall(r"(?m)^longwatch_(\w+?)(?:_count)?\{(.*)\} ", page)
    expected = {(name, 'model_name="builtin:tiny"') for name, _ in expected}
    expected |= {("request_success_total", f'finished_reason="{one}"') for one in ("stop", "length", "abort", "error")}
    expected |= {("resident_memory_bytes", f'process="{one}"') for one in ("api", "worker")}
    expected |= {("http_errors_total", 'status="401"')}
    assert expected - {(name, label) for name, labels in samples for label in labels.split(",")} == set()


@pytest.mark.parametrize("table", TABLES)
def test_a_page_and_its_csv_are_served(dashboard, table):
    assert http(f"{dashboard}/{table.replace('regressions', '')}")[0] == 200
    # Dash answers any path with the same shell, so it is the CSV that shows the page to exist.
    status, text = http(f"{dashboard}/{table}.csv?project={TABLES[table]}")
    assert status == 200 and len(text.splitlines()) > 1
    assert set(released("fields.toml")["columns"][f"/{table}.csv"]) - set(csv_header(text)) == set()


def test_the_dashboard_reports_its_health(dashboard):
    assert http(f"{dashboard}/healthz") == (200, "ok")


def test_triage_needs_the_token_from_the_variable(dashboard, folder):
    decision = {"project": "toy", "alert": "c6", "accepted": True, "note": "Known"}
    assert http(f"{dashboard}/triage", decision)[0] == 403
    assert http(f"{dashboard}/triage", decision, KEY)[0] == 200
    (alert,) = json.loads(longwatch(folder, "regressions --project toy --format json"))["alerts"]
    assert (alert["state"], alert["note"]) == ("accepted", "Known")
    assert http(f"{dashboard}/triage", decision | {"accepted": False}, KEY)[0] == 200
    longwatch(folder, "regressions --project toy", exits=1)
