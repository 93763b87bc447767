"""What the user of this machine has approved for one clone. It is never replicated."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import msgspec

from covey.config.config_file import read_json_object, write_json_object
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.project.config import ProjectConfig

_MAX_APPROVED_COMMITS = 1_000


class Approval(msgspec.Struct, kw_only=True):
    """The content of `projects/KEY.json` in the state directory."""

    version: int = 1
    config: ProjectConfig | None = None
    """The values that `covey.toml` had when the user ran `covey init`."""
    config_path: str = ""
    """The clone shares tasks' commits with peers for as long as this file exists."""
    target: str = ""
    commits: list[str] = []
    """Tasks' commits that may be merged although they change protected paths."""


class ApprovalStore:
    """Reads and writes the approval of the clone whose `Repository.key` is `repository_key`."""

    def __init__(self, state_directory: StateDirectory, repository_key: str) -> None:
        self._state_directory = state_directory
        self._path = Path(state_directory.get_path("projects", f"{repository_key}.json"))

    def read_approval(self) -> Approval:
        try:
            return msgspec.convert(read_json_object(self._path) or {}, Approval)
        except msgspec.ValidationError as error:
            hint = "Delete it, and run `covey init` again."
            raise CoveyError(f"{self._path} is invalid: {error}.", hint=hint) from None

    def approve_config(self, config: ProjectConfig, path: Path, target: str) -> None:
        approval = self.read_approval()
        approval.config, approval.config_path, approval.target = config, str(path), target
        self._write_approval(approval)

    def approve_commit(self, commit: str) -> None:
        approval = self.read_approval()
        approval.commits = [*approval.commits, commit][-_MAX_APPROVED_COMMITS:]
        self._write_approval(approval)

    def _write_approval(self, approval: Approval) -> None:
        self._state_directory.ensure_exists()
        self._path.parent.mkdir(exist_ok=True)
        write_json_object(self._path, msgspec.to_builtins(approval))


def iter_approvals(state_directory: StateDirectory) -> Iterator[Approval]:
    """Yield the approval of each clone, skipping any that cannot be read."""
    for path in Path(state_directory.get_path("projects")).glob("*.json"):
        with contextlib.suppress(CoveyError, OSError):
            yield ApprovalStore(state_directory, path.stem).read_approval()
