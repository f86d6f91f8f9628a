"""Picks the device, and checks that kernels can be built for it."""

import os
import shutil
import sysconfig
from dataclasses import replace
from pathlib import Path

import torch

from moeray.config import EngineConfig
from moeray.errors import StartupError
from moeray.kernels.platform import Platform, platform_of


def choose_platform(config: EngineConfig) -> Platform:
    return replace(_find_platform(config), deterministic=config.deterministic)


def _find_platform(config: EngineConfig) -> Platform:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return platform_of(torch.device("cpu"))
    if not torch.cuda.is_available():
        raise StartupError("torch sees no GPU; install a CUDA build of torch and NVIDIA's driver, or use --device cpu")
    platform = platform_of(torch.device("cuda", 0))
    if platform.capability < 80:
        raise StartupError(f"the {platform.name} is older than Ampere, which the kernels need; use --device cpu")
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]  # as Triton looks for one
    if not any(map(shutil.which, compilers)):
        raise StartupError(
            f"Triton needs a C compiler at run time, and there is no {compilers[0]!r}; install gcc, or name one in CC"
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise StartupError("Triton needs Python's headers at run time; install them (on Debian: python3-dev)")
    return platform
