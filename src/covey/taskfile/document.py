"""The text of a task file, with its parses as JSON, CSV and a checklist. Each is computed on first use."""

import contextlib
import functools
import io
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from covey.errors import CoveyError
from covey.taskfile.checklist import Checklist, parse_checklist
from covey.taskfile.csv_table import Table, find_table
from covey.taskfile.models import TaskFile

MAX_FILE_BYTES = 32 * 1024 * 1024

_JSON_SEPARATORS = re.compile(r"[\s,\[\]\ufeff]*")


def read_text(source: IO[bytes], name: str) -> str:
    """Decode `source`, which errors refer to as `name`."""
    content = source.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise CoveyError(
            f"{name} is over {MAX_FILE_BYTES // 2**20} MiB.", code="task_file_too_large", hint="Split it."
        )
    # UTF-16 is what Windows PowerShell writes for `gh issue list > issues.json`.
    with contextlib.suppress(UnicodeDecodeError):
        if "\0" not in (text := io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()):
            return text
    raise CoveyError(
        f"{name} is not UTF-8 or UTF-16 text.",
        code="invalid_encoding",
        hint="Save it as UTF-8 (in Excel, as CSV UTF-8).",
    )


class Document:
    """The `text` of a file. `path` is None for standard input, and `tag` is a Task Master tag."""

    def __init__(self, text: str, path: Path | None = None, tag: str = "") -> None:
        self.text = text
        self.path = path
        self.tag = tag

    @functools.cached_property
    def checklist(self) -> Checklist:
        return parse_checklist(self.text)

    @functools.cached_property
    def table(self) -> Table | None:
        return find_table(self.text, {})

    @functools.cached_property
    def first_objects(self) -> list[dict[str, Any]]:
        """The first top-level JSON objects, from which the format is recognised."""
        return [value for _, value in itertools.islice(self.iter_objects(TaskFile("")), 20)]

    def iter_objects(
        self, file: TaskFile, object_type: Callable[[list[tuple[str, Any]]], object] = dict
    ) -> Iterator[tuple[int, Any]]:
        """Yield each object of a JSON array or of JSON Lines, as `object_type`, with its line number."""
        text, line, start, end = self.text, 1, 0, 0
        decoder = json.JSONDecoder(object_pairs_hook=object_type)
        while (gap := _JSON_SEPARATORS.match(text, end)) and gap.end() < len(text):
            line, start = line + text.count("\n", start, gap.end()), gap.end()
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                file.errors.append((line, f"this is not JSON: {error}."))
                return
            if text[start] == "{":
                yield line, value
            else:
                file.errors.append((line, 'each task must be an object, such as {"title": "Fix the build"}.'))
