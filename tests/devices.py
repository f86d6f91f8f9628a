"""Where kernels are tested: on the GPU if there is one, else in Triton's interpreter, which has no bfloat16."""

import dataclasses

import pytest
import torch

from moeray.kernels.platform import PLATFORMS

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
HALF = torch.bfloat16 if ON_GPU else torch.float16
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def use_triton(monkeypatch):
    platform = dataclasses.replace(PLATFORMS["cpu"], uses_triton=True, processors=4, shared_memory=200_000)
    monkeypatch.setitem(PLATFORMS, "cpu", platform)


def relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_close(actual, expected, tolerance=None):
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < (tolerance or TOLERANCES[actual.dtype])
