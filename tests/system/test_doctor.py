"""`moeray doctor` on real ranks, sound and damaged. The test on nodes runs this file as a program."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from moeray.cluster.ray_engine import ray_cluster
from moeray.config import EngineConfig
from tests.nodes import Cluster, can_isolate, isolate
from tests.servers import MOERAY

LAYOUTS = ["tensor parallel", "expert parallel", "pipeline parallel"]
ON_CPUS = EngineConfig(model="", device="cpu", data_parallel_size=2)


def doctor(*flags, prefix=(), **options):
    command = [*prefix, *MOERAY, "doctor", "--json", "--device", "cpu", "--timeout", "500", *flags]
    run = subprocess.run(command, stdout=subprocess.PIPE, **options)
    report = json.loads(run.stdout)
    assert run.returncode == (0 if report["ok"] else 1)
    return report["ok"], report["checks"]


def pretend_triton(folder, version):
    (info := folder / f"triton-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: triton\nVersion: {version}\n")
    return os.pathsep.join([str(folder), *map(os.path.abspath, sys.path)])


@pytest.mark.slow
def test_an_old_library_fails_its_check_and_the_others_pass(tmp_path):
    ok, checks = doctor(env=os.environ | {"PYTHONPATH": pretend_triton(tmp_path, "3.1.0")})
    assert not ok
    assert [each["message"] for each in checks if each["status"] != "ok"] == [
        "Triton is 3.1.0 on 127.0.0.1; install 3.6 or newer"
    ]
    timed = [each["check"] for each in checks if each["data"].get("seconds", 0) > 0]
    assert timed == ["all-reduce"] * 2 + ["all-to-all"] * 2
    assert [each["check"] for each in checks if each["data"].get("error", 1) < 1e-4] == ["one rank", *LAYOUTS]


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(None, [ON_CPUS]):
        yield


def failures_with(damage, seconds=500):
    """By check, when rank 1 has run `damage` before its first collective."""
    import ray

    from moeray.cluster.doctor.checkup import Checkup

    failures = {}

    def show(finding):
        if finding.check == "devices":
            checkup.probes.seconds = seconds
            ray.wait([checkup.probes._actors[1].__ray_call__.remote(damage)], timeout=5)
        if finding.status == "fail":
            failures[finding.check] = finding.message

    checkup = Checkup(ON_CPUS, 2, 500, show)
    asyncio.run(checkup.run())
    return failures


def changing(collective, change):
    def damage(actor):
        from moeray.workers.collectives.gloo import GlooGroup

        sound = getattr(GlooGroup, collective)
        setattr(GlooGroup, collective, lambda group, x, *rest: sound(group, change(x), *rest))

    return damage


@pytest.mark.slow
@pytest.mark.parametrize(
    ("collective", "failing"),
    [
        ("all_reduce", ["all-reduce", "tensor parallel"]),
        ("all_to_all", ["all-to-all", "expert parallel"]),
        ("send", ["pipeline parallel"]),
    ],
)
def test_a_link_that_loses_data_fails_the_checks_that_use_it(cluster, collective, failing):
    failures = failures_with(changing(collective, lambda x: x if x.dtype.itemsize == 1 else x * 0))
    assert list(failures) == failing
    assert all("127.0.0.1" in message for message in failures.values())


@pytest.mark.slow
def test_a_hung_collective_is_named(cluster):
    failures = failures_with(changing("all_to_all", lambda x: time.sleep(3600)), seconds=20)
    assert list(failures) == ["all-to-all"]
    assert "hung: rank 0 on 127.0.0.1, rank 1 on 127.0.0.1" in failures["all-to-all"]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "words"), [(signal.SIGSTOP, "is frozen"), (signal.SIGKILL, "died")])
def test_a_frozen_or_dead_rank_is_named(cluster, number, words):
    failures = failures_with(lambda actor: os.kill(os.getpid(), number), seconds=20)
    assert list(failures) == ["connect"]
    assert f"rank 1 on 127.0.0.1 {words}" in failures["connect"]


def on_nodes(folder):
    with Cluster(workers=0) as cluster:
        nodes = [cluster.add(cores=2), cluster.add(cores=2)]
        hosts = [node.address for node in nodes]

        def joining(*flags):
            return doctor("--ray-address", cluster.address, *flags, prefix=cluster.head.prefix)

        ok, checks = joining("--ranks", "4")
        messages = {each["check"]: each["message"] for each in checks}
        assert ok and all(host in messages["ranks"] for host in hosts)
        assert [messages[name][:17] for name in LAYOUTS] == [
            "-tp 2 -dp 2 -pp 1",
            "-tp 1 -dp 4 -pp 1",
            "-tp 1 -dp 2 -pp 2",
        ]
        assert [each["data"]["ranks"] for each in checks if each["check"] == "all-reduce"] == [4, 4, 2, 2]

        os.environ["PYTHONPATH"] = pretend_triton(folder, "9.0.0")
        odd = cluster.add()
        ok, (versions, ranks) = joining("--ranks", "6", "--timeout", "30")
        assert not ok and f"9.0.0 on {odd.address}" in versions["message"]
        assert "Waiting for 6 x 1 CPU: 5 of the cluster's 5 are free" in ranks["message"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_on_nodes(tmp_path):
    if not can_isolate():
        pytest.skip("needs iproute2 and the right to make namespaces")
    subprocess.run(
        [sys.executable, "-m", "tests.system.test_doctor", tmp_path], cwd=Path(__file__).parents[2], check=True
    )


if __name__ == "__main__":
    isolate()
    on_nodes(Path(sys.argv[1]))
