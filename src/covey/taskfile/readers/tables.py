"""Reads Covey's own CSV and JSON Lines, whose columns and keys name a task's fields."""

from covey.errors import CoveyError
from covey.taskfile.document import Document
from covey.taskfile.models import TaskFile


def read_csv(document: Document, file: TaskFile) -> None:
    if not document.text.strip():
        return
    if not (table := document.table):
        raise CoveyError(
            f'{file.name} has no header row with a "title" column.',
            code="invalid_task_file",
            hint="Add one, such as: id,title,detail,after",
        )
    fields = file.map_columns(table.header, table.header_line)
    for line, cells in table.iter_rows(file.errors):
        file.add_row(line, zip(fields, cells, strict=False))


def read_json_lines(document: Document, file: TaskFile) -> None:
    fields_by_keys: dict[tuple[str, ...], list[str | None]] = {}
    # Pairs, unlike a dict, reveal a repeated key.
    for line, pairs in document.iter_objects(file, tuple):
        names = tuple(name for name, _ in pairs)
        if names not in fields_by_keys:
            fields_by_keys[names] = file.map_columns(names, line)
        file.add_row(line, zip(fields_by_keys[names], (value for _, value in pairs), strict=True))
