"""The directory in which a node stores its files.

The MCP proxy imports this module first, so it uses `os.path` rather than the slower `pathlib`.
"""

import os

from covey.errors import CoveyError

PENDING_RUNS_DIRECTORY = "runs"
MEMBERSHIP_FILE = "hub.json"
"""It exists while the node has joined a hub."""

_MAX_SPACE_NAME_LENGTH = 64


def get_env(name: str) -> str | None:
    """Return COVEY_<name>, or else P2PA_<name>. An empty variable counts as unset."""
    return os.environ.get(f"COVEY_{name}") or os.environ.get(f"P2PA_{name}") or None


class StateDirectory:
    """The directory that holds one node's identity, settings and database."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.realpath(os.path.expanduser(path))

    @classmethod
    def from_environment(cls, space: str | None = None) -> StateDirectory:
        """Return the directory for `space`, as selected by COVEY_CONFIG_DIR and COVEY_SPACE.

        P2PA's own directory is never selected: it is only imported.
        """
        root = os.environ.get("COVEY_CONFIG_DIR") or os.path.join("~", ".covey")
        space = space or os.environ.get("COVEY_SPACE")
        if not space:
            return cls(root)
        alphanumerics = space.replace("-", "").replace("_", "")
        if not (alphanumerics.isascii() and alphanumerics.isalnum() and len(space) <= _MAX_SPACE_NAME_LENGTH):
            raise CoveyError(
                f"{space!r} cannot name a space.",
                code="invalid_argument",
                hint="Use up to 64 letters, digits, - and _.",
            )
        return cls(os.path.join(root, "spaces", space.lower()))

    def get_path(self, *names: str) -> str:
        return os.path.join(self.path, *names)

    def ensure_exists(self) -> None:
        if os.path.isfile(self.path):
            raise CoveyError(
                f"{self.path} is a file.",
                code="invalid_state_directory",
                hint="Set COVEY_CONFIG_DIR to a directory.",
            )
        if self._is_p2pa_directory():
            raise CoveyError(
                f"{self.path} is a P2PA directory, which Covey never writes to.",
                code="invalid_state_directory",
                hint=f"Point COVEY_CONFIG_DIR elsewhere, then run `covey import {self.path}`.",
            )
        os.makedirs(self.path, mode=0o700, exist_ok=True)

    def _is_p2pa_directory(self) -> bool:
        try:
            with open(self.get_path("shared_context.md"), "rb") as report_file:
                return b"# P2PA Shared Context" in report_file.readline(100)
        except FileNotFoundError:
            return False
