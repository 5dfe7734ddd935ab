"""Checkpoints of other shapes, and a way to look into a rank."""

import json
import pickle
from functools import partial

import torch
from safetensors.torch import save_file

PLANT = """
from longwatch.kernels import cpu
real = cpu.gated_silu
def planted(x):
    if cpu.gated_silu is planted:  # a step looks it up once for all layers
        cpu.gated_silu = real
        {}
    return real(x)
cpu.gated_silu = planted
"""


def write_model(folder, num_heads, num_kv_heads, hidden=40, inner=50, head_dim=16, vocab=101, **fields):
    """A random Qwen2, with biases and a tied output layer. By default no size is a multiple of three."""
    q, kv, generator = num_heads * head_dim, num_kv_heads * head_dim, torch.Generator().manual_seed(0)
    layer = {"input_layernorm.weight": (hidden,), "post_attention_layernorm.weight": (hidden,)}
    for name, rows in {"q": q, "k": kv, "v": kv}.items():
        layer |= {f"self_attn.{name}_proj.weight": (rows, hidden), f"self_attn.{name}_proj.bias": (rows,)}
    layer |= {"self_attn.o_proj.weight": (hidden, q), "mlp.down_proj.weight": (hidden, inner)}
    layer |= {"mlp.gate_proj.weight": (inner, hidden), "mlp.up_proj.weight": (inner, hidden)}
    shapes = {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens.weight": (vocab, hidden), "model.norm.weight": (hidden,)}
    tensors = {
        name: (torch.randn(shape, generator=generator) * 1.5 / hidden**0.5 + ("norm" in name)).bfloat16()
        for name, shape in shapes.items()
    }
    save_file(tensors, folder / "model.safetensors")
    config = {"model_type": "qwen2", "num_hidden_layers": 2, "tie_word_embeddings": True, "vocab_size": vocab}
    config |= {"hidden_size": hidden, "intermediate_size": inner, "head_dim": head_dim}
    config |= {"num_attention_heads": num_heads, "num_key_value_heads": num_kv_heads}
    (folder / "config.json").write_text(json.dumps(config | fields))
    return folder


def in_rank(llm, number, code):
    """Run Python in a rank that is idle. What the code puts in `result` comes back."""
    call = partial(eval, "exec(code, scope) or scope.get('result')", {"code": code, "scope": {}})
    child = llm._runner._relay.children[number]
    child.ask(pickle.dumps(("__setattr__", "call", call)))
    return child.ask(pickle.dumps(("call",)))


def plant(llm, number, statement):
    """Have a rank run the statement once, in the middle of its next step."""
    assert in_rank(llm, number, PLANT.format(statement)) is None
