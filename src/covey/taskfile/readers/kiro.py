"""Reads Kiro's `tasks.md`: numbered tasks that run in order, or in the waves of its dependency graph."""

import re

import msgspec

from covey.taskfile.document import Document
from covey.taskfile.models import Row, TaskFile
from covey.taskfile.readers import spec_plan

_OPTIONAL_PRIORITY = 3
_SIGNATURE = re.compile(r'^# Implementation Plan|_Requirements?:|"waves"\s*:', re.MULTILINE)
_GRAPH_BLOCK = re.compile(r'^```\w*\s*(\{\s*"waves"\s*:.*?)^```', re.MULTILINE | re.DOTALL)


class _Wave(msgspec.Struct):
    tasks: list[str | int]


class _Graph(msgspec.Struct):
    waves: list[_Wave | list[str | int]]


def is_kiro(document: Document) -> bool:
    items = [item for item in document.checklist.items if spec_plan.NUMBERED_TEXT.match(item.text)]
    has_signature = (
        spec_plan.is_under(document, ".kiro")
        or _SIGNATURE.search(document.text)
        or any(item.has_asterisk or item.mark in ("-", "~") for item in items)
    )
    return bool(items and has_signature) and not spec_plan.has_covey_fields(document)


def read_kiro(document: Document, file: TaskFile) -> None:
    rows = spec_plan.add_rows(document, file, document.checklist.items, spec_plan.parse_numbered_text)
    for item, row in rows.items():
        if item.has_asterisk or (item.parent and rows[item.parent].is_optional):
            row.is_optional, row.priority, row.annotations["Optional"] = True, _OPTIONAL_PRIORITY, "yes"
    spec_plan.read_dependencies(file, spec_plan.NUMBER_PATTERN)
    top_rows = [row for item, row in rows.items() if not item.parent]
    if waves := _read_waves(document, file):
        spec_plan.order_stages(waves)
        _order_unlisted_rows(top_rows, {row for wave in waves for row in wave})
    else:
        spec_plan.order_sequentially(top_rows)


def _read_waves(document: Document, file: TaskFile) -> list[list[Row]]:
    if not (block := _GRAPH_BLOCK.search(document.text)):
        return []
    try:
        graph = msgspec.json.decode(block[1], type=_Graph)
    except msgspec.DecodeError as error:
        line = document.text.count("\n", 0, block.start()) + 1
        file.add_notice(
            "Ordered by position, because the dependency graph is invalid", f"line {line} ({error})"
        )
        return []
    rows_by_id = {row.id: row for row in file.rows}
    id_lists = (wave.tasks if isinstance(wave, _Wave) else wave for wave in graph.waves)
    return [[rows_by_id[name] for name in map(str, ids) if name in rows_by_id] for ids in id_lists]


def _order_unlisted_rows(siblings: list[Row], listed_rows: set[Row]) -> bool:
    """Make each row that no wave covers, such as a checkpoint, wait for the siblings before it.

    Return whether a wave lists any of `siblings` or their descendants.
    """
    predecessors: list[Row] = []
    has_listed_rows = False
    for row in siblings:
        is_covered = _order_unlisted_rows(row.subtasks, listed_rows) or row in listed_rows
        has_listed_rows |= is_covered
        if not is_covered:
            row.predecessors = list(predecessors)
        if not (row.is_done or row.is_optional):
            predecessors = predecessors if is_covered else []
            predecessors.append(row)
    return has_listed_rows
