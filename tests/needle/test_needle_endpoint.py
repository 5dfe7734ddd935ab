"""`longwatch needle --url`, against a mock that reads only the end of a prompt."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web
from mock_endpoint import Mock, prompt_tokens

from longwatch.cli import main
from longwatch.results.store import Store

GRID = ("--context-lengths", "400,2000", "--depths", "3", "--rounds", "1", "--run_name", "run")
KEY = "sk-secret-key"


def text_of(body):
    return body["prompt"] if "prompt" in body else body["messages"][0]["content"]


def reader(questions, limit=10**6):
    async def answer(request):
        if not request.path.endswith("completions") or (body := await request.json())["max_tokens"] == 1:
            return None
        if prompt_tokens(body) > limit:
            return web.json_response({"error": {"message": "out of memory"}}, status=500)
        questions.append(body)
        city = re.search(r"number of (\w+)\?", text_of(body))[1]
        found = re.search(rf"{city} is (\d+)", text_of(body)[-3000:])
        choice = {"text": found[1] if found else f"No idea, {KEY}", "finish_reason": "stop"}
        message = {"choices": [choice], "usage": {"prompt_tokens": prompt_tokens(body), "completion_tokens": 1}}
        return web.Response(text=f"data: {json.dumps(message)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    return answer


def records():
    return json.loads(Path("needle/run.json").read_text())


def test_a_server_that_forgets_misses_the_far_needles_and_neither_torch_nor_the_key_is_touched(location, monkeypatch):
    monkeypatch.setenv("LONGWATCH_API_KEY", KEY)
    questions = []
    program = "import sys, longwatch.cli; sys.exit(longwatch.cli.main() or 'torch' in sys.modules)"
    with Mock(override=reader(questions)).in_thread() as url:
        flags = ["needle", "--url", url, *GRID, "--project", "server", "--commit", "1.0"]
        subprocess.run([sys.executable, "-c", program, *flags], check=True)

    assert [one["correct"] for one in records()] == [True, True, True, False, False, True]
    assert [prompt_tokens(body) for body in questions] == [400] * 3 + [2000] * 3
    assert all("messages" in body for body in questions)
    # One length's depths share a beginning, and no other request does.
    assert len({text_of(body)[:70] for body in questions}) == 2
    store = Store.open(project="server")
    points = [point.value for one, point in store.snapshot("1.0").items() if store.series[one].name == "accuracy"]
    assert sorted(points) == [0, 0, 1, 1, 1, 1]
    assert not any(KEY.encode() in path.read_bytes() for path in Path().rglob("*") if path.is_file())


def test_a_server_that_cannot_tokenize_gets_nearly_the_length_and_a_failure_costs_one_job(location, capsys):
    questions = []
    with Mock(override=reader(questions, limit=1000), has_tokenize=False).in_thread() as url:
        assert main(["needle", "--url", f"{url}/v1/completions", *GRID, "--together"]) == 1

    assert "out of memory" in capsys.readouterr().err
    assert [(one["context_length"], one["correct"]) for one in records()] == [(400, True)] * 3
    assert [one["prompt_tokens"] for one in records()] == pytest.approx([400] * 3, abs=3)
    assert all(body["prompt"].endswith(" is") for body in questions)
    assert not location.exists()


def test_a_servers_named_run_resumes_whatever_its_version(location, capsys):
    questions = []
    with Mock(override=reader(questions)).in_thread() as url:
        for version in ("1.0", "1.1"):
            assert main(["needle", "--url", url, *GRID, "--project", "server", "--commit", version]) == 0

    assert len(questions) == 6 and "Some were measured at 1.0, and stay so." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("mock", "flags", "message"),
    [
        (Mock(), ["--attn_type", "sparse"], "--attn_type sets up our engine"),
        (Mock(models=("a", "b")), [], "lists 2 models"),
        (Mock(max_length=0), [], "answered 400"),
    ],
)
def test_a_server_that_cannot_be_used_is_refused_in_one_line(location, capsys, mock, flags, message):
    with mock.in_thread() as url:
        assert main(["needle", "--url", url, *GRID, *flags]) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
