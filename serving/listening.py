"""Opens the server's port."""

import errno
import socket

from moeray.errors import StartupError


def listen(host: str, port: int) -> socket.socket:
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"port {port} on {host} is in use; stop what holds it, or give another --port") from None
        raise StartupError(
            f"cannot listen on {host}, port {port} ({error}); --host takes an address of this machine, or 0.0.0.0 for "
            "all of them, and a --port below 1024 needs root"
        ) from None


def local_url(host: str, port: int) -> str:
    """Where a client on this machine finds a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
