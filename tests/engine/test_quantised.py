"""Quantised checkpoints, weights that are rounded at load, and weights that are made up."""

import json
import os
import shutil
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from engine_cases import answers, engine, prompt
from quantised_cases import AWQ, CONFIG, FORMATS, compressed, gptq, write_config, write_quantised
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from longwatch.cli import main
from longwatch.engine.core import memory
from longwatch.engine.errors import EngineError
from longwatch.kernels.ops import load_backend
from longwatch.kernels.rounding import round_matrix

WRITTEN_BY_LIBRARIES = Path(__file__).with_name("library_checkpoints")
TOKENS = list(range(5, 85, 10))
interpreted = pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") != "1", reason="needs Triton's interpreter")
BACKENDS = ["cpu", "reference", pytest.param("triton", marks=interpreted)]


def logits(model, **settings):
    return engine(model, **settings).logits({"prompt_token_ids": TOKENS}, range(len(TOKENS)))


def held_bytes(weight):
    return sum(value.nbytes for value in vars(weight).values() if isinstance(value, torch.Tensor))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", FORMATS)
def test_a_format_matches_transformers_on_the_dequantised_weights(tmp_path, name, backend):
    model = transformers.LlamaForCausalLM(transformers.AutoConfig.for_model(**CONFIG))
    model.load_state_dict(write_quantised(tmp_path, name))
    expected = model(torch.tensor([TOKENS])).logits[0].detach()
    assert_close(logits(tmp_path, backend=backend), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["gptq", "gptq_v2", "awq", "compressed_tensors"])
