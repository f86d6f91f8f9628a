"""A real Ray cluster on one machine: each node has a network namespace and a Ray folder of its own, on one bridge.

The program must first call `isolate`. There is then no route to anywhere else, and nothing outlives the program.
"""

import contextlib
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.servers import MOERAY, Server, wait_for

ISOLATED = "MOERAY_TEST_ISOLATED"
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
SUBNET = "192.0.2"
# Ray gives a silent node up after 20 s, in place of a minute.
RAY_SETTINGS = {"health_check_period_ms": 1000, "health_check_timeout_ms": 3000}
BIN = Path(sys.executable).parent


def can_isolate():
    probe = [*UNSHARE, "sh", "-ec", "ip link add bridge0 type bridge; ip link add left0 type veth peer name right0"]
    return all(map(shutil.which, ["unshare", "nsenter", "ip"])) and subprocess.run(probe).returncode == 0


def isolate():
    """Runs this program again from its start, in namespaces of its own, under a shell that reaps its orphans."""
    if ISOLATED not in os.environ:
        command = [*UNSHARE, "bash", "-c", '"$@"; exit', "bash", sys.executable, *sys.orig_argv[1:]]
        os.execvpe("unshare", command, os.environ | {ISOLATED: "1"})


def shell(script, *prefix):
    subprocess.run([*prefix, "sh", "-ec", script], check=True)


class Node:
    def __init__(self, number, folder, flags):
        self.address, self._port = f"{SUBNET}.{number}", f"port{number}"
        self.folder = folder / f"node{number}"
        self.folder.mkdir()
        self._holder = subprocess.Popen(["unshare", "--net", "--mount", "sleep", "infinity"])
        wait_for(lambda: psutil.Process(self._holder.pid).name() == "sleep")
        self._namespace = os.readlink(f"/proc/{self._holder.pid}/ns/net")
        self.prefix = ["nsenter", "--target", str(self._holder.pid), "--net", "--mount", f"--wdns={os.getcwd()}"]
        shell(f"ip link add {self._port} master bridge0 up type veth peer name eth0 netns {self._holder.pid}")
        network = f"ip link set lo up; ip address add {self.address}/24 dev eth0; ip link set eth0 up"
        shell(f"{network}; mount --bind {self.folder} {folder}/ray", *self.prefix)
        start = [BIN / "ray", "start", "--node-ip-address", self.address, "--object-store-memory", 80 << 20, *flags]
        with open(self.folder / "start.log", "wb") as log:
            command = [*self.prefix, *map(str, start)]
            # On a busy machine a raylet can give up on its agent, after a time that has no setting.
            started = any(subprocess.call(command, stdout=log, stderr=log) == 0 for _ in range(3))
        assert started, (self.folder / "start.log").read_text()

    def run(self, *command):
        """Returns its output."""
        result = subprocess.run([*self.prefix, *map(str, command)], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def processes(self, title=""):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                inside = os.readlink(f"/proc/{process.pid}/ns/net") == self._namespace
                if inside and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def link(self, up):
        """A link that is down drops packets, and tells nobody."""
        shell(f"ip link set {self._port} {'master bridge0' if up else 'nomaster'}")

    def kill(self):
        while processes := self.processes():
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self._holder.wait()


class Cluster:
    """A head without cores, and workers with one each: so an engine's ranks are on different nodes."""

    def __init__(self, workers, dashboard=False):
        """Without the `dashboard`, Ray also gathers no logs and no metrics, which spares the CPU."""
        self._flags = ["--include-log-monitor", dashboard]
        assert ISOLATED in os.environ
        self._folder = Path(tempfile.mkdtemp(prefix="nodes-", dir="/tmp"))
        self._numbers = itertools.count(2)
        (self._folder / "ray").mkdir()
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks the clouds where it is
        os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)
        os.environ.update(
            HOME=str(self._folder),
            RAY_TMPDIR=str(self._folder),
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_enable_worker_prestart="0",
            RAY_worker_niceness="0",
            RAY_raylet_start_wait_time_s="60",
            PYTHONPATH=os.pathsep.join(map(os.path.abspath, sys.path)),
        )
        shell("ip link set lo up; ip link add bridge0 address 02:00:00:00:00:01 up type bridge")  # or it takes a port's
        shell(f"ip address add {SUBNET}.1/24 dev bridge0")
        flags = ["--head", "--num-cpus", 0, "--include-dashboard", dashboard]
        flags += ["--system-config", json.dumps(RAY_SETTINGS | {"enable_metrics_collection": dashboard}), *self._flags]
        self.head = Node(next(self._numbers), self._folder, flags)
        self.address = f"{self.head.address}:6379"
        self.workers = []
        for _ in range(workers):
            self.add()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for node in (self.head, *self.workers):
            node.kill()
        shutil.rmtree(self._folder, ignore_errors=True)

    def add(self, cores=1):
        flags = ["--address", self.address, "--num-cpus", cores, *self._flags]
        self.workers.append(Node(next(self._numbers), self._folder, flags))
        return self.workers[-1]

    def remove(self, node):
        node.kill()
        self.workers.remove(node)

    def processes(self, title=""):
        return [process for node in (self.head, *self.workers) for process in node.processes(title)]

    def serve(self, model, *flags):
        """Runs `moeray serve` on the head."""
        joining = ("--ray-address", self.address, "--host", self.head.address, "--device", "cpu")
        return Server(model, *joining, *flags, command=(*self.head.prefix, *MOERAY))
