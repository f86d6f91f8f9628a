"""Several hosts on one machine, each with its own network, processes and root file system. None has a route out."""

import contextlib
import ctypes
import json
import shlex
import subprocess
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

SWITCH = "192.0.2.1"


class Network:
    """A switch that is every host's gateway and leads nowhere. The test's own calls come from it."""

    def __init__(self, folder):
        self.folder, self.hosts = folder, []
        script = f"""
            ip link set lo up; ip link add name switch type bridge; ip address add {SWITCH}/24 dev switch
            ip link set switch up; echo 0 > /proc/sys/net/ipv4/ip_forward; echo ready; read _
        """
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._holder = subprocess.Popen(["unshare", "--net", "sh", "-ec", script], **pipes)
        assert self._holder.stdout.readline() == b"ready\n"
        self._threads = ThreadPoolExecutor(8, initializer=self._enter)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for host in self.hosts:
            host.kill()
        self._threads.shutdown()
        self._holder.communicate()

    def _enter(self):
        with open(f"/proc/{self._holder.pid}/ns/net") as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0

    def submit(self, function, *arguments, **options):
        """Calls it on the switch, where the sockets and processes that it makes stay."""
        return self._threads.submit(function, *arguments, **options)

    def run(self, *command, **options):
        return self.submit(subprocess.run, command, **{"check": True, "text": True} | options).result()

    def open(self, url, body=None, key=None):
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        request = urllib.request.Request(url, body and json.dumps(body).encode(), headers)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return self.submit(direct.open, request, timeout=300).result()

    def status(self, url, body=None, key=None):
        """None if nothing answers."""
        try:
            with self.open(url, body, key) as reply:
                return reply.status
        except OSError as error:
            return getattr(error, "code", None)

    def packets_for_elsewhere(self):
        names, counts = map(str.split, Path(f"/proc/{self._holder.pid}/net/snmp").read_text().splitlines()[:2])
        return int(counts[names.index("InAddrErrors")])


class Host:
    """Runs `command` as process 1 over the folder `root`, which is left as it is. `mounts` is {path: folder}."""

    def __init__(self, network, address, root, command, mounts=None, env=None, user="0:0", read_only=False, names=None):
        self.address, self._user = address, user
        self._env = env or {"PATH": "/usr/sbin:/usr/bin"}
        folder = Path(tempfile.mkdtemp(prefix=f"{address}-", dir=network.folder))
        self.log, self.files = folder / "log", folder / "upper"
        name = f"host-{address.rpartition('.')[2]}"
        (self.files / "etc").mkdir(parents=True)
        names = {"localhost": "127.0.0.1", name: address} | (names or {})
        (self.files / "etc/hosts").write_text("".join(f"{ip} {each}\n" for each, ip in names.items()))
        (self.files / "etc/resolv.conf").write_text("nameserver 127.0.0.1\n")  # refuses at once
        binds = "\n".join(
            f"mount --mkdir --bind {shlex.quote(str(source))} root{path}" for path, source in (mounts or {}).items()
        )
        script = f"""
            echo ready; read _; exec </dev/null >&2
            hostname {name}
            ip link set eth0 address 02:00:00:00:00:{address[-2:]}  # the same in a host that replaces this one
            ip link set lo up; ip address add {address}/24 dev eth0; ip link set eth0 up
            ip route add default via {SWITCH}
            mkdir root work
            mount -t overlay -o lowerdir={root},upperdir=upper,workdir=work overlay root
            mount -t proc proc root/proc; mount -t sysfs -o ro sysfs root/sys
            mount --rbind /dev root/dev; mount -t tmpfs shm root/dev/shm
            {binds}
            mount -o remount,bind,{"ro" if read_only else "rw"} root
            exec chroot --userspec={user} root "$@"
        """
        isolated = ["unshare", "--net", "--pid", "--mount", "--uts", "--ipc", "--fork"]
        with open(self.log, "wb") as log:
            self.process = subprocess.Popen(
                [*isolated, "sh", "-ec", script, "sh", *self._with_env(command)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
            )
        network.hosts.append(self)
        assert self.process.stdout.readline() == b"ready\n", self.log.read_text()
        [self.first] = psutil.Process(self.process.pid).children()
        port = f"to{self.first.pid}"
        network.run("ip", "link", "add", port, "type", "veth", "peer", "name", "eth0", "netns", str(self.first.pid))
        network.run("ip", "link", "set", port, "master", "switch", "up")
        self.process.stdin.write(b"plugged in\n")
        self.process.stdin.close()

    def _with_env(self, command):
        return ["/usr/bin/env", "-i", *(f"{name}={value}" for name, value in self._env.items()), *command]

    def start(self, *command, **options):
        """As `kubectl exec` does."""
        user, group = self._user.split(":")
        inside = ["nsenter", f"--target={self.first.pid}", "--all", "--root", "--wd", f"-S{user}", f"-G{group}"]
        return subprocess.Popen([*inside, *self._with_env(command)], text=True, **options)

    def processes(self, title=""):
        """Those with `title` in their command line, but for the first and for zombies."""
        found = []
        for process in self.first.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if (words := process.cmdline()) and title in " ".join(words):
                    found.append(process)
        return found

    def kill(self):
        with contextlib.suppress(psutil.NoSuchProcess):
            self.first.kill()  # and so all in its namespace
        self.process.wait()
