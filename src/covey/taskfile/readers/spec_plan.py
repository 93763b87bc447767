"""What the `tasks.md` files of spec-kit, Kiro and OpenSpec have in common."""

import re
import textwrap
from collections.abc import Callable, Iterable

from covey.git.checkout import find_checkout
from covey.protocol.canonical_json import compute_short_hash
from covey.taskfile.checklist import Item
from covey.taskfile.document import Document
from covey.taskfile.markdown_lines import list_uncommented_lines
from covey.taskfile.models import Row, TaskFile

UNNAMED_SCOPE_PREFIX = "~"
NUMBER_PATTERN = r"\d+(?:\.\d+)*[a-z]?"
NUMBERED_TEXT = re.compile(r"(\*\*)?(?P<id>\d+(?=[.)])(?:\.\d+)*[a-z]?)[.):]?(?:\*\*)?\s+(?P<title>.*)")

_COVEY_FIELD = re.compile(r"\s*(?:[-*] )?(?:id|after|deps|depends on|needs|priority|files|assignee):")
_DEPENDENCY_LABEL = r"\b(?:depends(?: on)?|depending on|dependenc(?:y|ies)|blocked by|\(after|\(requires)"
_PATH = re.compile(
    r"(?<![^\s`(\"'])((?:[\w.\[\]-]+/)+(?:[\w.\[\]-]*\.[A-Za-z]\w*)?)(?=$|[\s`),;:\"']|\.(?!\w))"
)
_FILES_LINE = re.compile(r"^[\s*_-]*files?[*_]*:(.*)", re.IGNORECASE | re.MULTILINE)
_ARCHIVE_DATE = re.compile(r"^\d{4}-\d\d-\d\d-")
_MAX_FILES = 64
_MAX_RANGE_LENGTH = 400


def has_covey_fields(document: Document) -> bool:
    """Return whether `document` sets fields as Covey's own checklist does, which no other tool writes."""
    if any(is_under(document, name) for name in (".kiro", "openspec", "specs")):
        return False
    lines = list_uncommented_lines(document.text, TaskFile(""))
    return any(_COVEY_FIELD.match(line) for _, line, is_code in lines if not is_code)


def is_under(document: Document, directory_name: str) -> bool:
    path = document.path
    return path is not None and path.name == "tasks.md" and directory_name in path.parts


def make_unnamed_scope(document: Document) -> str:
    """Return a scope for a document that is not at its tool's own path."""
    identity = ascii(str(document.path) if document.path else document.text)
    return UNNAMED_SCOPE_PREFIX + compute_short_hash(identity.encode())


def add_rows(
    document: Document, file: TaskFile, items: list[Item], parse_text: Callable[[Item], tuple[str, str]]
) -> dict[Item, Row]:
    """Add a row to `file` for each of `items`, with the id and title that `parse_text` returns."""
    path = document.path
    is_named = path and path.name == "tasks.md" and {"specs", "changes"} & set(path.parts[-4:-2])
    file.scope = (
        _ARCHIVE_DATE.sub("", path.parent.name) if path and is_named else make_unnamed_scope(document)
    )
    file.id_kind = "position"
    file.errors += document.checklist.errors
    checkout = path and find_checkout(path.parent)
    plan_path = path.relative_to(checkout.root).as_posix() if path and checkout else ""
    rows: dict[Item, Row] = {}
    for item in items:
        source_id, title = parse_text(item)
        detail = textwrap.dedent("\n".join(item.lines)).strip()
        rows[item] = row = Row(line=item.line, id=source_id, title=title, detail=detail, is_done=item.is_done)
        row.files = find_paths(" ".join(_FILES_LINE.findall(detail)))
        row.annotations["Section"] = " > ".join(section.title for section in item.section.list_path())
        row.annotations["Plan"] = plan_path
        if item.mark and not item.is_done:
            row.status = f"marked [{item.mark}]"
        if item.parent in rows:
            rows[item.parent].subtasks.append(row)
    file.rows += rows.values()
    return rows


def parse_numbered_text(item: Item) -> tuple[str, str]:
    """Return the number that starts the text of `item`, if any, and the rest."""
    if not (match := NUMBERED_TEXT.match(item.text)):
        return "", item.text
    title = match["title"]
    return match["id"], title.replace("**", "", 1) if match[1] and title.count("**") % 2 else title


def read_dependencies(file: TaskFile, id_pattern: str) -> None:
    """Set each row's `after` from phrases such as `depends on T002, T004-T006`."""
    reference = rf"{id_pattern}(?![\w%]|\.\d)"
    separator = r"(?:[\s,&/+`*–-]|and|through|to|tasks?)+"
    phrase = re.compile(
        rf"{_DEPENDENCY_LABEL}[\s:*_`(]*(?:tasks?\s+)?({reference}(?:{separator}{reference})*)", re.IGNORECASE
    )
    id_range = re.compile(rf"({id_pattern})(?:\s*(?:[–-]|through|to)\s*({id_pattern}))?")
    ids = [row.id for row in file.rows]
    indexes = {source_id: index for index, source_id in enumerate(ids)}
    for row in file.rows:
        names: list[str] = []
        for first, last in id_range.findall(" ".join(phrase.findall(f"{row.title}\n{row.detail}"))):
            if first in indexes and 0 < indexes.get(last, -1) - indexes[first] < _MAX_RANGE_LENGTH:
                names += ids[indexes[first] : indexes[last] + 1]
            else:
                names += [first, last]
        row.after = [name for name in names if name and name != row.id]


def order_stages(stages: Iterable[list[Row]]) -> None:
    """Make each row of a stage wait for the last earlier stage that has a required, unfinished row."""
    predecessors: list[Row] = []
    for stage in stages:
        for row in stage:
            row.predecessors = predecessors
        predecessors = [each for row in stage for each in _list_required_rows(row)] or predecessors


def order_sequentially(siblings: list[Row]) -> None:
    """Make each of `siblings` wait for the one before it, and likewise their subtasks."""
    order_stages([row] for row in siblings)
    for row in siblings:
        order_sequentially(row.subtasks)


def find_paths(text: str) -> list[str]:
    """Return the relative paths in `text` that have a directory part."""
    paths = (path.removeprefix("./") for path in _PATH.findall(text) if len(path) <= 200)
    # A first segment with an inner dot is a host name or a product, such as Node.js/Express.js.
    return list(dict.fromkeys(p for p in paths if p and ".." not in p and "." not in p.split("/")[0][1:]))[
        :_MAX_FILES
    ]


def _list_required_rows(row: Row) -> list[Row]:
    if row.is_done:
        return [each for subtask in row.subtasks for each in _list_required_rows(subtask)]
    return [] if row.is_optional else [row]
