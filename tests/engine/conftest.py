import pytest
from engine_cases import write_checkpoint
from huggingface_hub import hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError

from longwatch.engine.source import resolve_model


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def windowed(tmp_path_factory):
    """The same weights, with a window of 13 in the first layer."""
    kinds = ["sliding_attention", "full_attention"]
    return write_checkpoint(
        tmp_path_factory.mktemp("windowed"), model_type="mistral", sliding_window=13, layer_types=kinds
    )


def has_weights(name):
    """Fetches them if need be. False only where they are not here and the hub is out of reach; a wrong name raises."""
    try:
        return bool(try_to_load_from_cache(name, "model.safetensors") or hf_hub_download(name, "model.safetensors"))
    except LocalEntryNotFoundError:
        return False


@pytest.fixture(scope="session")
def download():
    def fetch(name):
        if not has_weights(name):
            pytest.skip(f"needs {name}, and huggingface.co cannot be reached")
        return resolve_model(name).folder

    return fetch
