"""Each task against a reader that solves it from the prompt's text alone, and the scores' error bars."""

import json
import re
from collections import Counter
from pathlib import Path

import pytest
from aiohttp import web
from mock_endpoint import Mock, prompt_tokens
from stored_results import sha
from test_needle_prompts import Subwords, prompts

from longwatch.benchmarks.needle_tasks import TASKS, score
from longwatch.cli import main
from longwatch.engine.models.builtin.byte_tokenizer import ByteTokenizer
from longwatch.results.records import Kind, Metric
from longwatch.results.scores import difference_interval, interval
from longwatch.results.store import Store

SIZES = {"single": 1, "multikey": 1, "multivalue": 4, "multiquery": 4, "variables": 5, "frequent_words": 3}


def solve(prompt):
    text, question = prompt.split("Text:")[1].split("Question:")
    if "made-up words" in question:
        return [word for word, _ in Counter(re.findall(r"\b[a-z]{6}\b", text)).most_common(3)]
    if "variables" in question:
        known = [re.search(r"\d{7}", question)[0]]
        for name, source in re.findall(r"Variable (\w+) = (?:variable )?(\w+)\.", text):
            known += [name] * (source in known)
        return known[1:]
    return [number for city, number in re.findall(r"of (\w+) is (\d{7})\.", text) if city in question]


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("tokenizer", [ByteTokenizer(), Subwords()], ids=["bytes", "pieces"])
@pytest.mark.parametrize("length", [1000, 5001])
def test_a_task_is_right_on_the_readers_answer_and_wrong_on_a_damaged_one(task, tokenizer, length):
    asked = [one for seed in (0, 1) for one in prompts(tokenizer, length, seed, task=task, num_depths=4)]

    assert len({one.answer for one in asked}) == 8
    for prompt in asked:
        first, *rest = found = solve(tokenizer.decode(prompt.token_ids))
        assert (len(prompt.token_ids), len(found)) == (length, SIZES[task])
        assert score(prompt.expected, " and ".join(reversed(found)).swapcase()) == 1
        assert score(prompt.expected, " ".join([first[:-1] + "_", *rest])) == len(rest) / len(found)
        assert score(prompt.expected, "I do not know.") == 0


@pytest.mark.parametrize(("task", "count"), [("multikey", 4), ("multivalue", 4), ("multiquery", 4), ("variables", 5)])
def test_one_of_a_tasks_needles_lies_at_the_questions_depth_and_the_question_gives_no_answer_away(task, count):
    for prompt in prompts(ByteTokenizer(), 20_000, task=task, depth_percents="20,70"):
        text = ByteTokenizer().decode(prompt.token_ids)
        places = [100 * one.start() / len(text) for one in re.finditer(r"is \d{7}\.| = ", text)]
        places = [100 * text.index(prompt.answer) / len(text)] * len(places) if task == "multikey" else places

        assert len(places) == count and min(abs(place - prompt.depth_percent) for place in places) < 3
        assert score(prompt.expected, text.partition("Question:")[2]) == 0


def test_the_counts_of_frequent_words_fall_with_the_square_of_their_rank():
    (prompt,) = prompts(ByteTokenizer(), 50_000, task="frequent_words", depth_percents="0")
    words = Counter(ByteTokenizer().decode(prompt.token_ids).split()).most_common(6)

    assert [word for word, _ in words[:4]] == ["...", *prompt.expected]
    assert [count * rank**2 for rank, (_, count) in enumerate(words, 1)] == pytest.approx([words[0][1]] * 6, rel=0.01)


def server(num_forgotten=0, **options):
    async def answer(request):
        if not request.path.endswith("completions") or (body := await request.json())["max_tokens"] == 1:
            return None
        text = ", ".join(solve(body["messages"][0]["content"])[num_forgotten:]) or "None"
        usage = {"prompt_tokens": prompt_tokens(body), "completion_tokens": 1}
        message = {"choices": [{"text": text, "finish_reason": "stop"}], "usage": usage}
        return web.Response(text=f"data: {json.dumps(message)}\n\ndata: [DONE]\n\n", content_type="text/event-stream")

    return Mock(override=answer, **options).in_thread()


def ask(url, task, version, *flags):
    grid = ["--context-lengths", "1500", "--depths", "3", "--rounds", "2", "--project", "server", "--commit", version]
    assert main(["needle", "--url", url, "--task", task, *grid, *flags]) == 0


