"""Small checkpoints, prompts and comparisons that the engine's tests share."""

import json
import random
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from longwatch import LLM, SamplingParams

# Short prompts skip nothing at the default settings.
SMALL_TILES = {"tile": 8, "window": 8, "sinks": 2, "mass": 0.3, "min_length": 8}
SPARSE = {"attn_type": "sparse", "sparse_config": SMALL_TILES}
A_SHAPE = {"attn_type": "a_shape", "sparse_config": SMALL_TILES}
PATTERNS = {
    "sparse": SPARSE,
    "spans": {"attn_type": "sparse", "sparse_config": SMALL_TILES | {"spans": 2}},
    "a_shape": A_SHAPE,
    "adaptive": {"attn_type": "adaptive", "sparse_config": SMALL_TILES | {"threshold": 0.5, "spans": 2}},
    "minference": {"attn_type": "minference", "sparse_config": SMALL_TILES},
    "pattern_file": {
        "attn_type": "minference",
        "sparse_config": SMALL_TILES | {"spans": 2, "top_blocks": 2},
        "pattern_path": Path(__file__).with_name("small_patterns.json"),
    },
}


def write_checkpoint(folder, vocab_size=96, num_layers=2, **overrides):
    """A random Llama with 4 query and 2 KV heads of 16, and no tokenizer."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"model.embed_tokens": (vocab_size, 32), "model.norm": (32,), "lm_head": (vocab_size, 32)}
    layer = {"input_layernorm": (32,), "post_attention_layernorm": (32,), "self_attn.o_proj": (32, 64)}
    layer |= {"self_attn.q_proj": (64, 32), "self_attn.k_proj": (32, 32), "self_attn.v_proj": (32, 32)}
    layer |= {"mlp.gate_proj": (48, 32), "mlp.up_proj": (48, 32), "mlp.down_proj": (32, 48)}
    shapes |= {f"model.layers.{n}.{name}": shape for n in range(num_layers) for name, shape in layer.items()}
    tensors = {
        f"{name}.weight": torch.randn(shape, generator=generator) / 4 + (len(shape) == 1)
        for name, shape in shapes.items()
    }
    config = {
        "model_type": "llama",
        "vocab_size": vocab_size,
        "hidden_size": 32,
        "intermediate_size": 48,
        "head_dim": 16,
    }
    config |= {
        "num_hidden_layers": num_layers,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | overrides))
    return folder


PIECES = ["▁", "▁red", "red", "▁fox", "fox", "▁a", "a", "\N{REPLACEMENT CHARACTER}"]
TURN = "<|turn|>"


def write_piece_model(folder):
    """A random Llama with a tokenizer like Llama 2's. It writes only pieces and special tokens, never single bytes."""
    from transformers import LlamaTokenizer

    names = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *PIECES]
    tokenizer = LlamaTokenizer(vocab={name: number for number, name in enumerate(names)}, merges=[])
    tokenizer.add_special_tokens({"additional_special_tokens": [TURN]})
    tokenizer.chat_template = "{% for m in messages %}" + TURN + "{{ m.content }}{% endfor %}" + TURN
    tokenizer.save_pretrained(write_checkpoint(folder, len(tokenizer)))
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    # The first feature is always large, and the output layer reads it as a bias against the tokens before the pieces.
    tensors["model.embed_tokens.weight"][:, 0] = 8
    for layer in range(2):
        for name in ("self_attn.o_proj", "mlp.down_proj"):
            tensors[f"model.layers.{layer}.{name}.weight"][0] = 0
    tensors["lm_head.weight"][:, 0] = torch.where(torch.arange(len(tokenizer)) < 259, -20.0, 0.0)
    save_file(tensors, folder / "model.safetensors")
    return tokenizer


def engine(model, **settings):
    return LLM(model, **{"device": "cpu", "block_size": 4, "num_kv_blocks": 512, "verbose": False, **settings})


def prompt(length, seed=0):
    rng = random.Random(seed)
    return {"prompt_token_ids": [rng.randrange(96) for _ in range(length)]}


def greedy(max_tokens=6, **settings):
    return SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, logprobs=0, **settings)


def answer(output):
    """(token, log-probability) for each generated token."""
    completion = output.outputs[0]
    assert completion.error is None
    return [
        (token, entry[token].logprob) for token, entry in zip(completion.token_ids, completion.logprobs, strict=True)
    ]


def answers(llm, prompts, params=None):
    return [answer(output) for output in llm.generate(prompts, params or greedy())]


def alone(model, prompts, params=None, **settings):
    """The reference: each request by itself, cold and unchunked."""
    llm = engine(model, enable_prefix_caching=False, max_num_seqs=1, max_num_batched_tokens=4096, **settings)
    return answers(llm, prompts, params)


def assert_same_answers(actual, expected, tolerance):
    for one, other in zip(actual, expected, strict=True):
        assert [token for token, _ in one] == [token for token, _ in other]
        assert max(abs(a - b) for (_, a), (_, b) in zip(one, other, strict=True)) <= tolerance


def assert_blocks_conserved(llm):
    """Each block is free, idle or held, once; and is held by exactly the requests whose tables name it."""
    scheduler = llm._scheduler
    pool, holders = scheduler.pool, {}
    for request in scheduler.running:
        for group, table in zip(llm.config.layer_groups, request.block_tables, strict=True):
            for block in table[request.first_block if group.window else 0 :]:
                holders[block] = holders.get(block, 0) + 1
    assert holders == pool.holders
    unheld = [block for tier in (pool.device, pool.host) for block in (*tier.untouched, *tier.recycled, *tier.idle)]
    assert sorted([*unheld, *holders]) == list(range(pool.size))
    assert not any(any(request.block_tables) for request in scheduler.waiting)


def drain(llm):
    """Step until nothing is left, and return the final outputs by id."""
    outputs = {}
    while llm.has_unfinished_requests():
        outputs |= {output.request_id: output for output in llm.step()}
        assert_blocks_conserved(llm)
    return outputs
