"""A new user's ways in, each from the committed tree into a new environment outside the checkout."""

import subprocess
import sys
from pathlib import Path

import openai
import pytest

from tests.servers import GRANITE, Server
from tests.system.calls import complete

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture
def clone(tmp_path):
    run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_serves_a_model(source, clone, tiny_moe, tmp_path):
    import torch

    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", tmp_path, clone)  # by way of the sdist
        [package] = tmp_path.glob("*.whl")
    else:
        package = f"git+{clone.as_uri()}"
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    if torch.version.cuda is None:
        run(ROOT / "scripts/install-cpu-torch", python)
    run(python, "-m", "pip", "install", "--quiet", "--no-compile", package)

    home = run(python, "-c", "import moeray.cluster as cluster; print(cluster.__file__)", cwd=tmp_path)
    assert Path(home).is_relative_to(tmp_path / "venv")
    with Server(
        tiny_moe, command=[python.with_name("moeray")], cwd=tmp_path, env={"PYTHONDONTWRITEBYTECODE": ""}
    ) as server:
        assert complete(server.url, server.model)["usage"]["completion_tokens"] == 8


def test_readme_command_sets_up_and_serves_granite(clone):
    import torch

    # Server adds `serve MODEL --port 0`; the script is given only the port.
    command = ["bash", "-c", 'exec scripts/serve "${@:2}"']
    with Server(GRANITE, command=command, cwd=clone) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = client.chat.completions.create(
            model=GRANITE, messages=question, temperature=0, max_tokens=12, stream=True
        )
        assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in stream if chunk.choices)
    if torch.version.cuda is None:
        packages = run(clone / ".venv/bin/pip", "list").lower()
        assert "nvidia" not in packages and "cuda" not in packages
