"""What is installed on a node, and whether it will do."""

import contextlib
import hashlib
import platform
import re
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import ray

from moeray.cluster.doctor.finding import Finding

LEAST = {"Python": "3.11", "Ray": "2.61", "torch": "2.11", "Triton": "3.6", "CuPy": "14", "NCCL": "2.28"}
MAY_DIFFER = {"device", "driver for CUDA"}
LEAST_SHARED_BYTES = 1 << 30


def inspect_node() -> tuple[dict[str, str], int]:
    """Its versions, and the free bytes of /dev/shm. The digest tells apart checkouts that have one version number."""
    package = Path(__file__).parents[2]
    sources = sorted([*package.glob("*.py"), *package.glob("*/**/*.py")])
    found = {"Python": platform.python_version(), "Ray": ray.__version__}
    for name in "torch", "Triton", "moeray":
        found[name] = "unknown"
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name).partition("+")[0]  # a node without GPUs may have torch's CPU build
    found["source"] = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:8]
    return found, shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 0


def judge_versions(check: str, places: dict[str, dict[str, str]]) -> list[Finding]:
    """`places` has the versions on each node, or on each rank."""
    problems, summary = [], []
    for name in dict.fromkeys(name for found in places.values() for name in found):
        holders: dict[str, list[str]] = {}
        for place, found in places.items():
            holders.setdefault(found[name], []).append(place)
        where = {version: f"{version} on {', '.join(own)}" for version, own in holders.items()}
        summary.append(f"{name} {' and '.join(holders)}")
        if len(holders) > 1 and name not in MAY_DIFFER:
            what = "moeray's source" if name == "source" else name
            problems.append(f"{what} is {' but '.join(where.values())}; install the same on every node")
        old = [where[version] for version in holders if _numbers(version) < _numbers(LEAST.get(name, ""))]
        problems += [f"{name} is {each}; install {LEAST[name]} or newer" for each in old]
    failures = [Finding("fail", check, problem, places) for problem in problems]
    return failures or [Finding("ok", check, ", ".join(summary), places)]


def _numbers(version: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", version)))


def judge_shared_memory(free: dict[str, int], nccl_nodes: set[str]) -> Iterator[Finding]:
    small = sorted(node for node in nccl_nodes if free[node] < LEAST_SHARED_BYTES)
    for node in small:
        advice = "NCCL can run out of it; give it 1 GiB or more (Docker's --shm-size, or the chart's sharedMemory)"
        yield Finding("warn", "/dev/shm", f"{free[node] >> 20} MiB are free on {node}, and {advice}", free)
    if not small:
        yield Finding("ok", "/dev/shm", f"at least {min(free.values()) >> 20} MiB free on each node", free)
