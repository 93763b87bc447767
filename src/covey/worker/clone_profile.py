"""What a worker tells a hub about its clone, so that it is offered the steps of that repository's runs."""

import contextlib
import os
import threading
import time

from covey.config.state_directory import MEMBERSHIP_FILE, StateDirectory
from covey.errors import CoveyError
from covey.git.bundle import remove_merged_commit_refs
from covey.git.run_commits import keep_base, read_project_id, sample_commits
from covey.project.project import Project
from covey.protocol.repository_runs import MAX_CLONE_COMMITS, Clone, RepositoryStep

_MAX_AGE_SECONDS = 60


class CloneProfile:
    """Thread-safe. It runs no git command until the node has joined a hub."""

    def __init__(self, project: Project | None, state_directory: StateDirectory) -> None:
        is_initialised = project is not None and project.approvals.read_approval().config is not None
        self._project = project if is_initialised else None
        self._membership_path = state_directory.get_path(MEMBERSHIP_FILE)
        self._lock = threading.Lock()
        self._project_id: list[str] = []
        self._commits: list[str] = []
        self._expires_at = 0.0

    @property
    def is_initialised(self) -> bool:
        return self._project is not None

    def describe_clone(self, node_id: str, agent_name: str) -> Clone | None:
        """Return None unless the clone is initialised and a hub is joined. `agent_name` is NAME[:MODEL]."""
        if self._project is None or not os.path.exists(self._membership_path):
            return None
        with self._lock:
            if time.monotonic() >= self._expires_at:
                repository = self._project.repository
                self._project_id = self._project_id or read_project_id(repository, node_id)
                # The next attempt reports a target branch that was deleted.
                with contextlib.suppress(CoveyError):
                    self._commits = sample_commits(repository, self._project.get_target_head())
                self._expires_at = time.monotonic() + _MAX_AGE_SECONDS
            return Clone(self._project_id, self._commits, agent_name.partition(":")[0][:200])

    def record_base(self, step: RepositoryStep) -> None:
        """Note that the clone has the base of `step`, so that the hub does not send it again."""
        with self._lock, contextlib.suppress(CoveyError):
            if self._project and step.base not in self._commits:
                keep_base(self._project.repository, step.run_id, step.base)
                self._commits = [step.base, *self._commits][:MAX_CLONE_COMMITS]
                remove_merged_commit_refs(self._project.repository.git, self._project.config.target)
