"""Removes the refs, reflog entries and checkouts that keep a deleted task's commits in one repository.

The objects are left to `git gc`, since deleting them could corrupt a git command that runs at the same time.
"""

import functools
import shlex
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from covey.git.bundle import COMMIT_REF_PREFIX, filter_local_commits, keep_commit
from covey.git.repository import TASK_BRANCH_PREFIX, get_task_slug
from covey.git.run_commits import RUN_REF_PREFIX
from covey.git.side_effects import SAVED_REF_PREFIX
from covey.git.start_point import read_snapshot
from covey.git.task_refs import CANDIDATE_REF, FINAL_REF_PREFIX
from covey.git.worktree_pool import WorktreePool
from covey.protocol.deletion import KeptWork, UnreachableWork
from covey.protocol.labels import format_names
from covey.protocol.run_names import find_run_name
from covey.system.files import remove_tree

_BRANCH_REF_PREFIX = f"refs/heads/{TASK_BRANCH_PREFIX}"
_TASK_REF_PREFIXES = (COMMIT_REF_PREFIX, SAVED_REF_PREFIX, RUN_REF_PREFIX)
"""Each is followed by NAME/, where NAME identifies a task, a run or a step."""
_MAX_LISTED_REFS = 5


class RepositoryEraser:
    """Use each instance for one call of `erase_tasks`, which fills `kept` and `unreachable`.

    `heads_by_task` has the commits whose refs earlier erasures deleted. This one adds to it.
    """

    def __init__(self, pool: WorktreePool, heads_by_task: dict[str, set[str]]) -> None:
        self.kept: list[KeptWork] = []
        self.unreachable: list[UnreachableWork] = []
        self._heads_by_task = heads_by_task
        self._pool = pool
        self._repository = pool.repository
        self._git = pool.repository.git
        self._root = self._repository.get_worktree_root(self._repository.common_directory)

    def erase_tasks(
        self, commits_by_task: Mapping[str, Sequence[str]], live_commits: Mapping[str, str]
    ) -> bool:
        """Return False if a pooled worktree is in use, and so may still hold or add commits."""
        with self._pool.lock_idle_worktrees() as (worktrees, is_complete):
            listing = self._git.run(
                "for-each-ref", "--format=%(refname) %(objectname)", _BRANCH_REF_PREFIX, *_TASK_REF_PREFIXES
            )
            refs = dict(map(str.split, listing.splitlines()))
            for task_id in commits_by_task:
                self._delete_refs(task_id, refs, live_commits)
            for worktree in worktrees:
                name = worktree.state.branch.removeprefix(TASK_BRANCH_PREFIX)
                task_id = next((each for each in commits_by_task if _is_task_name(name, each)), "")
                if not worktree.state.is_retained:
                    worktree.discard_history(must_reset=bool(task_id))
                elif task_id:
                    self._add_kept(
                        task_id, "that worktree has files that could not be committed", worktree.root
                    )
        for task_id, commits in commits_by_task.items():
            self._report_other_copies(task_id, commits)
            for directory in self._pool.preserved_directory.glob("*"):
                if _is_task_name(directory.name.partition(".")[0], task_id):
                    remove_tree(directory)
        self._report_unreachable_commits(commits_by_task)
        return is_complete

    def _delete_refs(self, task_id: str, refs: Mapping[str, str], live_commits: Mapping[str, str]) -> None:
        deleted = {ref: commit for ref, commit in refs.items() if _is_task_ref(ref, task_id)}
        received_commits = set(deleted.values())
        for ref, head in refs.items():
            if _is_task_name(ref.removeprefix(_BRANCH_REF_PREFIX), task_id) and self._can_delete_branch(
                task_id, ref.removeprefix("refs/heads/"), head, received_commits
            ):
                deleted[ref] = head
        derived: dict[str, str] = {}
        for commit in set(deleted.values()):
            if commit in live_commits:
                keep_commit(self._git, live_commits[commit], commit)
            holders = self._list_containing_refs([commit])
            if all(ref in deleted or ref.startswith((CANDIDATE_REF, FINAL_REF_PREFIX)) for ref in holders):
                derived |= holders
        # git refuses them all if one has moved since it was listed.
        if commands := "".join(f"delete {ref} {commit}\n" for ref, commit in (derived | deleted).items()):
            self._git.run("update-ref", "--stdin", stdin=commands.encode())
            self._heads_by_task.setdefault(task_id, set()).update(deleted.values())

    def _can_delete_branch(
        self, task_id: str, branch: str, head: str, received_commits: Collection[str]
    ) -> bool:
        """Return whether `branch` is unused and has only Covey's commits. Otherwise report it as kept."""
        repository = self._repository
        if git_directory := repository.find_branch_checkout(branch):
            root = repository.get_worktree_root(git_directory)
            # An attempt that is still running there releases the branch when it stops.
            if root and root.parent != self._pool.directory.resolve():
                self._add_kept(task_id, f"the branch {branch} is checked out", root)
            return False
        if head in received_commits or head in self._pooled_commits or read_snapshot(repository, head):
            return True
        if any(
            not ref.startswith((_BRANCH_REF_PREFIX, "refs/covey/"))
            for ref in self._list_containing_refs([head])
        ):
            return True
        self._add_kept(task_id, f"the branch {branch} ends with a commit that no worker of this node made")
        return False

    @functools.cached_property
    def _pooled_commits(self) -> set[str]:
        """The commits that a pooled worktree has had checked out."""
        commits: set[str] = set()
        for marker in self._pool.directory.glob("*/.git"):
            reflog = self._git.with_directory(marker.parent).query("rev-list", "--walk-reflogs", "HEAD", "--")
            commits.update((reflog or "").split())
        return commits

    def _report_other_copies(self, task_id: str, commits: Sequence[str]) -> None:
        slug = get_task_slug(task_id)
        refs = self._list_containing_refs(filter_local_commits(self._git, commits))
        names = list(dict.fromkeys(_describe_ref(ref) for ref in refs if ref != _BRANCH_REF_PREFIX + slug))
        # The user's own branches come first.
        if names := sorted(names, key=lambda name: name.startswith((TASK_BRANCH_PREFIX, "refs/"))):
            self._add_kept(task_id, f"its commits are in {format_names(names, _MAX_LISTED_REFS)}")

    def _report_unreachable_commits(self, commits_by_task: Mapping[str, Sequence[str]]) -> None:
        """Report the commits that no ref contains, with the command that removes them."""
        unreachable_commits: set[str] = set()
        stashes = set((self._git.query("rev-list", "--walk-reflogs", "refs/stash", "--") or "").split())
        for task_id, recorded_commits in commits_by_task.items():
            commits = {*recorded_commits, *self._heads_by_task.get(task_id, ())}
            local_commits = set(filter_local_commits(self._git, commits))
            if local_commits & stashes:
                self._add_kept(task_id, "its agent left an entry in `git stash list`")
            unreachable_commits |= self._list_commits_outside(local_commits - stashes, "--all")
        if not unreachable_commits:
            return
        directory = str(self._root or self._repository.common_directory)
        command = ["git", "-C", directory]
        # The user has had one of them checked out.
        if self._list_commits_outside(unreachable_commits, "--all", "--reflog") != unreachable_commits:
            command += ["-c", "gc.reflogExpireUnreachable=now"]
        self.unreachable.append(UnreachableWork(directory, shlex.join([*command, "gc", "--prune=now"])))

    def _list_commits_outside(self, heads: Collection[str], *excluded_revisions: str) -> set[str]:
        """Return `heads` and their ancestors, less those that `excluded_revisions` contain."""
        return (
            set(self._git.run("rev-list", *heads, "--not", *excluded_revisions).split()) if heads else set()
        )

    def _list_containing_refs(self, commits: Sequence[str]) -> dict[str, str]:
        """Return each ref that contains one of `commits`, with the object that it points to."""
        if not commits:
            return {}
        filters = (f"--contains={commit}" for commit in commits)
        listing = self._git.run("for-each-ref", "--format=%(refname) %(objectname)", *filters)
        return dict(line.rpartition(" ")[::2] for line in listing.splitlines())

    def _add_kept(self, task_id: str, reason: str, directory: Path | None = None) -> None:
        directory = directory or self._root or self._repository.common_directory
        self.kept.append(KeptWork(task_id, str(directory), reason))


def _is_task_name(name: str, task_id: str) -> bool:
    """Return whether `name`, from a ref or a path, is that of `task_id` or of a step of that run."""
    return name == get_task_slug(task_id) or find_run_name(name) == task_id


def _is_task_ref(ref: str, task_id: str) -> bool:
    components = ref.split("/")
    return (
        ref.startswith(_TASK_REF_PREFIXES) and len(components) == 5 and _is_task_name(components[3], task_id)
    )


def _describe_ref(ref: str) -> str:
    return ref.rpartition("/")[0] if ref.startswith(COMMIT_REF_PREFIX) else ref.removeprefix("refs/heads/")
