"""Renames that change only the case of a name. Git does not report them where it ignores case."""

import functools
import os
import unicodedata
from collections.abc import Mapping

from covey.git.command import Git


def find_case_mismatches(git: Git) -> dict[str, str]:
    """Map each path of the index that has another case in the working tree to its spelling there."""

    @functools.cache
    def read_directory(directory: str) -> tuple[set[str], dict[str, str]]:
        try:
            names = os.listdir(git.directory / directory)
        except OSError:
            names = []
        # macOS may list a name in decomposed form, which git stores composed.
        return set(map(_compose, names)), {_compose(name).casefold(): name for name in names}

    @functools.cache
    def find_spelling(path: str) -> str:
        directory, separator, name = path.rpartition("/")
        directory = directory and find_spelling(directory)
        names, names_by_folded_name = read_directory(directory)
        if _compose(name) not in names:
            actual_name = names_by_folded_name.get(_compose(name).casefold(), name)
            name = _compose(actual_name) if name == _compose(name) else actual_name
        return directory + separator + name

    paths = git.list_entries("ls-files", "-z")
    return {path: spelling for path in paths if (spelling := find_spelling(path)) != path}


def stage_case_renames(git: Git, earlier_mismatches: Mapping[str, str]) -> None:
    """Rename index entries to their spelling in the working tree, except those in `earlier_mismatches`.

    A checkout leaves such a mismatch if a directory survives it, or if two tracked paths differ only in case.
    """
    mismatches = find_case_mismatches(git)
    renames = {path: new for path, new in mismatches.items() if earlier_mismatches.get(path) != new}
    if not renames:
        return
    entries = [entry.split("\t", 1) for entry in git.list_entries("ls-files", "-z", "--stage")]
    tracked_paths = {path for _, path in entries}
    removals, additions = [], []
    for description, path in entries:
        if path in renames and renames[path] not in tracked_paths:
            # Mode 0 removes an entry.
            removals.append(f"0 {description.partition(' ')[2]}\t{path}\0")
            additions.append(f"{description}\t{renames[path]}\0")
    git.with_options("-c", "core.ignoreCase=false").run(
        "update-index", "-z", "--index-info", stdin=os.fsencode("".join(removals + additions))
    )


def _compose(name: str) -> str:
    return unicodedata.normalize("NFC", name)
