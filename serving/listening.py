"""Opens the server's port."""

import contextlib
import errno
import socket
import time

from moeray.errors import StartupError


class PortInUse(StartupError):
    pass


def reserve_when_free(host: str, port: int, seconds: float) -> socket.socket:
    """Gives whoever has the port this long to let go of it."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(PortInUse):
            return reserve(host, port)
        time.sleep(0.1)
    return reserve(host, port)


def reserve(host: str, port: int) -> socket.socket:
    """Takes a port for as long as the socket is open. It gets no connections: routers can `listen` there, `shared`."""
    with listen(host, port) as alone:  # which fails if anybody else has the port, another moeray too
        alone.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        holder = socket.socket(alone.family)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        if alone.family == socket.AF_INET6:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # to pass connections that have just ended
        holder.bind(alone.getsockname())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # or any program could listen beside it
    return holder


def listen(host: str, port: int, shared: bool = False) -> socket.socket:
    """The kernel spreads new connections over the sockets that share a port."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048, reuse_port=shared)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise PortInUse(f"port {port} on {host} is in use; stop what holds it, or give another --port") from None
        raise StartupError(
            f"cannot listen on {host}, port {port} ({error}); --host takes an address of this machine, or 0.0.0.0 for "
            "all of them, and a --port below 1024 needs root"
        ) from None


def local_url(host: str, port: int) -> str:
    """Where a client on this machine finds a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
