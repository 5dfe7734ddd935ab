import pytest
from engine_cases import write_checkpoint

from longwatch.engine.errors import EngineError
from longwatch.engine.source import resolve_model


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def download():
    def fetch(name):
        try:
            return resolve_model(name).folder
        except EngineError as error:
            pytest.skip(f"needs {name} from huggingface.co: {error}")

    return fetch
