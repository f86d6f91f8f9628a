"""Chooses which of a test's cases run by default."""

import pytest


def slow_but(values, *quick):
    """For `parametrize`, with one argument."""
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]
