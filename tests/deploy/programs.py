"""Skips a test whose programs are missing."""

import os
import shutil

import pytest


def need(*programs, root=False):
    if missing := [name for name in programs if not shutil.which(name)]:
        pytest.skip(f"needs {', '.join(missing)}; see Deployment in docs/checks.md")
    if root and os.geteuid() != 0:
        pytest.skip("needs root, to make namespaces and mounts")
