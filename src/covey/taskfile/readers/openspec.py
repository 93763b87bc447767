"""Reads OpenSpec's `tasks.md`: tasks numbered within numbered groups, which run in order."""

import re

from covey.taskfile.checklist import Item
from covey.taskfile.document import Document
from covey.taskfile.models import TaskFile
from covey.taskfile.readers import spec_plan


def is_openspec(document: Document) -> bool:
    items = document.checklist.items
    has_signature = spec_plan.is_under(document, "openspec") or (
        not spec_plan.is_under(document, ".kiro") and sum(map(_is_numbered_by_group, items)) * 2 > len(items)
    )
    return bool(items and has_signature) and not spec_plan.has_covey_fields(document)


def read_openspec(document: Document, file: TaskFile) -> None:
    rows = spec_plan.add_rows(document, file, document.checklist.items, spec_plan.parse_numbered_text)
    spec_plan.read_dependencies(file, spec_plan.NUMBER_PATTERN)
    spec_plan.order_sequentially([row for item, row in rows.items() if not item.parent])


def _is_numbered_by_group(item: Item) -> bool:
    """Return whether `item` is like task 2.1 under the heading of group 2, and not under a task 2."""
    group_number, dot, _ = spec_plan.parse_numbered_text(item)[0].partition(".")
    if item.parent or not dot:
        return item.parent is not None and _is_numbered_by_group(item.parent)
    return any(re.match(rf"(\w+ )?{group_number}\b", section.title) for section in item.section.list_path())
