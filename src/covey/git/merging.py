"""Merges commits in the object database, without a working tree, and recognises squash merges."""

import os
from collections.abc import Collection

import msgspec

from covey.git.command import build_git_error
from covey.git.repository import TASK_TRAILER, Repository

SQUASH_TRAILER = "Covey-Commit"
"""Names a task's commit in the commit that squashed it."""

_MAX_SQUASH_CANDIDATES = 50
_MAX_PATHSPECS = 50
_MAX_REFLOG_ENTRIES = 1_000


class TreeMerge(msgspec.Struct, frozen=True):
    """The result of a merge. If it is not clean, the files in `tree` contain conflict markers."""

    tree: str
    is_clean: bool
    index_entries: tuple[str, ...] = ()
    """The unmerged entries, in the input format of `git update-index --index-info`."""

    @property
    def conflicted_paths(self) -> list[str]:
        return list(dict.fromkeys(entry.partition("\t")[2] for entry in self.index_entries))


def merge_commits(repository: Repository, head: str, commit: str, removed_ancestor: str = "") -> TreeMerge:
    """Merge `commit` into `head`. Ancestors of `commit` that were squashed into `head` count as merged.

    So does `removed_ancestor`, whose changes are therefore left out.
    """
    if bases := [*_find_squashed_ancestors(repository, head, commit), *filter(None, [removed_ancestor])]:
        head = repository.create_commit(f"{head}^{{tree}}", [head, *dict.fromkeys(bases)], "Merge base")
    return _merge_trees(repository, head, commit)


def list_former_heads(repository: Repository, branch: str) -> frozenset[str]:
    """Return the commits that `branch` has pointed at, as far as its reflog goes."""
    ref = f"refs/heads/{branch}"
    reflog = repository.git.query(
        "log", "--walk-reflogs", f"-{_MAX_REFLOG_ENTRIES}", "--format=%H", ref, "--"
    )
    return frozenset((reflog or "").split())


def find_removed_ancestor(
    repository: Repository, head: str, commit: str, former_heads: Collection[str]
) -> str:
    """Return the newest ancestor of `commit` that the user has removed from the target, if there is one.

    After an amend, a reset or a rebase of the target, an ordinary merge would bring those commits back.
    """
    ancestors = repository.git.run("rev-list", "--topo-order", f"{head}..{commit}").split()[1:]
    return next((ancestor for ancestor in ancestors if ancestor in former_heads), "")


def contains_work(repository: Repository, head: str, commit: str) -> bool:
    """Return whether `head` includes `commit`: as an ancestor, or by a squash merge or a rebase."""
    return repository.is_ancestor(commit, head) or _was_squashed(repository, head, commit)


def _merge_trees(repository: Repository, head: str, commit: str) -> TreeMerge:
    arguments = ("merge-tree", "--write-tree", "-z", "--no-messages", head, commit)
    result = repository.git.run_unchecked(*arguments)
    tree, *entries = os.fsdecode(result.stdout).split("\0")
    if result.exit_status not in (0, 1) or result.stop_reason or not tree:
        raise build_git_error(arguments, result)
    return TreeMerge(tree, result.exit_status == 0, tuple(filter(None, entries)))


def _was_squashed(repository: Repository, head: str, commit: str) -> bool:
    git, new_commits = repository.git, f"{commit}..{head}"
    trailers = git.run("log", f"--format=x%(trailers:key={SQUASH_TRAILER},valueonly)", new_commits)
    if not trailers or commit in trailers:
        return bool(trailers)
    # A user's own squash has no trailer, and later commits may have changed the same lines again. So look
    # for a commit of the target to which merging `commit` would have added nothing.
    changes = git.query("diff", "-z", "--name-only", "--no-renames", f"{head}...{commit}")
    if not changes:
        return False
    pathspecs = [f":(top,literal){path}" for path in changes.split("\0")[:-1][:_MAX_PATHSPECS]]
    candidates = git.run("log", "--reverse", "--format=%H %T", new_commits, "--", *pathspecs).splitlines()
    for line in candidates[:_MAX_SQUASH_CANDIDATES]:
        candidate, tree = line.split()
        if _merge_trees(repository, candidate, commit) == TreeMerge(tree, is_clean=True):
            return True
    return False


def _find_squashed_ancestors(repository: Repository, head: str, commit: str) -> list[str]:
    log_format = f"--format=%H %(trailers:key={TASK_TRAILER},valueonly,separator=%x20)"
    lines = repository.git.run("log", "--topo-order", log_format, f"{head}..{commit}").splitlines()
    if len(lines) < 2:
        return []
    trailers = repository.git.run(
        "log", f"--format=%(trailers:key={SQUASH_TRAILER},valueonly)", f"{commit}..{head}"
    ).split()
    squashed: list[str] = []
    for index, line in enumerate(lines[1:]):
        ancestor, *task_ids = line.split()
        is_candidate = bool(task_ids) and index < _MAX_SQUASH_CANDIDATES
        if (ancestor in trailers or is_candidate) and not any(
            repository.is_ancestor(ancestor, newer) for newer in squashed
        ):
            squashed += (
                [ancestor] if ancestor in trailers or _was_squashed(repository, head, ancestor) else []
            )
    return squashed
