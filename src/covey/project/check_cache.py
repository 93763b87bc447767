"""The trees that have passed the check in the merge queue's worktree.

A pass in a task's worktree is not cached, since it may depend on ignored files that the agent wrote.
"""

import contextlib
import os

from covey.config.config_file import replace_file
from covey.project.project import Project
from covey.protocol.canonical_json import compute_short_hash

_MAX_ENTRIES = 1_000


class PassCache:
    """Keyed by tree, check command and set-up command. Use it while holding the merge worktree."""

    def __init__(self, project: Project) -> None:
        self._path = project.worktrees.directory / "passed-trees"
        self._commands_hash = compute_short_hash(
            os.fsencode(f"{project.config.check}\0{project.config.setup}")
        )
        self._keys: dict[str, None] = {}
        with contextlib.suppress(FileNotFoundError):
            self._keys = dict.fromkeys(self._path.read_text("ascii", "replace").split())

    def has_passed(self, tree: str) -> bool:
        return f"{tree}:{self._commands_hash}" in self._keys

    def record_result(self, tree: str, *, passed: bool) -> None:
        key = f"{tree}:{self._commands_hash}"
        self._keys.pop(key, None)
        if passed:
            self._keys[key] = None
        replace_file(self._path, "\n".join(list(self._keys)[-_MAX_ENTRIES:]).encode(), durable=False)