def scores(version, name):
    store = Store.open(project="server")
    return [point.value for one, point in store.snapshot(version).items() if store.series[one].name == name]


@pytest.mark.parametrize("task", list(TASKS)[1:])
@pytest.mark.parametrize("has_tokenize", [True, False])
def test_a_server_gets_each_task_at_its_length_and_a_partial_answer_scores_its_share(location, task, has_tokenize):
    with server(1, has_tokenize=has_tokenize) as url:
        ask(url, task, "1.0")

    (path,) = Path("needle").glob(f"*{task}*.json")
    records, share = json.loads(path.read_text()), 1 - 1 / SIZES[task]
    assert [one["prompt_tokens"] for one in records] == pytest.approx([1500] * 6, abs=1 if has_tokenize else 25)
    assert [(one["correct"], one["score"]) for one in records] == [(False, pytest.approx(share))] * 6
    assert scores("1.0", "accuracy") + scores("1.0", "score") == pytest.approx([share] * 4)


def test_a_loss_that_no_square_can_prove_is_flagged_by_the_lengths_score(location, capsys):
    for version, num_forgotten in (("1.0", 0), ("1.1", 1), ("1.2", 4)):
        with server(num_forgotten) as url:
            ask(url, "variables", version)
    assert "100% (61–100%)" in capsys.readouterr().out

    def verdicts(head):
        code = main(["compare", "1.0", head, "--bench", "accuracy|score", "--format", "json"])
        return code, {(one["benchmark"], one["verdict"]) for one in json.loads(capsys.readouterr().out)["rows"]}

    assert verdicts("1.1") == (0, {("needle.accuracy", "inconclusive"), ("needle.score", "inconclusive")})
    assert verdicts("1.2") == (1, {("needle.accuracy", "inconclusive"), ("needle.score", "regressed")})


def test_a_run_name_holds_one_task(location, capsys):
    with server() as url:
        ask(url, "multikey", "1.0", "--run_name", "run")

        assert main(["needle", "--url", url, "--context-lengths", "1500", "--run_name", "run"]) == 2
    assert "measured with task 'multikey'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model builtin:tiny --task ruler", "choose one of single, multikey"),
        ("--model builtin:lookup --task variables", "knows only a needle of its own"),
        ("--model builtin:tiny --task multikey --together", "--together is for the task single"),
        ("--model builtin:tiny --task frequent_words --haystack-file any.txt", "makes its own text"),
        ("--model builtin:tiny --task frequent_words --min_length 500", "start from 1000"),
    ],
)
def test_a_task_that_cannot_run_is_refused_in_one_line(location, capsys, flags, message):
    assert main(["needle", *flags.split()]) == 2

    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_score_lies_two_standard_errors_from_each_end_of_its_interval():
    for found, count in ((0.3, 263), (0.9, 10), (0.5, 2)):
        assert [(found - end) / (end * (1 - end) / count) ** 0.5 for end in interval(found, count)] == pytest.approx(
            [1.96, -1.96]
        )
    assert interval(0, 20) == pytest.approx((0, 1.96**2 / (20 + 1.96**2)))
    assert difference_interval(3 / 10, 9 / 10, 10) == pytest.approx((0.1705, 0.8090), abs=1e-4)
    assert difference_interval(0, 1, 10) == pytest.approx((0.6075, 1), abs=1e-4)


@pytest.mark.parametrize(
    ("model", "rounds", "after", "alerts"),
    [("real", 3, 0.8, False), ("real", 3, 0.5, True), ("real", 30, 0.8, True), ("builtin:lookup", 3, 0.8, True)],
)
def test_a_history_alerts_only_past_the_error_bars_which_the_constructed_model_lacks(
    stored, model, rounds, after, alerts
):
    params = {"model": model, "context_length": 4000, "depths": "0,25,50,75,100", "rounds": rounds}
    stored.history({Metric("needle.score", params, "", Kind.ACCURACY, True, "1", "needle"): [1] * 10 + [after] * 5})

    assert [alert.commit.hash for alert in stored.regressions().alerts] == [sha(10)] * alerts
    assert stored.compare(9, 10).exit_code == alerts
    assert stored.compare(9, 10).doubtful_cells == []
