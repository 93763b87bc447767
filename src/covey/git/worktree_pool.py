"""The worktrees of one repository, shared by every Covey process that uses one state directory."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from covey.config.state_directory import StateDirectory
from covey.git.command import GitError
from covey.git.local_files import read_user_excludes
from covey.git.repository import Repository
from covey.git.worktree import Worktree
from covey.system.files import remove_tree

MERGE_WORKTREE = "merge"
"""The merge queue's worktree, in which no agent ever runs."""

_TASK_WORKTREE_PREFIX = "job-"


class WorktreePool:
    """Lends worktrees, and creates one only when all are in use. Thread-safe."""

    def __init__(
        self, repository: Repository, state_directory: StateDirectory, log: Callable[[str], None]
    ) -> None:
        self.repository = repository
        self.directory = Path(state_directory.get_path("worktrees", repository.key))
        self.preserved_directory = Path(state_directory.get_path("preserved", repository.key))
        self._state_directory = state_directory
        self._user_excludes = read_user_excludes(repository)
        self._log = log

    @contextlib.contextmanager
    def acquire_task_worktree(self, preferred_path: str = "") -> Iterator[Worktree]:
        """Lend a free worktree, after saving the work that crashed attempts left in any of them.

        It is the one that contains `preferred_path` if that one is free, and otherwise the first.
        """
        self._create_directory()
        with contextlib.ExitStack() as cleanup:
            # No attempt may begin while another job is still saving the work of its task.
            with FileLock(self.directory / "acquire.lock"):
                for state_path in self.directory.glob(f"{_TASK_WORKTREE_PREFIX}*.json"):
                    with self._try_lock(state_path.stem) as worktree:
                        self._recover_worktree(worktree)
                worktree = self._lock_free_worktree(cleanup, Path(preferred_path))
            try:
                yield worktree
            finally:
                # The attempt failed to start.
                if not worktree.state.was_used:
                    self.remove_worktree(worktree)

    @contextlib.contextmanager
    def acquire_merge_worktree(self, *, fresh: bool = False) -> Iterator[Worktree]:
        """Lend the merge queue's worktree. With `fresh`, it has no ignored files from an earlier use."""
        self._create_directory()
        with FileLock(self.directory / f"{MERGE_WORKTREE}.lock"):
            worktree = self._open_worktree(MERGE_WORKTREE)
            if fresh or not self._ensure_exists(worktree):
                self.remove_worktree(worktree)
                self._ensure_exists(worktree := self._open_worktree(MERGE_WORKTREE))
            yield worktree

    @contextlib.contextmanager
    def lock_idle_worktrees(self) -> Iterator[tuple[list[Worktree], bool]]:
        """Yield the worktrees that are not in use, with their work saved, and whether those are all."""
        if not self.directory.is_dir():
            yield [], True
            return
        with FileLock(self.directory / "acquire.lock"), contextlib.ExitStack() as locks:
            names = [path.parent.name for path in self.directory.glob("*/.git")]
            idle = [each for name in names if (each := locks.enter_context(self._try_lock(name)))]
            worktrees = [each for each in idle if each.root.exists() and self._ensure_exists(each)]
            for worktree in worktrees:
                self._recover_worktree(worktree)
            yield worktrees, len(idle) == len(names)

    def remove_worktree(self, worktree: Worktree) -> None:
        """Delete a worktree in which no agent has run."""
        assert not worktree.state.was_used
        with self._lock_registrations():
            remove_tree(worktree.root)
            self.repository.git.query("worktree", "remove", "--force", "--force", str(worktree.root))
        for suffix in (".json", ".exclude"):
            worktree.root.with_suffix(suffix).unlink(missing_ok=True)

    def _lock_free_worktree(self, cleanup: contextlib.ExitStack, preferred_path: Path) -> Worktree:
        preferred_names = [
            path.name for path in (preferred_path, *preferred_path.parents) if path.parent == self.directory
        ]
        numbers = itertools.count(1)
        while True:
            name = preferred_names.pop() if preferred_names else f"{_TASK_WORKTREE_PREFIX}{next(numbers)}"
            with contextlib.ExitStack() as lock:
                worktree = lock.enter_context(self._try_lock(name))
                self._recover_worktree(worktree)
                if worktree and not worktree.state.is_retained and self._ensure_exists(worktree):
                    cleanup.push(lock.pop_all())
                    return worktree

    def _create_directory(self) -> None:
        self._state_directory.ensure_exists()
        self.directory.mkdir(parents=True, exist_ok=True)

    def _open_worktree(self, name: str) -> Worktree:
        return Worktree(self.repository, self.directory / name, self._user_excludes)

    @contextlib.contextmanager
    def _try_lock(self, name: str) -> Iterator[Worktree | None]:
        lock = FileLock(self.directory / f"{name}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            yield None
            return
        try:
            yield self._open_worktree(name)
        finally:
            lock.release()

    def _lock_registrations(self) -> FileLock:
        # git fails on a worktree that is half added or half removed.
        return FileLock(self.directory / ".lock")

    def _ensure_exists(self, worktree: Worktree) -> bool:
        """Create `worktree` if need be. Return False if its directory exists but is not a pooled worktree."""
        if worktree.root.exists():
            is_registered = (worktree.root / ".git").is_file() and worktree.git_directory.is_dir()
            return is_registered and worktree.root.with_suffix(".json").exists()
        with self._lock_registrations():
            # The slow part, writing the files, is left to the first checkout, outside this lock.
            options = ("--quiet", "--force", "--force", "--detach", "--no-checkout")
            self.repository.git.run("worktree", "add", *options, str(worktree.root), "HEAD")
        worktree.save_state()
        return True

    def _recover_worktree(self, worktree: Worktree | None) -> None:
        if worktree is None or worktree.state.is_retained or not (task_id := worktree.state.task_id):
            return
        try:
            _, preserved = worktree.end_task(self.preserved_directory)
        except GitError, OSError:
            worktree.retain()
            preserved = worktree.root
        location = f", and in {preserved}" if preserved else ""
        self._log(f"the work of an interrupted attempt at {task_id} is on {worktree.state.branch}{location}")
