"""Conflicts for which git writes no markers, such as in a binary file or one that a side deleted."""

import hashlib
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from covey.git.command import Git
from covey.git.submodules import update_submodules

type FileVersions = dict[str, list[str]]
"""The conflicting versions of each path, ours first. Each is "MODE OBJECT_ID", or "" for a deletion."""

_CONFLICT_MARKERS = re.compile(rb"^<{7,}(?: |\r?$).*?^>{7,}(?: |\r?$)", re.MULTILINE | re.DOTALL)
_SUBMODULE_MODE = "160000"


def has_conflict_markers(path: Path) -> bool:
    return path.is_file() and _CONFLICT_MARKERS.search(path.read_bytes()) is not None


def parse_file_versions(index_entries: Iterable[str]) -> FileVersions:
    """Return both sides of each path in the unmerged `index_entries` of one merge."""
    versions: FileVersions = {}
    for entry in index_entries:
        description, _, path = entry.partition("\t")
        version, _, stage = description.rpartition(" ")
        if stage != "1":
            versions.setdefault(path, ["", ""])[int(stage) - 2] = version
    return versions


def combine_file_versions(*sources: Mapping[str, Sequence[str]]) -> FileVersions:
    """Return the distinct versions of each path in `sources`, in order."""
    combined: FileVersions = {}
    for source in sources:
        for path, versions in source.items():
            combined[path] = list(dict.fromkeys([*combined.get(path, ()), *versions]))
    return combined


def get_side_name(index: int) -> str:
    """Return the name of the version at `index`: ours, theirs, and then theirs2 and so on."""
    return ("ours", "theirs")[index] if index < 2 else f"theirs{index}"


def compute_path_digest(git: Git, path: str) -> str:
    """Return a value that changes with the content, type or mode of `path`, but not with its timestamp."""
    file_path = git.directory / path
    if file_path.is_symlink():
        return f"link {file_path.readlink()}"
    if file_path.is_file():
        with file_path.open("rb") as file:
            return f"{file_path.stat().st_mode & 0o100} {hashlib.file_digest(file, 'sha256').hexdigest()}"
    if (file_path / ".git").exists():
        return f"submodule {git.with_directory(file_path).query('rev-parse', 'HEAD')}"
    return "directory" if file_path.is_dir() else ""


def check_out_version(git: Git, path: str, version: str, source_root: Path) -> None:
    """Replace `path` with `version`, in the index and the working tree. `source_root` has the submodules."""
    if not version:
        git.run("rm", "--quiet", "--force", "--ignore-unmatch", "--", f":(literal){path}")
        return
    # An entry at stage 0 replaces the unmerged ones.
    git.run("update-index", "-z", "--index-info", stdin=os.fsencode(f"{version} 0\t{path}\0"))
    git.run("checkout-index", "--force", "--index", "--", path)
    if version.startswith(_SUBMODULE_MODE):
        update_submodules(git, source_root, only_path=path)
