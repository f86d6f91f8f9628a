"""What the doctor makes of versions and of NCCL's log. The lines follow the format strings of NCCL 2.28 to 2.30."""

import re
import tomllib
from pathlib import Path

import pytest

from moeray.cluster.doctor.software import LEAST, judge_shared_memory, judge_versions
from moeray.cluster.doctor.transports import judge_transports

ONE_NODE, TWO_NODES = ["a", "a"], ["a", "b"]


def log(channel, path="NVL"):
    ring = f"Pattern 4, crossNic 0, nChannels 12, bw 30.000000/30.000000, type {path}/PIX, sameChannels 1"
    arriving = "Channel 00/0 : 1[1] -> 0[0] [receive] via NET/Other/0"
    return "".join(f"host:71:92 [0] NCCL INFO {line}\n" for line in (ring, arriving, f"Channel {channel}"))


@pytest.mark.parametrize(
    ("text", "nodes", "status", "transport"),
    [
        (log("00/0 : 0[0] -> 1[1] via P2P/CUMEM/read"), ONE_NODE, "ok", "P2P over NVLink"),
        (log("03/1 : 0[0] -> 1[1] via P2P/IPC", "PHB"), ONE_NODE, "warn", "P2P over PCIe"),
        (log("00 : 0[0] -> 1[1] via SHM/direct/direct", "SYS"), ONE_NODE, "warn", "SHM"),
        (log("00 : 0[0] -> 1[1] via SHM/direct", "SYS"), ONE_NODE, "warn", "SHM"),
        (log("00/0 : 0[0] -> 1[1] [send] via NET/IB/0/GDRDMA"), ONE_NODE, "warn", "IB with GPUDirect"),
        (log("00/1 : 0[0] -> 1[0] [send] via NET/IB/2(1)/GDRDMA/Shared"), TWO_NODES, "ok", "IB with GPUDirect"),
        (log("00/0 : 0[0] -> 1[0] [send] via NET/AWS Libfabric/0"), TWO_NODES, "warn", "AWS Libfabric"),
        (log("00/0 : 0[0] -> 1[0] [send] via NET/Socket/0"), TWO_NODES, "warn", "sockets"),
        ("", TWO_NODES, "warn", None),
    ],
)
def test_a_transport_is_named_and_judged_by_the_placement(text, nodes, status, transport):
    [finding] = judge_transports([text, ""], nodes, shares_gpu=False)
    assert (finding.status, finding.data.get("transport")) == (status, transport)


def test_sockets_are_expected_between_ranks_that_share_a_gpu():
    [finding] = judge_transports([log("00/0 : 0[0] -> 1[0] [send] via NET/Socket/0")], ONE_NODE, shares_gpu=True)
    assert finding.status == "ok" and "sockets within a" in finding.message


def test_libraries_must_agree_and_drivers_need_not():
    ranks = {"a": {"driver for CUDA": "13.0", "NCCL": "2.28.9"}, "b": {"driver for CUDA": "13.1", "NCCL": "2.9.9"}}
    assert [each.message for each in judge_versions("devices", ranks)] == [
        "NCCL is 2.28.9 on a but 2.9.9 on b; install the same on every node",
        "NCCL is 2.9.9 on b; install 2.28 or newer",
    ]


def test_a_small_shared_memory_matters_only_where_nccl_runs():
    [finding] = judge_shared_memory({"head": 1 << 20, "a": 64 << 20, "b": 8 << 30}, {"a", "b"})
    assert finding.status == "warn" and "64 MiB are free on a" in finding.message


def test_the_least_versions_are_the_packages_own():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    lines = [
        f"python{project['requires-python']}",
        *project["dependencies"],
        *project["optional-dependencies"]["cuda13"],
    ]
    required = dict(re.findall(r"^([a-z]+)\S*?>=([\d.]+)", "\n".join(lines), re.MULTILINE))
    assert all(required[name.lower()] == LEAST[name] for name in LEAST.keys() - {"NCCL"})
