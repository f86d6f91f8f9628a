"""The embedded cluster listens on loopback alone and calls nobody.

The test runs this file as a script in a network namespace of its own, under strace. The namespace has a routable
address and a default route that leads nowhere, so Ray has every chance to stray, and no packet can get out.
"""

import ipaddress
import json
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from tests.servers import Server
from tests.system.calls import complete

OWN_ADDRESS, DECOY_PORT = "192.0.2.1", 4242
NETWORK = f"""
    ip link set lo up
    ip link add name eth0 type veth peer name eth1
    ip address add {OWN_ADDRESS}/24 dev eth0
    ip link set eth0 up
    ip link set eth1 up
    ip route add default dev eth0
"""
SOCKET_ADDRESS = re.compile(r'(\w+)\(\d+, .*?sin6?_port=htons\((\d+)\), .*?"([\d.:a-f]+)"')


def is_loopback(host):
    address = ipaddress.ip_address(host)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def can_isolate():
    tools = all(map(shutil.which, ["unshare", "ip", "strace"]))
    return tools and subprocess.run(["unshare", "--map-root-user", "--net", "sh", "-ec", NETWORK]).returncode == 0


def test_embedded_cluster_listens_on_loopback_calls_nobody_and_leaves_home_alone(tiny_moe, tmp_path):
    if not can_isolate():
        pytest.skip("needs strace, iproute2 and the right to make a network namespace")
    home, trace = tmp_path / "home", tmp_path / "trace"
    home.mkdir()
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,sendto,sendmmsg", "-e", "signal=none"]
    inside = [*strace, "-o", trace, sys.executable, "-m", "tests.system.test_isolation", tiny_moe]
    # Nothing inherited may do the server's job for it.
    helpful = re.compile(r"RAY_|HF_|GLOO_|NCCL_|XDG_|.*_PROXY$", re.IGNORECASE)
    environment = {name: value for name, value in os.environ.items() if not helpful.match(name)}
    result = subprocess.run(
        ["unshare", "--map-root-user", "--net", "sh", "-ec", NETWORK + 'exec "$@"', "sh", *inside],
        env=environment | {"HOME": str(home)},
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        check=True,
    )

    listeners = json.loads(result.stdout)
    assert len(listeners) > 10
    assert [listener for listener in listeners if not is_loopback(listener[0])] == []

    calls = {(host, int(port)) for _, port, host in SOCKET_ADDRESS.findall(trace.read_text())}
    strays = {(host, port) for host, port in calls if not is_loopback(host) or port == 53}
    assert len(calls) > 10
    assert strays == {(OWN_ADDRESS, DECOY_PORT)}, "the decoy must be seen, and nothing else"

    assert list(home.iterdir()) == []


def serve_and_list_listeners(model):
    with socket.create_server((OWN_ADDRESS, DECOY_PORT)) as decoy:
        socket.create_connection(decoy.getsockname()).close()
    with Server(model, "--tensor-parallel-size", "2", "--device", "cpu") as server:
        assert complete(server.url, server.model)["usage"]["completion_tokens"] == 8
        listeners = [connection.laddr for connection in psutil.net_connections("inet") if not connection.raddr]
        assert server.stop() == 0
        assert server.processes() == []
    print(json.dumps(listeners))


if __name__ == "__main__":
    serve_and_list_listeners(sys.argv[1])
