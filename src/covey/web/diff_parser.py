"""Parses the text of a git diff. Text that it does not recognise is skipped."""

import codecs
import re
from typing import Literal

from msgspec import Struct

MAX_LINE_COUNT = 50_000
MAX_FILE_COUNT = 3_000

FileStatus = Literal["modified", "added", "deleted", "renamed", "copied"]

_FILE_HEADER = "diff --git "
_HUNK_HEADER = re.compile(r"@@ -([0-9]{1,9})(?:,([0-9]{1,9}))? \+([0-9]{1,9})(?:,([0-9]{1,9}))? @@")
_EXTENDED_HEADER = re.compile(
    r"(old mode|new mode|new file mode|deleted file mode|(?:rename|copy) (?:from|to)|index \S+|\+\+\+) (.*)"
)


class Hunk(Struct):
    """Each of `lines` starts with " ", "+" or "-", or with a backslash for a note on the previous line."""

    header: str
    old_start: int
    new_start: int
    lines: list[str]


class FileDiff(Struct, kw_only=True):
    """`old_path` is set only for a rename or a copy."""

    path: str
    old_path: str = ""
    status: FileStatus = "modified"
    old_mode: str = ""
    new_mode: str = ""
    is_binary: bool = False
    is_omitted: bool = False
    """It would take the diff over MAX_LINE_COUNT lines, so `hunks` is empty."""
    added_count: int = 0
    removed_count: int = 0
    hunks: list[Hunk] = []


class Diff(Struct):
    """The counts include the files after the first MAX_FILE_COUNT, which `files` lacks."""

    files: list[FileDiff]
    file_count: int
    added_count: int
    removed_count: int


def parse_diff(text: str) -> Diff:
    """`text` must use git's default prefixes, a/ and b/, and be decoded with replacement characters."""
    files: list[FileDiff] = []
    # A line of a file may contain any other line separator.
    lines, index = text.removesuffix("\n").split("\n"), 0
    while index < len(lines):
        line, index = lines[index], index + 1
        if line.startswith(_FILE_HEADER):
            # The two paths are equal, or else later headers give them.
            paths = line.removeprefix(_FILE_HEADER)
            files.append(FileDiff(path=_unquote_path(paths[len(paths) // 2 + 1 :]).removeprefix("b/")))
        elif files and (match := _HUNK_HEADER.match(line)):
            index = _read_hunk(files[-1], match, lines, index)
        elif files and not files[-1].hunks:
            _apply_header(files[-1], line)
    remaining_count = MAX_LINE_COUNT
    for file in files:
        if (line_count := sum(len(hunk.lines) for hunk in file.hunks)) > remaining_count:
            file.hunks, file.is_omitted = [], True
        else:
            remaining_count -= line_count
    added_count, removed_count = sum(f.added_count for f in files), sum(f.removed_count for f in files)
    return Diff(files[:MAX_FILE_COUNT], len(files), added_count, removed_count)


def _read_hunk(file: FileDiff, header: re.Match[str], lines: list[str], index: int) -> int:
    """Add the hunk whose lines start at `index` to `file`, and return the index that follows it."""
    hunk = Hunk(header.string, int(header[1]), int(header[3]), [])
    old_count, new_count = int(header[2] or 1), int(header[4] or 1)
    while index < len(lines):
        line = lines[index] or " "
        marker = line[0]
        if marker != "\\":
            if marker not in " +-" or max(old_count, new_count) <= 0:
                break
            old_count -= marker != "+"
            new_count -= marker != "-"
            file.added_count += marker == "+"
            file.removed_count += marker == "-"
        hunk.lines.append(line)
        index += 1
    file.hunks.append(hunk)
    return index


def _apply_header(file: FileDiff, line: str) -> None:
    file.is_binary |= line.startswith(("Binary files ", "GIT binary patch"))
    if (match := _EXTENDED_HEADER.fullmatch(line)) is None:
        return
    name, value = match.groups()
    match name:
        case "old mode":
            file.old_mode = value
        case "new mode":
            file.new_mode = value
        case "new file mode":
            file.status, file.new_mode = "added", value
        case "deleted file mode":
            file.status, file.old_mode = "deleted", value
        case "rename from" | "copy from":
            file.status, file.old_path = "copied" if name == "copy from" else "renamed", _unquote_path(value)
        case "rename to" | "copy to":
            file.path = _unquote_path(value)
        case "+++" if value != "/dev/null":
            # git ends a name that contains a space with a tab.
            file.path = _unquote_path(value.removesuffix("\t")).removeprefix("b/")
        case _ if name.startswith("index"):
            file.old_mode = file.new_mode = value


def _unquote_path(path: str) -> str:
    """git writes a name that has unusual characters as a C string."""
    if not path.startswith('"'):
        return path
    return codecs.escape_decode(path[1:-1].encode(errors="replace"), "replace")[0].decode(errors="replace")
