"""Fixtures that several folders of tests share."""

import pytest


@pytest.fixture(scope="session")
def tiny_moe(tmp_path_factory):
    """The folder of a mixture of experts that loads in a moment."""
    from tests.tiny_models import FAMILIES, save_tiny

    return save_tiny(next(name for name in FAMILIES if "moe" in name.lower()), tmp_path_factory.mktemp("tiny-moe"))
