"""The `COVEY_KEEP: SIDE PATH` lines with which an agent resolves conflicts that have no markers."""

import re

from covey.git.conflicts import FileVersions, get_side_name
from covey.protocol.canonical_json import replace_surrogates
from covey.worker.task_file import UnmarkedConflict

# Models often format the line as Markdown.
_CHOICE = re.compile(r"[\s*`>-]*COVEY_KEEP[*`]*:[\s*`]*(\w+)[*`]* +(\S.*)")
_PATH_DELIMITERS = "`*\"' \r"


def describe_conflicts(conflicts: FileVersions) -> list[UnmarkedConflict]:
    return [
        UnmarkedConflict(
            _format_path(path),
            {get_side_name(index): each.partition(" ")[2] or None for index, each in enumerate(versions)},
        )
        for path, versions in conflicts.items()
    ]


def parse_choices(answer: str, conflicts: FileVersions) -> tuple[dict[str, str], str]:
    """Return the version that `answer` chooses for each path of `conflicts`, and `answer` without choices."""
    paths = {_format_path(path): path for path in conflicts}
    chosen_versions, other_lines = {}, []
    for line in answer.split("\n"):
        if not (match := _CHOICE.fullmatch(line)):
            other_lines.append(line)
            continue
        name = match[2].replace("\\@", "@")
        if path := paths.get(name) or paths.get(name.strip(_PATH_DELIMITERS)):
            sides = {get_side_name(index): version for index, version in enumerate(conflicts[path])}
            if match[1].lower() in sides:
                chosen_versions[path] = sides[match[1].lower()]
    return chosen_versions, "\n".join(other_lines).strip("\r\n")


def _format_path(path: str) -> str:
    return replace_surrogates(path).replace("\n", "\\n")
