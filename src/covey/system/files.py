"""File operations whose standard form fails on Windows."""

import contextlib
import ntpath
import os
import secrets
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

_SHARING_TIMEOUT_SECONDS = 2


def replace_path(source: str | Path, target: str | Path) -> None:
    """Rename `source` to `target`. Windows refuses while a reader or a virus scanner has either one open."""
    deadline = time.monotonic() + _SHARING_TIMEOUT_SECONDS
    while True:
        try:
            os.replace(source, target)
        except PermissionError:
            if sys.platform != "win32" or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
        else:
            return


def remove_file(path: Path) -> None:
    """Remove `path` if it exists. Windows refuses to remove a read-only file."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        if sys.platform != "win32" or path.is_symlink():
            raise
        path.chmod(stat.S_IWRITE)
        path.unlink()


def remove_tree(root: str | Path) -> None:
    """Remove as much of the directory `root` as possible, including read-only entries such as git objects."""
    root = os.path.abspath(root)
    if sys.platform == "win32" and not root.startswith("\\\\"):
        # This prefix lifts the limit of 260 characters, which paths in node_modules exceed.
        root = f"\\\\?\\{root}"

    def retry_as_writable(function: Callable[..., object], path: str, error: BaseException) -> None:
        if isinstance(error, PermissionError) and function in (os.unlink, os.rmdir):
            with contextlib.suppress(OSError):
                # The permission is the entry's own on Windows, and its directory's elsewhere.
                if sys.platform == "win32":
                    os.chmod(path, stat.S_IWRITE, follow_symlinks=False)
                elif path != root:
                    os.chmod(os.path.dirname(path), stat.S_IRWXU)
                function(path)

    shutil.rmtree(root, onexc=retry_as_writable)


def create_agent_directory(prefix: str, parent: str | Path | None = None) -> Path:
    """Create a uniquely named directory that a sandboxed agent can open, by default a temporary one."""
    # Sandboxes compare real paths, and macOS's temporary directory is behind a symbolic link.
    parent = os.path.realpath(parent or tempfile.gettempdir())
    if sys.platform != "win32":
        return Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
    # mkdtemp would replace the inherited ACL with an owner-only one, and Codex's sandbox is another user.
    directory = Path(parent, prefix + secrets.token_hex(4))
    directory.mkdir()
    return directory


def is_reserved_name(name: str) -> bool:
    """Return whether this system forbids a file called `name`, as Windows does `aux`."""
    return sys.platform == "win32" and ntpath.isreserved(name)
