"""Fixtures that several folders of tests share."""

import functools

import pytest

ON_RAY = ("system/", "deploy/", "serving/test_real_server")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Tests that start Ray mostly wait. They take turns in one process, while another runs the rest by the file."""
    for item in items:
        name = item.nodeid.removeprefix("tests/").partition("::")[0]
        item.add_marker(pytest.mark.xdist_group("ray" if name.startswith(ON_RAY) else name))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a checkpoint that loads in a moment, by its family and overrides. Tests share it."""
    from tests.tiny_models import save_tiny

    return functools.cache(lambda family, **overrides: save_tiny(family, tmp_path_factory.mktemp(family), **overrides))


@pytest.fixture(scope="session")
def tiny_moe(tiny):
    return tiny("qwen3_moe")


@pytest.fixture(scope="session")
def chat_moe(tmp_path_factory):
    """A `tiny_moe` whose tokenizer and template have Qwen's marks for thinking and tools."""
    from tests.serving.scripted import VOCABULARY, write_model
    from tests.tiny_models import save_tiny

    folder = save_tiny("qwen3_moe", tmp_path_factory.mktemp("chat"), vocab_size=VOCABULARY, eos_token_id=None)
    (folder / "chat_template.jinja").unlink()
    return write_model(folder, "qwen")
