"""The scripts of a clone, with programs that only say how they were called."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize(("script", "last_line"), [("serve", "moeray serve X"), ("test", "pytest -rfEs")])
@pytest.mark.parametrize("named", ["", "other", "{tmp}/else where"])
def test_a_script_runs_in_the_environment_that_setup_made(script, last_line, named, tmp_path):
    clone, named = tmp_path / "clone", named.format(tmp=tmp_path)
    venv = clone / (named or ".venv")
    write_program(clone / "scripts/setup", "")
    write_program(venv / "bin/activate", f'PATH="{venv}/bin:$PATH"')
    for program in "moeray", "ruff", "mypy", "lint-imports", "pytest":
        write_program(venv / "bin" / program, f'echo {program} "$@"')
    command = [shutil.copy(ROOT / "scripts" / script, clone / "scripts"), "X"]
    output = subprocess.check_output(command, env=os.environ | {"MOERAY_VENV": named}, cwd=tmp_path, text=True)
    assert output.splitlines()[-1].startswith(last_line)
