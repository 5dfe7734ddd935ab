"""What a model's folder says besides its shape, and folders that are not quite complete."""

import json
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from engine_cases import answers, engine, greedy, prompt, write_checkpoint, write_piece_model
from safetensors.torch import load_file, save_file

from longwatch import SamplingParams
from longwatch.engine.errors import EngineError
from longwatch.engine.source import resolve_model


def tokens(llm, params):
    return llm.generate(prompt(5), params)[0].outputs[0].token_ids


def test_the_models_generation_config_is_the_default_as_in_vllm(tmp_path, caplog):
    settings = {"top_k": 1, "max_new_tokens": 30, "top_p": None, "repetition_penalty": 1.1}
    (write_checkpoint(tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    llm = engine(tmp_path, backend="reference")
    assert "top_k=1" in caplog.text and "repetition_penalty" in caplog.text
    assert llm.get_default_sampling_params() == SamplingParams(top_k=1, max_tokens=30, repetition_penalty=1.1)
    expected = tokens(llm, greedy(30, repetition_penalty=1.1))
    assert tokens(llm, None) == expected != tokens(llm, SamplingParams(max_tokens=30, seed=0))
    plain = engine(tmp_path, backend="reference", generation_config="vllm")
    assert plain.get_default_sampling_params() == SamplingParams()
    assert engine("builtin:tiny", backend="reference", generation_config=tmp_path).sampling_defaults["top_k"] == 1
    with pytest.raises(EngineError, match="generation_config must be"):
        engine(tmp_path, generation_config="none")


def test_a_default_that_no_request_could_have_is_left_out(tmp_path, caplog):
    (write_checkpoint(tmp_path) / "generation_config.json").write_text('{"temperature": "hot", "top_p": 0.5}')
    assert engine(tmp_path, backend="reference").get_default_sampling_params() == SamplingParams(top_p=0.5)
    assert "temperature" in caplog.text


def test_a_tied_model_may_store_either_of_its_two_names(tmp_path):
    tensors = load_file(write_checkpoint(tmp_path, tie_word_embeddings=True) / "model.safetensors")
    shared = tensors.pop("model.embed_tokens.weight").clone()
    rest = {name: tensor.clone() for name, tensor in tensors.items() if name != "lm_head.weight"}
    found = []
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        save_file(rest | {name: shared}, tmp_path / "model.safetensors")
        found.append(answers(engine(tmp_path, backend="reference"), [prompt(5)], greedy()))
    assert found[0] == found[1]


@pytest.mark.parametrize("is_online", [True, False])
def test_a_cached_model_without_its_tokenizer_fetches_the_rest_of_that_revision(tmp_path, monkeypatch, is_online):
    hub, cached, asked = tmp_path / "hub", tmp_path / "abc123", []
    hub.mkdir()
    write_piece_model(hub)
    shutil.copytree(hub, cached, ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))

    def download(name, allow_patterns, revision=None, **_):
        asked.append(revision)
        if not is_online:
            raise OSError("no network")
        for file in (file for pattern in allow_patterns for file in hub.glob(pattern)):
            shutil.copy(file, cached)
        return str(cached)

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda name, file: str(cached / file))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert (resolve_model("acme/model").load_tokenizer() is not None) == is_online and asked == ["abc123"]
    if is_online:
        resolve_model("acme/model")
        assert len(asked) == 1


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_the_pool_and_the_spill_file_fit_a_limit_on_address_space():
    program = """
import resource, psutil
from longwatch import LLM
for kind, field in ((resource.RLIMIT_DATA, "data"), (resource.RLIMIT_AS, "vms")):
    resource.setrlimit(kind, (getattr(psutil.Process().memory_info(), field) + 2**30, resource.RLIM_INFINITY))
    for offload in (False, True):
        llm = LLM("builtin:tiny", backend="reference", kv_cache_cpu=offload)
        print(llm.generate("Hi")[0].outputs[0].error)
        del llm
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["None"] * 4, done.stderr
