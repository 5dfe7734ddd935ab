"""The models that need no download. Each is described only when asked for, and without importing torch."""

from pathlib import Path

from longwatch.engine.models.architecture import ModelConfig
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
    )
    weights = "longwatch.engine.models.builtin.tiny_weights:tiny_weights"
    return ModelSource(
        name, config, frozenset({byte_tokenizer.END}), builtin=Builtin(byte_tokenizer.ByteTokenizer, weights)
    )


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
        rope_theta=6.3**16,  # each pair turns 6.3 times slower than the last, so one lap is about a radian of the next
    )
    weights = "longwatch.engine.models.builtin.lookup_weights:lookup_weights"
    builtin = Builtin(lookup_task.LookupTokenizer, weights, Path(__file__).with_name("lookup_patterns.json"))
    return ModelSource(name, config, frozenset({lookup_task.END}), builtin=builtin)


BUILTINS = {"builtin:tiny": _tiny, "builtin:lookup": _lookup}
