"""Finds the clones in which the user has run `covey init`."""

import asyncio
import contextlib
import os
from pathlib import Path

from covey.config.state_directory import StateDirectory
from covey.git.checkout import find_checkout
from covey.node.node import Node
from covey.node.tasks.commit_tracker import Clone


class CloneLoader:
    """Keeps `CommitTracker.clones` in step with the approvals in the state directory."""

    def __init__(self, node: Node, state_directory: StateDirectory) -> None:
        self._node = node
        self._state_directory = state_directory
        self._approval_directory = Path(state_directory.get_path("projects"))
        self._modified_times: dict[Path, int] = {self._approval_directory: 0}
        """Of each file that the clones were derived from. 0 if it does not exist."""
        self._lock = asyncio.Lock()

    async def reload_if_changed(self) -> bool:
        async with self._lock:
            if all(_get_modified_time(path) == time for path, time in self._modified_times.items()):
                return False
            await self._load_clones()
            return True

    async def _load_clones(self) -> None:
        from covey.project.approval import iter_approvals

        tracker, clones = self._node.tasks.commits, {}
        modified_times = {self._approval_directory: _get_modified_time(self._approval_directory)}
        for approval in iter_approvals(self._state_directory):
            if not (approval.config and approval.config_path):
                continue
            config_path = Path(approval.config_path)
            modified_times[config_path] = _get_modified_time(config_path)
            if not modified_times[config_path] or not (checkout := find_checkout(config_path.parent)):
                continue
            for name in ("config", "shallow"):
                modified_times[checkout.repository / name] = _get_modified_time(checkout.repository / name)
            project = await self._node.tasks.projects.resolve_project(checkout)
            clone = tracker.get_clone(checkout) or Clone(checkout=checkout, project=project, target="")
            clone.checkout, clone.project, clone.target = checkout, project, approval.target
            clones[checkout.repository] = clone
        tracker.clones, self._modified_times = clones, modified_times


def _get_modified_time(path: Path) -> int:
    with contextlib.suppress(OSError):
        return os.stat(path).st_mtime_ns
    return 0
