"""Computes the state in which an attempt starts: the target, its dependencies and its earlier work."""

import json
from collections.abc import Collection, Mapping, Sequence

import msgspec

from covey.git.conflicts import FileVersions, combine_file_versions, parse_file_versions
from covey.git.merging import SQUASH_TRAILER, contains_work, find_removed_ancestor, merge_commits
from covey.git.repository import Repository

_SNAPSHOT_TRAILER = "Covey-Unresolved"
_VERSIONS_TRAILER = "Covey-Versions"


class Snapshot(msgspec.Struct, frozen=True):
    """A commit of unfinished work, made without the user's hooks."""

    parents: list[str]
    conflicted_paths: list[str]
    file_versions: FileVersions
    """The sides of the unresolved conflicts that have no markers."""


class StartPoint(msgspec.Struct, kw_only=True):
    """A commit to check out, and uncommitted content to put on top of it."""

    base: str
    """The target with every dependency that merges cleanly."""
    head: str
    """`base` with the commits of earlier attempts."""
    pending_tree: str = ""
    """The content of the working tree, if it differs from `head`."""
    merge_heads: list[str] = []
    """The commits that conflict with `head`. They become parents of the next commit."""
    conflicted_paths: list[str] = []
    index_entries: list[str] = []
    file_versions: FileVersions = {}
    squashed_commits: list[str] = []
    """Conflicting commits that cannot be parents, since they descend from ones that the user removed."""
    has_earlier_work: bool = False


def compute_start_point(
    repository: Repository,
    target_head: str,
    dependencies: Sequence[str],
    earlier_work: Sequence[str],
    former_heads: Collection[str] = (),
) -> StartPoint:
    """Merge the commits in `dependencies` and `earlier_work` that `target_head` lacks.

    A snapshot in `earlier_work` becomes uncommitted changes again, so that it stays out of the history and
    passes through the user's hooks. Those of `former_heads` that the target has lost stay out.
    """
    start = StartPoint(base=target_head, head=target_head)
    for commit in dict.fromkeys(dependencies):
        _add_commit(repository, start, commit, former_heads)
    start.base, snapshots = start.head, []
    for commit in dict.fromkeys(earlier_work):
        snapshot = read_snapshot(repository, commit)
        if snapshot and not repository.is_ancestor(commit, start.head):
            snapshots.append(commit)
            start.conflicted_paths += snapshot.conflicted_paths
            start.file_versions = combine_file_versions(start.file_versions, snapshot.file_versions)
        for each in snapshot.parents if snapshot else [commit]:
            if each not in former_heads:
                start.has_earlier_work |= _add_commit(repository, start, each, former_heads)
    start.has_earlier_work |= bool(snapshots)

    # These merges go into commits that no ref points to; only their final tree is used. Earlier work comes
    # first, since it may have resolved the conflicts of the other commits.
    pending = start.head
    for commit in [*snapshots, *reversed(start.merge_heads), *start.squashed_commits]:
        if not repository.is_ancestor(commit, pending):
            merge = merge_commits(
                repository, pending, commit, find_removed_ancestor(repository, pending, commit, former_heads)
            )
            pending = repository.create_commit(merge.tree, [pending, commit], "Pending changes")
            start.pending_tree = merge.tree
            start.conflicted_paths += merge.conflicted_paths
            start.index_entries += merge.index_entries
            start.file_versions = combine_file_versions(
                start.file_versions, parse_file_versions(merge.index_entries)
            )
    start.conflicted_paths = list(dict.fromkeys(start.conflicted_paths))
    return start


def create_snapshot_commit(
    repository: Repository,
    tree: str,
    parents: Sequence[str],
    conflicted_paths: Sequence[str],
    file_versions: Mapping[str, Sequence[str]],
) -> str:
    message = f"Unfinished work\n\n{_SNAPSHOT_TRAILER}: {json.dumps(conflicted_paths)}\n"
    if file_versions:
        message += f"{_VERSIONS_TRAILER}: {json.dumps(file_versions)}\n"
    return repository.create_commit(tree, list(dict.fromkeys(parents)), message)


def read_snapshot(repository: Repository, commit: str) -> Snapshot | None:
    """Return the description of `commit` if it is a snapshot."""
    trailers = (f"%(trailers:key={key},valueonly)" for key in (_SNAPSHOT_TRAILER, _VERSIONS_TRAILER))
    output = repository.git.run("log", "-1", f"--format=%P%x00{'%x00'.join(trailers)}", commit)
    parents, paths, versions = output.split("\0")
    try:
        # msgspec's parser rejects the lone surrogates that stand for the bytes of a name that is not UTF-8.
        return Snapshot(
            parents.split(),
            msgspec.convert(json.loads(paths), list[str]),
            msgspec.convert(json.loads(versions or "{}"), dict[str, list[str]]),
        )
    except ValueError:
        return None


def _add_commit(
    repository: Repository, start: StartPoint, commit: str, former_heads: Collection[str]
) -> bool:
    """Merge `commit` into `start.head`, or note that it conflicts. Return False if it is there already."""
    if commit in (*start.merge_heads, *start.squashed_commits) or contains_work(
        repository, start.head, commit
    ):
        return False
    removed_ancestor = find_removed_ancestor(repository, start.head, commit, former_heads)
    if not removed_ancestor and repository.is_ancestor(start.head, commit):
        start.head = commit
    elif not (merge := merge_commits(repository, start.head, commit, removed_ancestor)).is_clean:
        (start.squashed_commits if removed_ancestor else start.merge_heads).append(commit)
    elif removed_ancestor:
        message = f"{repository.git.run('log', '-1', '--format=%s', commit)}\n\n{SQUASH_TRAILER}: {commit}\n"
        start.head = repository.create_commit(merge.tree, [start.head], message, sign=True)
    else:
        message = f"Merge commit {commit[:12]}"
        start.head = repository.create_commit(merge.tree, [start.head, commit], message, sign=True)
    return True
