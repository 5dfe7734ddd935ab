"""The models that need no download. Each is described only when asked for, and without importing torch."""

from dataclasses import replace
from pathlib import Path

from longwatch.engine.models.architecture import Experts, ModelConfig, Rope
from longwatch.engine.models.builtin import byte_tokenizer
from longwatch.engine.models.model_source import Builtin, ModelSource


def _tiny(name: str) -> ModelSource:
    config = ModelConfig(
        vocab_size=258,
        hidden_size=128,
        intermediate_size=256,
        num_layers=2,
        num_heads=4,
        num_kv_heads=2,
        head_dim=64,
        max_length=2**20,
        attention_scale=64**-0.5,
        ropes=(Rope(),) * 2,
    )
    weights = "longwatch.engine.models.builtin.tiny_weights:tiny_weights"
    return ModelSource(
        name, config, frozenset({byte_tokenizer.END}), builtin=Builtin(byte_tokenizer.ByteTokenizer, weights)
    )


def _windowed(name: str) -> ModelSource:
    """Five windowed layers and a full one, as in Gemma 3."""
    tiny = _tiny(name)
    config = replace(tiny.config, num_layers=6, ropes=(Rope(),) * 6, window=1024, windowed_layers=(0, 1, 2, 3, 4))
    return replace(tiny, config=config)


def _experts(name: str) -> ModelSource:
    """A token takes 4 of 32 experts, which together cost what `builtin:tiny`'s MLP does."""
    tiny = _tiny(name)
    return replace(tiny, config=replace(tiny.config, experts=Experts((0, 1), 32, 4, 64)))


def _lookup(name: str) -> ModelSource:
    from longwatch.engine import lookup_task

    config = ModelConfig(
        vocab_size=len(lookup_task.WORDS),
        hidden_size=128,
        intermediate_size=32,
        num_layers=2,
        num_heads=2,
        num_kv_heads=2,
        head_dim=32,
        max_length=2**20,
        attention_scale=32**-0.5,
        ropes=(Rope(6.3**16),)
        * 2,  # a pair turns 6.3 times slower than the last, so a lap is about a radian of the next
    )
    weights = "longwatch.engine.models.builtin.lookup_weights:lookup_weights"
    builtin = Builtin(lookup_task.LookupTokenizer, weights, Path(__file__).with_name("lookup_patterns.json"))
    return ModelSource(name, config, frozenset({lookup_task.END}), builtin=builtin)


BUILTINS = {
    "builtin:tiny": _tiny,
    "builtin:lookup": _lookup,
    "builtin:windowed": _windowed,
    "builtin:experts": _experts,
}
