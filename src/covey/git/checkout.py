"""Read-only queries about the git checkout that an agent works in."""

import os
import re
import subprocess
from pathlib import Path

import msgspec

from covey.protocol.canonical_json import compute_short_hash
from covey.protocol.delivery import GitState

ProjectId = tuple[str, ...]
"""Fingerprints of one repository: hashes of its root commit, its origin URL and its path on this machine."""

_GIT_TIMEOUT_SECONDS = 10
_OWN_UNTRACKED_FILE = re.compile(r"\? (covey\.toml|\.mcp\.json|\.(claude|codex|gemini|cursor)/)")
"""What `covey init` and `covey connect --project` write is not an agent's uncommitted work."""
ROOT_COMMIT_QUERY = ("rev-list", "--max-parents=0", "--first-parent", "HEAD")
COMMIT_PATTERN = re.compile(r"[0-9a-f]{40,64}")


class Checkout(msgspec.Struct, frozen=True):
    """A working tree."""

    root: Path
    repository: Path
    """The git directory that all of its worktrees share."""


def is_same_project(first: ProjectId, second: ProjectId) -> bool:
    return any(fingerprint in second for fingerprint in first)


def matches_project(task_project: ProjectId, local_project: ProjectId) -> bool:
    """Return whether a task of `task_project` may run in `local_project`. An empty one runs anywhere."""
    return not task_project or is_same_project(task_project, local_project)


def find_checkout(path: str | Path) -> Checkout | None:
    start = Path(os.path.realpath(path))
    for directory in (start, *start.parents):
        marker = directory / ".git"
        try:
            if marker.is_file():  # a worktree or submodule names its git folder
                marker = directory / os.fsdecode(marker.read_bytes()).removeprefix("gitdir:").strip()
            if (marker / "HEAD").is_file():
                common = marker / "commondir"
                shared = marker / os.fsdecode(common.read_bytes()).strip() if common.is_file() else marker
                return Checkout(directory, shared.resolve())
        except OSError:
            continue
    return None


def compute_project_id(node_id: str, git_directory: Path, roots: str | None, origin: str | None) -> ProjectId:
    """`roots` is the output of `ROOT_COMMIT_QUERY`, and `origin` the URL of the remote with that name."""
    fingerprints = [f"{node_id}:{git_directory}", roots, origin and _normalize_remote_url(origin)]
    return tuple(compute_short_hash(os.fsencode(each))[:12] for each in fingerprints if each)


class ProjectResolver:
    """Computes and caches the `ProjectId` of checkouts."""

    def __init__(self, node_id: str) -> None:
        self._node_id = node_id
        self._projects: dict[tuple[Path, int], ProjectId] = {}

    def list_checkouts(self) -> list[tuple[ProjectId, Path]]:
        """Return each project that has been resolved, with the directory of its main checkout."""
        return [
            (project, directory.parent if directory.name == ".git" else directory)
            for (directory, _), project in self._projects.items()
        ]

    async def resolve_project(self, checkout: Checkout | None) -> ProjectId:
        if checkout is None:
            return ()
        config = checkout.repository / "config"
        version = checkout.repository, config.stat().st_mtime_ns if config.exists() else 0
        if version in self._projects:
            return self._projects[version]
        import asyncio

        roots, origin = await asyncio.gather(
            _query_git(checkout, *ROOT_COMMIT_QUERY),
            _query_git(checkout, "config", "--get", "remote.origin.url"),
        )
        project = compute_project_id(self._node_id, checkout.repository, roots, origin)
        if roots:  # else its first commit is still to come
            self._projects[version] = project
        return project


async def read_git_state(checkout: Checkout | None) -> GitState | None:
    status_output = checkout and await _query_git(checkout, "status", "--porcelain=v2", "--branch")
    lines = (status_output or "").splitlines()
    headers = dict(line[2:].split(" ", 1) for line in lines if line.startswith("# "))
    commit, branch = headers.get("branch.oid", ""), headers.get("branch.head", "")
    if not COMMIT_PATTERN.fullmatch(commit):
        return None
    is_dirty = any(not line.startswith("# ") and not _OWN_UNTRACKED_FILE.fullmatch(line) for line in lines)
    return GitState(commit, "" if branch == "(detached)" else branch[:256], dirty=is_dirty)


async def contains_commit(checkout: Checkout, commit: str) -> bool:
    """Return whether `commit` is an ancestor of the checkout's HEAD."""
    is_commit = (
        COMMIT_PATTERN.fullmatch(commit) is not None
    )  # it is a peer's text, and goes on a command line
    return is_commit and await _query_git(checkout, "merge-base", "--is-ancestor", commit, "HEAD") is not None


def _normalize_remote_url(url: str) -> str:
    """Return one spelling for the SSH and HTTPS URLs of a repository, without credentials."""
    bare = re.sub(r"^[a-z+]+://|[^/@]*@", "", url.lower())
    return re.sub(r":(\d+/)?", "/", bare, count=1).rstrip("/").removesuffix(".git")


async def _query_git(checkout: Checkout, *arguments: str) -> str | None:
    """Return git's stdout, or None if it failed or is not installed."""
    import asyncio

    # On a thread: the event loop's own way of starting a process forks the whole node.
    try:
        git = await asyncio.to_thread(
            subprocess.run,
            ["git", "--no-optional-locks", "-C", str(checkout.root), *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_TIMEOUT_SECONDS,
            env={name: value for name, value in os.environ.items() if not name.startswith("GIT_")},
        )
    except OSError, subprocess.TimeoutExpired:
        return None
    return None if git.returncode else git.stdout.decode(errors="replace").strip()
