"""The refs that keep tasks' commits, and the lock of a task whose command completes it before its commit."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from covey.git.repository import Repository
from covey.protocol.canonical_json import compute_short_hash

CANDIDATE_REF = "refs/covey/candidate"
"""The merge queue's checked commit, if the target has not moved to it."""
FINAL_REF_PREFIX = "refs/covey/final/"


@contextlib.contextmanager
def lock_attempt(repository: Repository, task_id: str, address: str) -> Iterator[None]:
    """Show that the agent at `address` is running `task_id`, so that dependents wait for its last commit."""
    path = _get_lock_path(repository, task_id, address)
    try:
        with FileLock(path):
            yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def is_attempt_running(repository: Repository, task_id: str, address: str) -> bool:
    path = _get_lock_path(repository, task_id, address)
    try:
        with FileLock(path, timeout=0) if path.exists() else contextlib.nullcontext():
            return False
    except Timeout:
        return True


def mark_final_commit(repository: Repository, task_id: str, address: str, commit: str) -> None:
    repository.git.run("update-ref", FINAL_REF_PREFIX + _get_attempt_key(task_id, address), commit)


def find_final_commit(repository: Repository, task_id: str, address: str) -> str | None:
    return repository.find_commit(FINAL_REF_PREFIX + _get_attempt_key(task_id, address))


def _get_lock_path(repository: Repository, task_id: str, address: str) -> Path:
    # In the git directory, so that the workers of every node on this machine see it.
    return repository.common_directory / "covey-work" / _get_attempt_key(task_id, address)


def _get_attempt_key(task_id: str, address: str) -> str:
    return compute_short_hash(ascii((task_id, address)).encode())
