"""What a GPU's rank needs of its machine, with stand-ins for the GPU and for CuPy."""

import sys
from types import SimpleNamespace

import pytest
import torch

from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.kernels.platform import PLATFORMS, Platform
from moeray.workers.collectives.nccl import load_nccl
from moeray.workers.hardware import choose_platform


def test_a_missing_compiler_in_cc_is_refused_though_there_is_another(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setitem(PLATFORMS, "cuda", Platform(torch.device("cuda", 0), "H100", True, capability=90))
    (tmp_path / "clang").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CC", "gcc-99")
    with pytest.raises(StartupError, match="there is no 'gcc-99'"):
        choose_platform(EngineConfig(model="m"))


def test_a_cupy_that_finds_no_nccl_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy.cuda", SimpleNamespace(nccl=SimpleNamespace(available=False)))
    with pytest.raises(StartupError, match="pip install nvidia-nccl"):
        load_nccl()
