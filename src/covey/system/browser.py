"""Opens the user's browser, and identifies the user behind a browser's connection."""

import os
import sys
import webbrowser
from pathlib import Path


def open_browser(url: str) -> bool:
    """Open `url`, and return whether a browser was started. A text-mode one cannot run the pages."""
    has_display = any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY", "WSL_DISTRO_NAME")))
    return (has_display or sys.platform in ("darwin", "win32")) and webbrowser.open(url)


def is_other_users_connection(client_port: int, server_port: int) -> bool:
    """Return whether a user other than this one and root owns the client's end of a loopback connection.

    Only Linux is checked: there, any user can read a link in the command line of the browser that opens it.
    """
    if sys.platform != "linux":
        return False
    ports = (f"{client_port:04X}", f"{server_port:04X}")
    tables = [path.read_text() for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    sockets = (line.split() for table in tables for line in table.splitlines()[1:])
    return any(
        (local[-4:], remote[-4:]) == ports and int(user_id) not in (os.getuid(), 0)
        for _, local, remote, _, _, _, _, user_id, *_ in sockets
    )
