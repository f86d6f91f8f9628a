"""The files for `ray up`. The one for own machines is run, over SSH."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from moeray.serving.server_config import read_args
from tests.deploy.hosts import Host
from tests.deploy.images import BASE, ROOT
from tests.deploy.programs import need
from tests.servers import wait_for

FILES = ROOT / "deploy/ray-up"
KEY = "key'$(id)\"="
ONE_CORE = '{"CPU": 1}'  # so that two ranks need both machines


@pytest.mark.parametrize("name", ["machines", "aws", "gcp"])
def test_cluster_file_passes_the_schema_and_defaults_of_ray(name):
    """Neither function makes a cloud's client."""
    from ray.autoscaler._private.util import prepare_config, validate_config

    config, machines = (yaml.safe_load((FILES / f"{each}.yaml").read_text()) for each in (name, "machines"))
    prepared = prepare_config(config)
    validate_config(prepared)
    assert sum(each["min_workers"] for each in prepared["available_node_types"].values()) == 1
    assert "pip install -U" not in str(prepared), "Ray's default commands would install a nightly Ray"
    # What is run for own machines stands for the clouds too.
    for key in machines.keys() - {"provider", "auth"}:
        assert config[key] == machines[key] or config[key][:-1] == machines[key], key


def test_serve_file_is_one_that_the_server_takes():
    [application] = yaml.safe_load((FILES / "serve.yaml").read_text())["applications"]
    [model] = read_args(application["args"]).models
    assert model.engine.device == "cuda"


@pytest.mark.parametrize(
    ("text", "output"),
    [
        (f"\ufeffMOERAY_API_KEY={KEY}\r\n\r\n# why\r\nA=b", f"{KEY} b"),
        ("A=b\nhunter2\n", "line 2 of deploy/ray-up/env"),
    ],
)
def test_env_file_is_read_as_it_is_and_never_run(tmp_path, text, output):
    shutil.copy(FILES / "node", tmp_path)
    (tmp_path / "env").write_text(text, newline="")
    ray = tmp_path / ".moeray/venv/bin/ray"
    ray.parent.mkdir(parents=True)
    ray.write_text('#!/bin/sh\necho "$MOERAY_API_KEY $A"')
    ray.chmod(0o755)
    env = {"HOME": tmp_path, "PATH": os.defpath}
    result = subprocess.run([tmp_path / "node", "ray"], env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    assert result.stdout.decode().startswith(output) and b"hunter2" not in result.stdout


@pytest.fixture
def machines(network, images, readable_moe):
    """Those that machines.yaml names, and the operator's HOME, which has the key to them."""
    need("ssh", "ssh-keygen", "rsync")
    torch = re.search(r"^version=(.*)", (ROOT / "scripts/install-cpu-torch").read_text(), re.MULTILINE)[1]
    arguments = [f"--build-arg=BASE={BASE}", f"--build-arg=TORCH={torch}+cpu"]
    image = images.build("moeray-host", Path(__file__).with_name("host.Dockerfile"), *arguments)
    keys = network.folder / "home/.ssh"
    keys.mkdir(parents=True)
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", keys / "moeray"], check=True)
    sshd = ["/usr/sbin/sshd", "-De", "-oAuthorizedKeysFile=/etc/keys/moeray.pub", "-oStrictModes=no"]
    mounts = {"/etc/keys": keys, "/model": readable_moe}
    provider = yaml.safe_load((FILES / "machines.yaml").read_text())["provider"]
    return [Host(network, each, image.root, sshd, mounts) for each in (provider["head_ip"], *provider["worker_ips"])]


@pytest.mark.slow
@pytest.mark.timeout(5400)
def test_ray_up_serves_from_two_machines_upgrades_and_ray_down_stops_both(network, machines):
    checkout, home = network.folder / "checkout", network.folder / "home"
    tracked = subprocess.run(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, capture_output=True).stdout
    subprocess.run(["rsync", "-a", "--from0", "--files-from=-", ROOT, checkout], input=tracked, check=True)
    (checkout / "deploy/ray-up/env").write_text(
        f"MOERAY_API_KEY={KEY}\nRAY_OVERRIDE_RESOURCES={ONE_CORE}\nRAY_worker_niceness=0\n"
    )
    file = checkout / "deploy/ray-up/machines.yaml"
    file.write_text(file.read_text().replace("~/.ssh", f"{home}/.ssh"))  # ssh does not take ~ from HOME
    url = f"http://{machines[0].address}:8000"

    def ray(command, *arguments):
        env = {"HOME": home, "TMPDIR": home, "PATH": os.environ["PATH"], "RAY_USAGE_STATS_ENABLED": "0"}
        line = [Path(sys.executable).with_name("ray"), command, "deploy/ray-up/machines.yaml", *arguments]
        return network.run(*line, cwd=checkout, env=env, stdin=subprocess.DEVNULL, check=False).returncode

    def up(**options):
        model = {"model": "/model", "device": "cpu", "data_parallel_size": 2, "enable_expert_parallel": True} | options
        application = {"name": "moeray", "import_path": "moeray:build_app", "args": {"models": [model]}}
        (checkout / "deploy/ray-up/serve.yaml").write_text(yaml.safe_dump({"applications": [application]}))
        return ray("up", "--yes")

    def check_serves(name):
        wait_for(lambda: network.status(f"{url}/health") == 200, 2400)
        body = {"model": name, "prompt": "Hello", "max_tokens": 8, "ignore_eos": True}
        assert json.load(network.open(f"{url}/v1/completions", body, KEY))["usage"]["completion_tokens"] == 8
        assert network.status(f"{url}/v1/completions", body) == 401
        assert [len(each.processes("ray::WorkerActor")) for each in machines] == [1, 1]

    assert up(served_model_name="first") == 0
    check_serves("first")
    assert up(tensor_paralel_size=2) != 0
    check_serves("first")
    assert up(served_model_name="second") == 0
    check_serves("second")

    assert ray("down", "--yes") == 0
    wait_for(lambda: not any(each.processes() for each in machines), 300)
    assert network.packets_for_elsewhere() == 0
