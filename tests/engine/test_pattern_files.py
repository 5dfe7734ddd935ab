"""Reading MInference's pattern files, and searching for one."""

import json

import pytest
from engine_cases import SMALL_TILES, alone, answers, assert_same_answers, engine, prompt

from longwatch import LLM, SamplingParams
from longwatch.cli import main
from longwatch.engine.lookup_task import plant_needle
from longwatch.engine.patterns.search import PatternSearch
from longwatch.kernels.sparse import HeadPattern

SEARCH = ["patterns", "search", "builtin:lookup", "--length", "4096", "--budget", "640", "--output"]


def with_file(small, tmp_path, content, encoding="utf-8", **settings):
    (tmp_path / "heads.json").write_text(content if isinstance(content, str) else json.dumps(content), encoding)
    return engine(small, **{"attn_type": "minference", "pattern_path": tmp_path / "heads.json", **settings})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_sets_each_head_and_a_missing_head_gets_the_default(small, tmp_path, encoding):
    layer = {"2": ["block_sparse", 8, 1, 1], "0": ["vertical_and_slash", 30, 800.0, 0.93], "1": ["stream_llm", 4, 9, 1]}
    heads = with_file(small, tmp_path, [layer, {}], encoding).config.sparsity.heads
    missing = HeadPattern("vertical_and_slash", 1000, 6096)
    listed = (
        HeadPattern("vertical_and_slash", 30, 800),
        HeadPattern("stream_llm", 4, 9),
        HeadPattern("block_sparse", 100),
    )
    assert heads == ((*listed, missing), (missing,) * 4)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "not valid JSON"),
        ({"0": {}}, "a list with one object a layer"),
        ([{}] * 32, "has 32 layers, but the model has 2"),
        ([{}, {"4": ["stream_llm", 1, 1, 1]}], "head '4' in layer 1, but the model's heads are 0 to 3"),
        ([{"0": ["triangle", 1, 1, 1]}, {}], "head 0 of layer 0 is"),
        *(([{"0": ["stream_llm", size, 1, 1]}, {}], "whole a and b") for size in (-1, 0.5, "3", True, float("inf"))),
    ],
)
def test_a_file_that_does_not_fit_is_refused(small, tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        with_file(small, tmp_path, content)


def test_a_file_is_never_ignored_in_silence(small, tmp_path):
    with pytest.raises(ValueError, match="is for attn_type='minference'"):
        with_file(small, tmp_path, [{}, {}], attn_type="sparse")
    with pytest.raises(ValueError, match="take them out"):
        with_file(small, tmp_path, [{}, {}], sparse_config={"columns": 3})
    with pytest.raises(ValueError, match="Cannot read the pattern file"):
        engine(small, attn_type="minference", pattern_path=tmp_path / "absent.json")


def test_a_full_budget_of_any_kind_equals_dense(small, tmp_path):
    entries = [["vertical_and_slash", 200, 0], ["vertical_and_slash", 0, 10**30], ["stream_llm", 0, 200]]
    layer = dict(enumerate([*entries, ["block_sparse", 0, 0]]))
    llm = with_file(small, tmp_path, [layer] * 2, sparse_config=SMALL_TILES)
    assert_same_answers(answers(llm, prompt(200)), alone(small, prompt(200)), 1e-4)
    assert llm.stats().attention_density == 1


@pytest.mark.parametrize("attn_type", ["sparse", "minference"])
@pytest.mark.parametrize("key", ["sinks", "window"])
def test_sinks_or_a_window_past_64_bits_keep_every_key(small, attn_type, key):
    llm = engine(small, attn_type=attn_type, sparse_config=SMALL_TILES | {key: 10**30})
    assert_same_answers(answers(llm, prompt(40)), alone(small, prompt(40)), 1e-4)
    assert llm.stats().attention_density == 1


def test_an_interrupted_search_resumes_and_finds_the_heads_that_retrieve(tmp_path, monkeypatch, capsys):
    searched, search_layer = [], PatternSearch._search_layer

    def interrupted_once(self, q):
        searched.append(None)
        if len(searched) == 2:
            raise OSError("planted")
        return search_layer(self, q)

    monkeypatch.setattr(PatternSearch, "_search_layer", interrupted_once)
    path = tmp_path / "resumed.json"
    assert main([*SEARCH, str(path)]) == 2 and not path.exists()
    assert main([*SEARCH, str(path), "--budget", "700"]) == 2
    assert "other settings" in capsys.readouterr().err
    assert main([*SEARCH, str(path)]) == 0 and len(searched) == 3
    assert main([*SEARCH, str(path)]) == 2 and "exists" in capsys.readouterr().err
    assert main([*SEARCH, str(tmp_path / "whole.json")]) == 0
    assert sorted(file.name for file in tmp_path.iterdir()) == ["resumed.json", "whole.json"]
    assert path.read_text() == (tmp_path / "whole.json").read_text()

    layers = json.loads(path.read_text())
    assert [layer["0"][0] for layer in layers] == ["vertical_and_slash"] * 2
    assert all(entry[3] > 0.9 for layer in layers for entry in layer.values())
    llm, needle = LLM("builtin:lookup", attn_type="minference", pattern_path=path), plant_needle(6000, 20, 5)
    (output,) = llm.generate({"prompt_token_ids": needle.token_ids}, SamplingParams(temperature=0))
    assert output.outputs[0].text == needle.answer


def test_a_search_that_would_run_out_of_memory_is_refused(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("longwatch.engine.core.memory.free_host_bytes", lambda: 2**24)
    assert main([*SEARCH, str(tmp_path / "file.json")]) == 2
    assert "A search at 4,096 tokens needs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--length", "100"], "--length must be"),
        (["--prompt-file", __file__], "lower --length or give more text"),
        (["--output", "absent/folder/file.json"], "Cannot write"),
    ],
)
def test_a_search_that_cannot_work_says_why(tmp_path, capsys, flags, message):
    assert main([*SEARCH, str(tmp_path / "file.json"), *flags]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_prompt_file_is_read_as_its_editor_saved_it_or_refused(tmp_path, capsys, encoding):
    (tmp_path / "text").write_text("Café\r\n", encoding, newline="")
    flags = ["--length", "4096", "--prompt-file", str(tmp_path / "text"), "--output", str(tmp_path / "file.json")]
    assert main(["patterns", "search", "builtin:tiny", *flags]) == 2
    assert ("not UTF-8 at byte 3" if encoding == "cp1252" else "has 7 tokens") in capsys.readouterr().err
