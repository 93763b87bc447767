"""Reads one task file of Backlog.md, or all the tasks in its directory."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import msgspec

from covey.errors import CoveyError
from covey.taskfile.document import Document, read_text
from covey.taskfile.fields import is_finished
from covey.taskfile.models import Row, TaskFile
from covey.taskfile.readers import spec_plan, tracker

_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---[ \t]*(?:\n|\Z)", re.DOTALL)
_TASK_ID_LINE = re.compile(r"^id:\s*['\"]?[A-Za-z][\w-]*-\d", re.MULTILINE)
_NUMBER = re.compile(r"(?:^|-)(\d{1,18}(?:\.\d{1,18})*)$")
# Backlog.md accepts `assignee: @name`, which is not valid YAML.
_UNQUOTED_HANDLE = re.compile(r"^((?:assignee|reporter):[ \t]*|[ \t]*-[ \t]+)(\[?@.*)", re.MULTILINE)
_SECTION_MARKER = re.compile(r"^<!-- [A-Z_:]+:(?:BEGIN|END) -->\n?", re.MULTILINE)
_ROOT_NAMES = ("backlog", ".backlog")


class _Task(msgspec.Struct):
    id: str
    title: str
    status: str = ""
    priority: str = ""
    assignee: list[str] | str = ""
    labels: list[str] | str = ""
    milestone: str = ""
    dependencies: list[str] | str = ""
    parent_task_id: str = ""
    references: list[str] | str = ""
    documentation: list[str] | str = ""
    modified_files: list[str] | str = ""
    ordinal: float = float("inf")


class _Config(msgspec.Struct):
    project_name: str = ""
    statuses: list[str] = []
    """The columns of the board, of which the last holds the finished tasks."""


def is_backlog_md(document: Document) -> bool:
    header = match[1] if (match := _FRONT_MATTER.match(document.text)) else ""
    has_fields = all(re.search(f"^{key}:", header, re.MULTILINE) for key in ("title", "status"))
    return has_fields and bool(_TASK_ID_LINE.search(header))


def read_backlog_md(document: Document, file: TaskFile) -> None:
    config = _read_config(document.path.parent.parent) if document.path else _Config()
    _add_tasks(file, [document.text], config)


def read_backlog_directory(directory: Path, file: TaskFile) -> None:
    """Read `directory`, which is a project, its `backlog` directory, or the `tasks` directory in that."""
    roots = [*(directory / name for name in _ROOT_NAMES), directory]
    task_directory = next((root / "tasks" for root in roots if (root / "tasks").is_dir()), directory)
    texts = []
    for path in sorted(task_directory.glob("*.md")):
        with path.open("rb") as source:
            text = read_text(source, str(path))
        if is_backlog_md(Document(text)):
            texts.append(text)
            file.paths_by_line[len(texts)] = path.name
        elif path.name.casefold() != "readme.md":
            file.add_notice("Left out files that have no id, title and status", path.name)
    if not texts:
        raise CoveyError(
            f"{file.name} is a directory with no Backlog.md tasks.",
            code="empty_task_file",
            hint="Name a task file.",
        )
    root = task_directory.parent
    _add_tasks(file, texts, _read_config(root))
    # A task in one of these directories is no longer on the board, so nothing waits for it.
    closed_paths = [*root.glob("completed/*.md"), *root.glob("archive/tasks/*.md")]
    closed_numbers = {_get_number(path.name.partition(" ")[0]) for path in closed_paths}
    closed_numbers -= {_get_number(row.id) for row in file.rows}
    for row in file.rows:
        row.after = [name for name in row.after if _get_number(name) not in closed_numbers]
    for name in ("completed", "archive", "drafts"):
        if any(path.name.casefold() != "readme.md" for path in (root / name).rglob("*.md")):
            file.add_notice("Left out the directories", name)


def _add_tasks(file: TaskFile, texts: list[str], config: _Config) -> None:
    file.id_kind, file.scope = "project", config.project_name
    ordinals: dict[Row, float] = {}
    for line, text in enumerate(texts, 1):
        try:
            match = _FRONT_MATTER.match(text)
            header = _parse_yaml(match[1] if match else "")
        except ValueError as error:
            file.errors.append((line, f"its front matter is not YAML: {error}"))
            continue
        if match and (task := tracker.convert_object(file, line, header, _Task)):
            ordinals[row := _build_row(file, line, task, config)] = task.ordinal
            row.detail = _SECTION_MARKER.sub("", text[match.end() :]).strip()
            if not row.is_done:
                tracker.report_unread_keys(file, header, _Task)
    file.rows += sorted(ordinals, key=lambda row: (ordinals[row], _get_number(row.id)))
    # References may differ from the id in case, in zero padding, or in a prefix that has since changed.
    ids_by_number = {_get_number(row.id): row.id for row in file.rows if _get_number(row.id)}
    for row in file.rows:
        row.after = [ids_by_number.get(_get_number(name), name) for name in row.after]
        row.parent_id = ids_by_number.get(_get_number(row.parent_id), row.parent_id)


def _build_row(file: TaskFile, line: int, task: _Task, config: _Config) -> Row:
    row = Row(line=line, id=task.id, title=task.title, parent_id=task.parent_task_id)
    row.after = _convert_to_list(task.dependencies)
    row.files = spec_plan.find_paths(" ".join(_convert_to_list(task.modified_files)))
    lists = {"Assignee": task.assignee, "Labels": task.labels, "Milestone": task.milestone}
    lists |= {
        "Files": task.modified_files,
        "References": task.references,
        "Documentation": task.documentation,
    }
    row.annotations = {name: ", ".join(_convert_to_list(value)) for name, value in lists.items()}
    columns, is_done = [name.casefold() for name in config.statuses], is_finished(task.status)
    if is_done is None and task.status.casefold() in columns:
        is_done = task.status.casefold() == columns[-1]
    tracker.set_status(file, row, task.status, is_done=is_done)
    row.is_done &= not row.is_paused
    tracker.set_priority(file, row, task.priority)
    return row


def _read_config(root: Path) -> _Config:
    for path in (root / "config.yml", root / "config.yaml", root.parent / "backlog.config.yml"):
        with contextlib.suppress(OSError, ValueError):
            return msgspec.convert(_parse_yaml(path.read_text("utf-8-sig")), _Config)
    return _Config()


def _parse_yaml(text: str) -> Any:
    """Parse `text` with every scalar as a string, so that the id 1.10 stays distinct from 1.1."""
    # Imported lazily: no other format needs it.
    import yaml

    quoted_text = _UNQUOTED_HANDLE.sub(lambda match: match[1] + json.dumps(match[2].strip("[] ")), text)
    try:
        value = yaml.load(quoted_text, yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(getattr(error, "problem", None) or str(error)) from None
    if not isinstance(value, dict):
        return value
    return {key: item for key, item in value.items() if key == "title" or item not in ("", "null", "~")}


def _get_number(task_id: str) -> tuple[int, ...]:
    return tuple(map(int, match[1].split("."))) if (match := _NUMBER.search(task_id)) else ()


def _convert_to_list(value: list[str] | str) -> list[str]:
    return value if isinstance(value, list) else [item.strip() for item in value.split(",") if item.strip()]
