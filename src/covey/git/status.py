"""Reads a working tree's status, and classifies the files that git ignores."""

import fnmatch
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from covey.git.command import Git

UNCOMMITTED_CACHE_PATTERNS = (
    "__pycache__/",
    ".pytest_cache/",
    ".mypy_cache/",
    ".ruff_cache/",
    "*.egg-info/",
    ".coverage",
    ".DS_Store",
    "/.venv/",
    "/node_modules/",
)
"""Caches that are left out of a task's commit even if the repository does not ignore them."""

_CACHE_NAMES = (
    *(pattern.strip("/") for pattern in UNCOMMITTED_CACHE_PATTERNS),
    *("*.pyc", ".tox", ".nox", ".hypothesis", ".gradle", ".next", ".turbo", ".cache", ".eslintcache"),
    *(".parcel-cache", ".nyc_output", "*.tsbuildinfo"),
)
_CACHE_NAME_PATTERN = re.compile("|".join(map(fnmatch.translate, _CACHE_NAMES)))
_CACHE_MARKER_FILES = ("CACHEDIR.TAG", "pyvenv.cfg")
_PATH_FIELD_INDEXES = {"1": 8, "u": 10}


class WorktreeStatus(msgspec.Struct, kw_only=True):
    """The output of `git status`. Paths are relative to the root, and a directory's ends with a slash."""

    head: str = ""
    branch: str = ""
    """Empty if HEAD is detached."""
    changed: list[str] = []
    added: list[str] = []
    """Those of `changed` that are staged as new files."""
    untracked: list[str] = []
    ignored: list[str] = []
    dirty_submodules: list[str] = []
    moved_submodules: list[str] = []
    """Submodules that are at another commit than HEAD records."""

    @property
    def has_changes(self) -> bool:
        return bool(self.changed or self.untracked)


def read_status(git: Git) -> WorktreeStatus:
    status = WorktreeStatus()
    options = ("--branch", "--no-ahead-behind", "--no-renames", "--ignore-submodules=none")
    for entry in git.list_entries("status", "--porcelain=v2", "-z", "-uall", "--ignored=matching", *options):
        kind, _, rest = entry.partition(" ")
        if kind == "#":
            name, _, value = rest.partition(" ")
            if name == "branch.oid":
                status.head = "" if value == "(initial)" else value
            elif name == "branch.head":
                status.branch = "" if value == "(detached)" else value
        elif kind in "?!":
            (status.untracked if kind == "?" else status.ignored).append(rest)
        else:
            fields = entry.split(" ", _PATH_FIELD_INDEXES[kind])
            states, submodule_state, path = fields[1], fields[2], fields[-1]
            status.changed.append(path)
            if kind == "1" and "A" in states:
                status.added.append(path)
            if submodule_state.startswith("S") and "D" not in states:
                is_dirty = submodule_state[2:] != ".."
                (status.dirty_submodules if is_dirty else status.moved_submodules).append(path)
    return status


def is_cache(root: Path, path: str) -> bool:
    """Return whether `path` is, or is inside, something that a tool can regenerate."""
    if any(map(_CACHE_NAME_PATTERN.match, path.split("/"))):
        return True
    return path.endswith("/") and any((root / path / name).exists() for name in _CACHE_MARKER_FILES)


def iter_files_outside_caches(root: Path, paths: Iterable[str]) -> Iterator[str]:
    """Yield the files at or below `paths`, skipping caches. A symbolic link counts as a file."""
    for path in paths:
        # `paths` may have been listed before a check that removed some.
        if is_cache(root, path) or not os.path.lexists(root / path):
            continue
        if not path.endswith("/"):
            yield path
            continue
        with os.scandir(root / path) as entries:
            children = [path + entry.name + "/" * entry.is_dir(follow_symlinks=False) for entry in entries]
        yield from iter_files_outside_caches(root, children)


def get_file_signature(path: Path) -> tuple[int, int]:
    """Return a value that changes when the file at `path` is written or removed."""
    try:
        stat = path.lstat()
    except OSError:
        return 0, 0
    return stat.st_mtime_ns, stat.st_size
