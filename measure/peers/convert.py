"""Writes a checkpoint as a GGUF file, so that llama.cpp and OpenVINO run the very weights that the engine runs."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import torch
from torch import Tensor

from longwatch.engine.errors import EngineError
from longwatch.engine.models.architecture import ModelConfig, Rope
from longwatch.engine.models.checkpoint import Checkpoint
from longwatch.engine.source import ModelSource
from longwatch.files import replacing

WEIGHT_TYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
_FILE_TYPES = {"f16": "MOSTLY_F16", "bf16": "MOSTLY_BF16", "f32": "ALL_F32", "q4_0": "MOSTLY_Q4_0"}


def gguf_architecture(config: ModelConfig) -> str:
    multipliers = (config.embedding_multiplier, config.residual_multiplier, config.logits_divisor)
    return "granite" if multipliers != (1, 1, 1) or config.attention_scale != config.head_dim**-0.5 else "llama"


def write_gguf(source: ModelSource, path: Path, weight_type: str = "f16", num_layers: int | None = None) -> None:
    """`num_layers` keeps only the first so many, for quick trials.

    With "q4_0", the embedding and the output layer are f16.
    A whole model takes its byte-level BPE tokenizer and chat template along, so that llama-server can serve the file.
    """
    config = replace(source.config, num_layers=min(num_layers or source.config.num_layers, source.config.num_layers))
    rope = config.ropes[0]
    has_plain_rope = rope and set(config.ropes) == {Rope(rope.theta)}
    has_window = config.window and config.window < config.max_length
    has_other_weights = config.experts.layers or config.quantization.method
    if not has_plain_rope or has_window or config.has_qk_norm or config.has_gelu or has_other_weights:
        raise EngineError(
            f"{source.name!r} has scaled, partial or no RoPE, a sliding window, QK norms, GELU, experts or quantised "
            "weights, which are not converted: use --against transformers."
        )
    writer = gguf.GGUFWriter(None, architecture := gguf_architecture(config))
    writer.add_name(Path(source.name).name)
    writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[weight_type]])
    _add_shape(writer, config)
    if architecture == "granite":
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_divisor)
        writer.add_attention_scale(config.attention_scale)
    _add_tokenizer(writer, None if num_layers else source.folder, config.vocab_size)
    for name, tensor in _tensors(Checkpoint(source, torch.device("cpu")), config):
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor.float().numpy())
        elif weight_type == "q4_0" and name.startswith("blk."):
            kind = gguf.GGMLQuantizationType.Q4_0
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
        else:
            own_type = "f16" if weight_type == "q4_0" else weight_type
            stored = tensor.to(WEIGHT_TYPES[own_type]).contiguous().view(torch.uint8).numpy()
            writer.add_tensor(name, stored, raw_dtype=gguf.GGMLQuantizationType[own_type.upper()])
    with replacing(path) as draft, closing(writer):
        writer.write_header_to_file(draft)
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_shape(writer: Any, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_length)
    writer.add_block_count(config.num_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_heads)
    writer.add_head_count_kv(config.num_kv_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_rope_dimension_count(config.head_dim)
    assert config.ropes[0]
    writer.add_rope_freq_base(config.ropes[0].theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)


def _tensors(checkpoint: Checkpoint, config: ModelConfig) -> Iterator[tuple[str, Tensor]]:
    hidden, inner = config.hidden_size, config.intermediate_size
    q_size, kv_size = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
    yield "token_embd.weight", checkpoint.take("model.embed_tokens.weight", config.vocab_size, hidden)
    yield "output_norm.weight", checkpoint.take("model.norm.weight", hidden)
    if "lm_head.weight" in checkpoint:
        yield "output.weight", checkpoint.take("lm_head.weight", config.vocab_size, hidden)
    parts: dict[str, tuple[str, *tuple[int, ...]]] = {
        "input_layernorm": ("attn_norm", hidden),
        "self_attn.q_proj": ("attn_q", q_size, hidden),
        "self_attn.k_proj": ("attn_k", kv_size, hidden),
        "self_attn.v_proj": ("attn_v", kv_size, hidden),
        "self_attn.o_proj": ("attn_output", hidden, q_size),
        "post_attention_layernorm": ("ffn_norm", hidden),
        "mlp.gate_proj": ("ffn_gate", inner, hidden),
        "mlp.up_proj": ("ffn_up", inner, hidden),
        "mlp.down_proj": ("ffn_down", hidden, inner),
        "shared_mlp.input_linear": ("ffn_gate ffn_up", 2 * inner, hidden),
        "shared_mlp.output_linear": ("ffn_down", hidden, inner),
    }
    for layer in range(config.num_layers):
        for part, (targets, *shape) in parts.items():
            for kind, own_shape in (("weight", shape), ("bias", shape[:1])):
                if (name := f"model.layers.{layer}.{part}.{kind}") not in checkpoint:
                    continue
                tensor = checkpoint.take(name, *own_shape)
                if targets in ("attn_q", "attn_k"):  # llama.cpp rotates neighbours, not the two halves of a head
                    tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
                for target, piece in zip(targets.split(), tensor.chunk(len(targets.split())), strict=True):
                    yield f"blk.{layer}.{target}.{kind}", piece


def _add_tokenizer(writer: Any, folder: Path | None, vocab_size: int) -> None:
    def read(name: str, missing: str) -> str:
        return file.read_text("utf-8") if folder and (file := folder / name).is_file() else missing

    described, settings = (json.loads(read(name, "{}")) for name in ("tokenizer.json", "tokenizer_config.json"))
    splitter = json.dumps(described.get("pre_tokenizer"))
    if "ByteLevel" not in splitter:
        writer.add_tokenizer_model("no_vocab")  # token ids still work, and the comparison needs no more
        return
    tokens = [f"[PAD{number}]" for number in range(vocab_size)]
    kinds = [gguf.TokenType.UNUSED] * len(tokens)
    for text, number in described["model"]["vocab"].items():
        tokens[number], kinds[number] = text, gguf.TokenType.NORMAL
    for added in described["added_tokens"]:
        tokens[added["id"]] = added["content"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    # llama.cpp knows each way of splitting text by the name of a model that uses it.
    writer.add_tokenizer_pre("smollm" if "Digits" in splitter else "dbrx" if "{1,3}" in splitter else "gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in described["model"]["merges"]])
    for role in ("bos", "eos", "unk", "pad"):
        if (token := settings.get(f"{role}_token")) in tokens:
            getattr(writer, f"add_{role}_token_id")(tokens.index(token))
    writer.add_add_bos_token(bool(settings.get("add_bos_token")))
    if template := read("chat_template.jinja", settings.get("chat_template", "")):
        writer.add_chat_template(template)
