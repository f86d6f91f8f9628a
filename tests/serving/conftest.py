import contextlib
import functools

import pytest
from tokenizers import Tokenizer

from tests.serving.scripted import ScriptedEngine, scripted_server, write_model


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The folder of a model with no weights, by the family of its template."""
    return functools.cache(lambda family: write_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def server_of(folder_of):
    with contextlib.ExitStack() as stack:
        started = functools.cache(lambda family: stack.enter_context(scripted_server(folder_of(family))))

        def fresh(family):
            started(family).engine.reset()
            return started(family)

        yield fresh


@pytest.fixture
def server(server_of):
    return server_of("qwen")


@pytest.fixture
def engine(folder_of, monkeypatch):
    """The scripted engine that an `LLM` gets in this test. Its `folder` is the model to name."""
    scripted = ScriptedEngine(Tokenizer.from_file(str(folder_of("qwen") / "tokenizer.json")))
    scripted.folder = str(folder_of("qwen"))

    async def start_engine(config, **options):
        scripted.open()  # an earlier `LLM` has closed its client
        return scripted.client

    monkeypatch.setattr("moeray.serving.llm.start_engine", start_engine)
    return scripted
