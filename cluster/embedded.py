"""A Ray cluster of one machine that listens on loopback alone, calls nobody, and leaves nothing behind.

A child, the keeper, starts Ray in a session of its own, so that the terminal's signals do not reach it and every
process of it can be found. The keeper ends the session when its stdin closes, which covers a SIGKILL of this process.
"""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

from moeray.errors import StartupError

ADDRESS_PREFIX = "address: "


class EmbeddedCluster:
    def __init__(self, ranks: int = 1) -> None:
        """Begins to start it. Call this before importing Ray, so that the two take their seconds together.

        A rank on a CPU asks Ray for a core, so the cluster claims one for each of `ranks` even if they must share.
        """
        # Ray reads the token once in a process. Given none, it would write one to ~/.ray.
        os.environ.setdefault("RAY_AUTH_MODE", "token")
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
        # Not TMPDIR, which can be deep: Ray's sockets go in here, and their paths hold 107 bytes.
        self._folder = Path(tempfile.mkdtemp(prefix="moeray-", dir=os.environ.get("RAY_TMPDIR", "/tmp")))
        # Ray asks three clouds' metadata services where it is, even with usage stats off, unless HOME has this file.
        (self._folder / "ray_bootstrap_config.yaml").write_text("{}")
        environment = os.environ | {
            "HOME": str(self._folder),
            "MOERAY_REAL_HOME": str(Path.home()),
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this keeps every server on 127.0.0.1
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_worker_niceness": "0",  # at Ray's 15, any other program on the machine would hold up the tokens
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
        }
        with open(self._folder / "keeper.log", "wb") as log:
            self._keeper = subprocess.Popen(
                [sys.executable, "-m", __name__, str(ranks), self._folder],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=environment,
                start_new_session=True,
                text=True,
            )

    def address(self) -> str:
        """Waits until the cluster is up."""
        for line in self._keeper.stdout or ():
            if line.startswith(ADDRESS_PREFIX):
                return line.removeprefix(ADDRESS_PREFIX).strip()
        raise StartupError(f"the embedded Ray cluster did not start:\n{(self._folder / 'keeper.log').read_text()}")

    def stop(self) -> None:
        end_session(self._keeper.pid, self._folder)
        self._keeper.communicate()


def end_session(session: int, folder: Path) -> None:
    """Kills until none is left, since a process can be starting another. The cluster has no state worth saving."""
    while members := session_members(session):
        for pid in members:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.02)
    shutil.rmtree(folder, ignore_errors=True)


def session_members(session: int) -> list[int]:
    members = []
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if (
                pid != os.getpid()
                and os.getsid(pid) == session
                and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
            ):
                members.append(pid)
    return members


def keep(ranks: int, folder: Path) -> None:
    """The keeper's whole life."""
    starting = threading.Lock()

    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        starting.acquire(timeout=30)  # or Ray would start more processes behind the sweep
        end_session(os.getpid(), folder)
        os._exit(0)

    watcher = threading.Thread(target=end_with_parent, daemon=True)
    with starting:
        watcher.start()
        import ray
        from ray._private.utils import get_num_cpus

        ray.init(
            address="local",
            num_cpus=max(ranks, int(get_num_cpus(override_docker_cpu_warning=True))),
            include_dashboard=False,
            object_store_memory=80 << 20,  # about the least that Ray takes: no tensor passes through it
            log_to_driver=False,
            _temp_dir=str(folder),
            _system_config={
                "enable_metrics_collection": False,
                "enable_worker_prestart": False,
                "preload_python_modules": ["moeray.cluster.real_home"],
            },
        )
    with contextlib.suppress(BrokenPipeError):
        print(f"{ADDRESS_PREFIX}{ray.get_runtime_context().gcs_address}", flush=True)
    watcher.join()


if __name__ == "__main__":
    keep(int(sys.argv[1]), Path(sys.argv[2]))
