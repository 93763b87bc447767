"""Binds one port on both loopback addresses."""

import contextlib
import errno
import socket

_MAX_BIND_ATTEMPTS = 20


def bind_loopback_addresses(port: int) -> list[socket.socket]:
    """Return non-blocking listeners on `port`, or on a free port if it is 0. Raise OSError if it is in use.

    A browser tries ::1 first for a name under `localhost`, so another program must not be able to bind that.
    """
    for _ in range(0 if port else _MAX_BIND_ATTEMPTS - 1):
        with contextlib.suppress(OSError):
            return _bind_port(0)
    return _bind_port(port)


def _bind_port(port: int) -> list[socket.socket]:
    listeners = [socket.create_server(("127.0.0.1", port))]
    try:
        listeners.append(socket.create_server(("::1", listeners[0].getsockname()[1]), family=socket.AF_INET6))
    except OSError as error:
        # These two mean that the system has no IPv6 loopback.
        if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            listeners[0].close()
            raise
    for listener in listeners:
        listener.setblocking(False)
    return listeners
