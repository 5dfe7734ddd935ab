"""The weights of `builtin:lookup`, constructed to do the task in `lookup_task.py`.

Each layer has a retrieval head, which matches keys in the dimensions that RoPE hardly turns, and a local head, which
uses the turning ones to see only the last few dozen tokens. The MLPs are zero.

    layer 0, retrieval: an `ask` token copies the relayed value of its key into `found`
    layer 0, local:     the key of the nearest `name` tokens goes into `named`
    layer 1, retrieval: the token that wants a slot copies the named key's `value` or `found` into `result`

Other tokens rest on the first token and the records, as a real model's heads rest on a sink and a few columns.
"""

from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from longwatch.engine.lookup_task import NUM_KEYS, NUM_SLOTS, RELAYED_SLOT, WORDS, Word
from longwatch.engine.models.architecture import ModelConfig

_DIGITS = 20  # tens, then units
# The residual stream's features, with their sizes. Those ending in 0 or 1 feed that layer's retrieval head.
_SIZES = {
    **{"ballast": 1, "placed": 1, "noise": 3, "tag": NUM_KEYS, "named": NUM_KEYS},
    **{"salience0": 1, "key0": NUM_KEYS, "asked0": NUM_KEYS},
    **{"salience1": 1, "key1": NUM_KEYS, "slot1": NUM_SLOTS, "wanted1": NUM_SLOTS + 1},
    **{"value": _DIGITS, "found": _DIGITS, "result": _DIGITS},
}
_AT = {name: stop - _SIZES[name] for name, stop in zip(_SIZES, accumulate(_SIZES.values()), strict=True)}
_BALLAST = 100.0  # dwarfs the other features, so that RMS normalisation leaves them as they are

# In nats.
_SALIENCE = 17.0  # over the fillers: a million of them then get about 1% of the attention
_SINK = 1.08  # times that, which gives the first token a third of it
_MATCH = 30.0
_NEARNESS = 40.0  # for each of the local head's frequencies
# Of a head's 16 rotating pairs: 0.025 to 4e-7 radians a token, and under 1e-8.
_LOCAL_PAIRS = list(range(2, 9))
_STILL_DIMS = [*range(10, 16), *range(26, 32)]


def lookup_weights(config: ModelConfig) -> dict[str, Tensor]:
    hidden, inner, size = config.hidden_size, config.intermediate_size, config.head_dim
    gain = np.full(hidden, _BALLAST / hidden**0.5)
    weights = {"model.embed_tokens.weight": _embeddings(hidden), "model.norm.weight": gain}
    weights["lm_head.weight"] = _head(hidden)
    for layer in range(config.num_layers):
        q, k, v, out = _attention(layer, size, hidden)
        tensors = {
            "self_attn.q_proj": q.reshape(-1, hidden) / config.attention_scale,
            "self_attn.k_proj": k.reshape(-1, hidden),
            "self_attn.v_proj": v.reshape(-1, hidden),
            "self_attn.o_proj": out.reshape(-1, hidden).T,
            "input_layernorm": gain,
            "post_attention_layernorm": gain,
            "mlp.gate_proj": np.zeros((inner, hidden)),
            "mlp.up_proj": np.zeros((inner, hidden)),
            "mlp.down_proj": np.zeros((hidden, inner)),
        }
        weights.update({f"model.layers.{layer}.{name}.weight": array for name, array in tensors.items()})
    return {name: torch.from_numpy(array).float().contiguous() for name, array in weights.items()}


def _attention(layer: int, size: int, hidden: int) -> np.ndarray:
    """q, k, v and the transposed output projection, each [retrieval or local, head dimension, feature]."""
    q, k, v, out = projections = np.zeros((4, 2, size, hidden))

    def connect(matrix: np.ndarray, dims: list[int] | range, feature: str, weight: float = 1.0) -> None:
        dims = list(dims[: _SIZES[feature]])
        matrix[dims, _AT[feature] + np.arange(len(dims))] = weight

    salience, key, rest = _STILL_DIMS[:1], _STILL_DIMS[1 : 1 + NUM_KEYS], _STILL_DIMS[1 + NUM_KEYS :]
    connect(q[0], salience, "ballast", _SALIENCE / _BALLAST)
    connect(k[0], salience, f"salience{layer}")
    connect(q[0], key, "named" if layer else "asked0", _MATCH)
    connect(k[0], key, f"key{layer}")
    connect(q[0], rest, "wanted1" if layer else "noise", _MATCH if layer else 0.5)
    connect(k[0], rest, "slot1" if layer else "noise")
    connect(v[0], range(size), "value")
    connect(v[0], range(size), "found")
    connect(out[0], range(size), "result" if layer else "found")

    q[1, _LOCAL_PAIRS, _AT["ballast"]] = _NEARNESS / _BALLAST
    k[1, _LOCAL_PAIRS, _AT["placed"]] = 1
    if layer == 0:
        connect(v[1], range(size), "tag")
        connect(out[1], range(size), "named")
    return projections


def _embeddings(hidden: int) -> np.ndarray:
    rng, table = np.random.RandomState(0), np.zeros((len(WORDS), hidden))
    for row, word in zip(table, WORDS, strict=True):
        for feature, number, amount in _features(word):
            row[_AT[feature] + number] = amount
        if word.kind == "filler":
            row[_AT["noise"] : _AT["noise"] + _SIZES["noise"]] = rng.standard_normal(_SIZES["noise"]).clip(-2, 2)
    return table


def _features(word: Word) -> list[tuple[str, int, float]]:
    kind, key, slot, value = word
    features = [("ballast", 0, _BALLAST)]
    if kind in ("answer", "digits"):  # not `placed`, so the local head looks past them to the name
        return [*features, ("wanted1", 0 if kind == "answer" else slot + 1, 1)]
    features.append(("placed", 0, 1))
    if kind == "start":
        features += [("salience0", 0, _SINK), ("salience1", 0, _SINK)]
    elif kind == "name":
        features.append(("tag", key, 1))
    elif kind == "ask":
        features += [("asked0", key, 1), ("salience1", 0, 1), ("key1", key, 1), ("slot1", RELAYED_SLOT, 1)]
    elif kind in ("entry", "faint"):
        # In fp8 a faint key has the same codes as a true one. Only its scale tells them apart.
        strength, layer = 1 if kind == "entry" else 0.5, int(slot != RELAYED_SLOT)
        features += [(f"salience{layer}", 0, strength), (f"key{layer}", key, strength)]
        features += [("slot1", slot, strength * layer), ("value", value // 10, 1), ("value", 10 + value % 10, 1)]
    return features


def _head(hidden: int) -> np.ndarray:
    head = np.zeros((len(WORDS), hidden))
    for row, (kind, _, slot, value) in zip(head, WORDS, strict=True):
        if kind == "digits":
            row[[_AT["wanted1"] + slot, _AT["result"] + value // 10, _AT["result"] + 10 + value % 10]] = 10
        elif kind == "end":
            row[_AT["wanted1"] + NUM_SLOTS] = 50
    return head