def test_a_checkpoint_gives_the_logits_of_the_library_that_wrote_it(name):
    expected = load_file(WRITTEN_BY_LIBRARIES / name / "expected.safetensors")["logits"]
    assert_close(logits(WRITTEN_BY_LIBRARIES / name)[-2:], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", ["gptq", "gptq, act-order", "block fp8"])
def test_an_answer_has_the_same_bits_in_any_chunks_and_batch(tmp_path, name):
    write_quantised(tmp_path, name)
    prompts = [prompt(70), prompt(9, 1)]
    assert answers(engine(tmp_path), prompts) == answers(engine(tmp_path, max_num_batched_tokens=3), prompts)


@pytest.mark.parametrize(
    ("name", "file", "fields", "weights"),
    [
        ("gptq", "quantize_config.json", {"bits": 4, "group_size": 32, "model_file_base_name": "4bit"}, "4bit"),
        ("awq", "quant_config.json", {"w_bit": 4, "q_group_size": 24, "version": "GEMM"}, "model"),
    ],
)
def test_the_older_files_beside_config_json_are_read(tmp_path, name, file, fields, weights):
    write_quantised(tmp_path, name)
    expected = logits(tmp_path, quantization=f"{name}_marlin")
    (write_config(tmp_path) / file).write_text(json.dumps(fields), "utf-8-sig")
    (tmp_path / "model.safetensors").rename(tmp_path / f"{weights}.safetensors")
    assert torch.equal(logits(tmp_path, quantization=name), expected)


def test_kv_and_input_scales_are_replaced_with_one_line_in_the_log(tmp_path, caplog):
    write_quantised(tmp_path, "fp8 a matrix")
    expected = logits(tmp_path, kv_cache_dtype="fp8")
    names = ("k_scale", "v_proj.output_scale", "q_proj.input_scale")
    write_quantised(tmp_path, "fp8 a matrix", **{f"model.layers.0.self_attn.{n}": torch.tensor(9.0) for n in names})
    assert torch.equal(logits(tmp_path, kv_cache_dtype="fp8"), expected)
    assert len(caplog.messages) == 1 and "k_scale, are not used" in caplog.text


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every hub name is `tmp_path`. Returns the patterns of the files that were asked for."""
    asked = []

    def download(name, allow_patterns, **_):
        asked.extend(allow_patterns)
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    return asked


@pytest.mark.parametrize(
    ("described", "argument", "cause"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, None, "bitsandbytes"),
        ({"bits": 4, "group_size": 64}, None, "quant_method"),
        (gptq(3), None, "bits=3"),
        (gptq(dynamic={"+:.*up_proj": {"bits": 2}}), None, "bits=2"),
        (gptq(dynamic={"+:(": {}}), None, "malformed"),
        (gptq(group_size=0), None, "group's size"),
        (gptq(checkpoint_format="marlin"), None, "marlin"),
        (gptq(is_marlin_format=True), None, "is_marlin_format"),
        (gptq(rotation="hadamard"), None, "rotation"),
        (gptq(pack_dtype="int16"), None, "int16"),
        (AWQ | {"version": "gemv"}, None, "gemv"),
        (AWQ | {"backend": "llm-awq"}, None, "llm-awq"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, None, "e5m2"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=4), None, "nvfp4"),
        (compressed("pack-quantized", num_bits=2), None, "int2"),
        (compressed("pack-quantized", {"sparsity_config": {"format": "sparse-24-bitmask"}}), None, "sparse-24"),
        (compressed("pack-quantized", {"transform_config": {"config_groups": {"u": {}}}}), None, "transform_config"),
        ("gptq", None, "malformed"),
        ({"quant_method": "fp8", "weight_block_size": [128, 128, 1]}, None, "malformed"),
        (compressed("float-quantized", type="float", strategy="block", block_structure=[128]), None, "malformed"),
        (gptq(), "awq", "already quantised, with gptq"),
        (gptq(), "int4", "already quantised, with gptq"),
        (None, "gptq", "not quantised"),
        (None, "int3", "must be one of int4, int8"),
    ],
)
def test_anything_else_is_refused_by_name_before_the_weights_are_fetched(tmp_path, hub, described, argument, cause):
    write_config(tmp_path, quantization_config=described)
    with pytest.raises(EngineError, match=cause):
        engine("someone/model", quantization=argument)
    assert hub and not any("safetensors" in pattern for pattern in hub)


def test_a_format_that_only_a_file_of_its_own_describes_is_refused_too(tmp_path, hub):
    (write_config(tmp_path) / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    with pytest.raises(EngineError, match="modelopt"):
        engine("someone/model")
    assert not any("safetensors" in pattern for pattern in hub)


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("qzeros", None, "qzeros is missing"),
        ("g_idx", None, "g_idx is missing"),
        ("g_idx", torch.zeros_like, "g_idx does not make groups of 32"),
        ("scales", lambda scales: scales[:1], r"scales is torch.float16 \(1, 48\), but .* \(2, 48\)"),
        ("qweight", torch.Tensor.float, "qweight is torch.float32"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(tmp_path, part, change, cause):
    write_quantised(tmp_path, "gptq, act-order")
    tensors, name = load_file(tmp_path / "model.safetensors"), f"model.layers.0.self_attn.o_proj.{part}"
    tensor = tensors.pop(name)
    save_file(tensors | ({name: change(tensor)} if change else {}), tmp_path / "changed")
    shutil.move(tmp_path / "changed", tmp_path / "model.safetensors")
    with pytest.raises(EngineError, match=cause):
        engine(tmp_path)


@pytest.mark.parametrize("bits", [4, 8])
def test_rounding_is_no_worse_than_to_the_nearest_step_and_keeps_rows_apart(bits):
    matrix = torch.randn(3000, 100, generator=torch.Generator().manual_seed(0))
    matrix[0], matrix[1], matrix[2] = 0, matrix[1].abs() + 3, matrix[2] * 1e-9
    rounded, groups = round_matrix(matrix, bits, 50), matrix.view(-1, 50)
    low, high = groups.amin(1).clamp_max(0), groups.amax(1).clamp_min(0)
    steps = ((high - low) / (2**bits - 1)).clamp_min(1e-20)
    nearest = torch.fake_quantize_per_channel_affine(groups, steps, (-low / steps).round().int(), 0, 0, 2**bits - 1)
    assert (rounded.dequantise() - matrix).norm() < {4: 0.98, 8: 1.01}[bits] * (nearest - groups).norm()
    assert not rounded.dequantise()[0].any() and int(rounded.codes.max()) < 2**bits
    assert torch.equal(round_matrix(matrix[1300:1333], bits, 50).dequantise(), rounded[1300:1333].dequantise())


def test_more_bits_round_an_ordinary_checkpoint_more_closely(small):
    exact = logits(small)
    errors = [(logits(small, quantization=name) - exact).norm() / exact.norm() for name in ("int8", "fp8", "int4")]
    assert 0 < errors[0] < 0.03 and errors[0] < errors[1] < errors[2] < 0.5


@pytest.mark.parametrize("backend", ["cpu", "reference"])  # Triton packs as the reference does
@pytest.mark.parametrize("shape", [(960, 576), (576, 1536)])
def test_smollm2s_matrices_take_under_three_tenths_in_int4(backend, shape):
    packed = load_backend(backend).pack_weight(round_matrix(torch.ones(shape), 4), None, torch.float32)
    assert held_bytes(packed) < 0.3 * 2 * shape[0] * shape[1]


def test_the_memory_check_counts_packed_bytes(tmp_path, monkeypatch):
    write_config(tmp_path, hidden_size=256, intermediate_size=1024, dtype="bfloat16")
    monkeypatch.setattr(memory, "free_bytes", lambda device: 700_000)  # of 1.7 MB in 16 bits
    with pytest.raises(EngineError, match=r"The weights need 1\.6\d MiB"):
        engine(tmp_path, load_format="dummy")
    small_steps = {"num_kv_blocks": 4, "max_num_batched_tokens": 4, "max_model_len": 16}
    assert answers(engine(tmp_path, load_format="dummy", quantization="int4", **small_steps), [prompt(3)])


@pytest.mark.parametrize("name", [None, "gptq, act-order", "gptq 2, dynamic", "awq", "block fp8"])
def test_dummy_weights_need_only_config_json_and_are_always_the_same(tmp_path, hub, name):
    write_config(tmp_path, num_hidden_layers=3, quantization_config=name and FORMATS[name][0])
    first = logits("someone/model", load_format="dummy", dtype="float16")
    assert not any("safetensors" in pattern for pattern in hub)
    assert first.isfinite().all() and 0.3 < first.std() < 3
    assert torch.equal(logits(tmp_path, load_format="dummy", dtype="float16"), first)
    plain = logits(write_config(tmp_path, num_hidden_layers=3), load_format="dummy", dtype="float16")
    assert torch.equal(plain, first) == (name is None)


def test_generate_passes_both_arguments_on(capsys):
    def generated(*flags):
        assert not main(["generate", "Hello", "--model", "builtin:tiny", "--max-tokens", "24", *flags])
        return capsys.readouterr().out

    assert len({generated(), generated("--quantization", "int4"), generated("--load-format", "dummy")}) == 3
