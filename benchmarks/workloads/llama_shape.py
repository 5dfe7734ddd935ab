"""A model of Llama-3-8B's shape that takes a million tokens. It needs no file of weights."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

LLAMA_3_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**21,
    "rope_theta": 500_000.0,
    "dtype": "bfloat16",
}


@contextmanager
def model_folder(config: Mapping[str, object] = LLAMA_3_8B) -> Iterator[str]:
    """For `load_format="dummy"`."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder
