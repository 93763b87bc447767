"""The directory in which an agent works on a hub task. It is removed only if it holds nothing new."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from covey.hub_connector.files import compute_fingerprint
from covey.hub_connector.ignore_rules import BYTECODE_DIRECTORY, IGNORE_FILE, is_cache_directory
from covey.hub_connector.task_files import list_parent_names
from covey.hubclient.files import MAX_FILE_BYTES
from covey.system.files import create_agent_directory, remove_file, remove_tree

_IGNORE_EVERYTHING = b"[[:print:]]*\n"
"""Git reads this as `*`. Gemini CLI and ripgrep have no character classes, so agents still see the files."""


def create_task_directory(parent: str) -> Path:
    """Create a git-ignored directory in `parent`, the agent's working directory: its client may forbid writes
    elsewhere.
    """
    outer = create_agent_directory(".covey-task-", parent)
    (outer / IGNORE_FILE).write_bytes(_IGNORE_EVERYTHING)
    (outer / "files").mkdir()
    return outer / "files"


def remove_task_directory(directory: Path, stored_files: Collection[tuple[str, str]]) -> bool:
    """Remove `directory` if each of its files is stored elsewhere or a cache. Return whether it is gone.

    `stored_files` has the name and fingerprint of each such file. Any other entry, such as a symlink or a
    git repository, keeps the whole directory.
    """
    outer, ignore_file = directory.parent, directory.parent / IGNORE_FILE
    with contextlib.suppress(OSError):
        stored_directories = {
            directory / name for name in ("", *list_parent_names([name for name, _ in stored_files]))
        }
        entries = [path for path in _iter_entries(outer, stored_directories) if path != ignore_file]
        caches = {path for path in entries if path.is_dir() and not path.is_symlink()}
        paths = [path for path in entries if path not in caches]
        if not all(_is_stored(path, directory, stored_files) for path in paths):
            return False
        # Remove only what was checked, since the agent may still be writing.
        for path in paths:
            remove_file(path)
        for cache in caches:
            remove_tree(cache)
        for parent, _, _ in os.walk(directory, topdown=False):
            os.rmdir(parent)
        ignore_file.unlink(missing_ok=True)
        outer.rmdir()
    return not outer.exists()


def _iter_entries(root: Path, stored_directories: set[Path]) -> Iterator[Path]:
    """Yield the files, symlinks and cache directories under `root`. Raise if a directory is unreadable."""
    for entry in list(os.scandir(root)):
        path = Path(entry.path)
        if entry.is_dir(follow_symlinks=False) and (
            path in stored_directories or path.name == BYTECODE_DIRECTORY or not is_cache_directory(path)
        ):
            yield from _iter_entries(path, stored_directories)
        else:
            yield path


def _is_stored(path: Path, directory: Path, stored_files: Collection[tuple[str, str]]) -> bool:
    if path.is_symlink() or not (path.is_file() and path.is_relative_to(directory)):
        return False
    if path.parent.name == BYTECODE_DIRECTORY and path.suffix == ".pyc":
        return True
    name = path.relative_to(directory).as_posix()
    return (
        path.stat().st_size <= MAX_FILE_BYTES
        and (name, compute_fingerprint(path, path.read_bytes())) in stored_files
    )
