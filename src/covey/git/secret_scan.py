"""Finds known secrets in commits. A commit cannot be redacted, so one that adds a secret must stay local."""

import mmap
import os
import tempfile
from collections.abc import Iterable, Sequence
from typing import IO

from covey.config.redaction import Redactor
from covey.git.command import Git, build_git_error
from covey.git.lfs_objects import LfsStore

_LFS_POINTER_START = "version https://git-lfs"
_MAX_LISTED_PATHS = 3
_MAX_SEARCHED_BASES = 8


def find_added_secret(git: Git, redactor: Redactor, commit: str, bases: Sequence[str]) -> str:
    """Describe a secret in the history of `commit` less that of `bases`, or return "" if there is none.

    A value that the files of a base already contain is not reported, since `commit` does not disclose it.
    """
    if not (secrets := redactor.get_secrets()) or commit in bases:
        return ""
    if not (
        object_ids := git.run("rev-list", "--objects", "--no-object-names", commit, "--not", *bases, "--")
    ):
        return ""
    with tempfile.TemporaryFile() as file:
        arguments = ("cat-file", "--batch", "--buffer")
        if not (
            result := git.run_unchecked(*arguments, stdin=object_ids.encode(), stdout_file=file)
        ).succeeded:
            raise build_git_error(arguments, result)
        # Each value that was found, with the text that marks its file in a commit.
        markers = {value: value for value in _find_values(file, secrets)}
        has_lfs_pointer = bool(_find_values(file, [_LFS_POINTER_START]))
    if has_lfs_pointer:
        store = LfsStore(git)
        for digest in store.list_digests(commit, bases):
            with store.get_path(digest).open("rb") as lfs_file:
                markers = dict.fromkeys(_find_values(lfs_file, secrets), digest) | markers
    for value, marker in markers.items():
        if not (
            bases
            and any(_list_matching_paths(git, each, bases[:_MAX_SEARCHED_BASES]) for each in {value, marker})
        ):
            paths = _list_matching_paths(git, marker, [commit])[:_MAX_LISTED_PATHS]
            location = ", ".join(paths) or "a commit message or an earlier commit"
            return redactor.redact_text(f"The value of {secrets[value]} is in {location}")
    return ""


def _find_values(file: IO[bytes], values: Iterable[str]) -> list[str]:
    # An empty file cannot be mapped.
    if not os.fstat(file.fileno()).st_size:
        return []
    with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return [value for value in values if content.find(os.fsencode(value)) >= 0]


def _list_matching_paths(git: Git, value: str, commits: Sequence[str]) -> list[str]:
    # On stdin, since other users can read a command line.
    arguments = ("grep", "-z", "--files-with-matches", "--fixed-strings", "-f", "-", *commits, "--")
    output = git.run_unchecked(*arguments, stdin=os.fsencode(value)).stdout.decode(errors="replace")
    return [entry.partition(":")[2] for entry in output.split("\0") if entry]
