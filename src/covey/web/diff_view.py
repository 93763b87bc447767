"""Serves a diff to the `<covey-diff>` element of `static/diff.js`.

The first response has every line, but highlights only the first screens. The element requests the
highlighting of another file, with the query parameter `file`, once that comes near the viewport.
"""

import functools
import itertools
from collections.abc import Iterator

import msgspec
from markupsafe import Markup
from starlette.responses import Response

from covey.web.diff_parser import Diff, FileDiff, parse_diff
from covey.web.highlighting import render_lines, render_text
from covey.web.security import PAGE_HEADERS
from covey.web.templating import create_environment

_HIGHLIGHTED_LINE_COUNT = 200
_BLOCK_LINE_COUNT = 100
"""The browser lays out only the blocks that are near the viewport."""
_FILE_TYPES = {"120000": "Symbolic link", "160000": "Submodule"}

# The same diff is requested again for each file that is scrolled to.
_parse_cached_diff = functools.lru_cache(maxsize=2)(parse_diff)
_environment = create_environment("covey.web")


def build_diff_response(text: str, file_index: str | None = None, *, is_cut: bool = False) -> Response:
    """Answer a request for the diff `text`, whose query parameter `file` is `file_index`.

    `is_cut` says that `text` is only the start of the diff. This can take a second of CPU time, so call it
    in a thread.
    """
    diff = _parse_cached_diff(text)
    if file_index is None:
        return Response(render_diff(diff, is_cut=is_cut), headers=PAGE_HEADERS, media_type="text/html")
    file = next((file for index, file in enumerate(diff.files) if str(index) == file_index), None)
    content = msgspec.json.encode(render_lines(file) if file else [])
    return Response(content, 200 if file else 404, PAGE_HEADERS, "application/json")


def render_diff(diff: Diff, *, is_cut: bool = False) -> str:
    bodies, remaining_count = [], _HIGHLIGHTED_LINE_COUNT
    for file in diff.files:
        bodies.append(Markup("".join(_iter_blocks(file, remaining_count))))
        remaining_count = max(0, remaining_count - sum(len(hunk.lines) for hunk in file.hunks))
    template = _environment.get_template("diff.html")
    return template.render(
        diff=diff, is_cut=is_cut, bodies=bodies, render_text=render_text, list_notes=_list_notes
    )


def _list_notes(file: FileDiff) -> list[str]:
    notes = [file.status.capitalize()] * (file.status != "modified")
    if file_type := _FILE_TYPES.get(file.new_mode or file.old_mode):
        notes.append(file_type)
    elif file.old_mode and file.new_mode and file.old_mode != file.new_mode:
        notes.append(f"Mode {file.old_mode[-3:]} → {file.new_mode[-3:]}")
    elif file.status == "added" and file.new_mode == "100755":
        notes.append("Executable")
    return notes


def _iter_blocks(file: FileDiff, highlighted_count: int) -> Iterator[str]:
    rows = _iter_rows(file, render_lines(file, highlighted_count))
    for index, block in enumerate(itertools.batched(rows, _BLOCK_LINE_COUNT, strict=False)):
        start = index * _BLOCK_LINE_COUNT
        attribute = f' data-plain-from="{start}"' * (start + len(block) > highlighted_count)
        yield f'<div class="diff-block" data-size="{len(block)}"{attribute}>{"".join(block)}</div>'


def _iter_rows(file: FileDiff, contents: list[str]) -> Iterator[str]:
    """Yield the row of each line, with the header of its hunk if it is the first. Each has one `<code>`."""
    content_iterator = iter(contents)
    for hunk in file.hunks:
        old_number, new_number = hunk.old_start, hunk.new_start
        header = f'<div class="diff-hunk">{render_text(hunk.header.rstrip())}</div>'
        for line, content in zip(hunk.lines, content_iterator, strict=False):
            marker = line[0]
            if marker == "\\":
                yield f'{header}<div class="diff-note"><code>{content}</code></div>'
            elif marker == "+":
                yield f'{header}<ins><i data-new="{new_number}"></i><code>{content}</code></ins>'
            elif marker == "-":
                yield f'{header}<del><i data-old="{old_number}"></i><code>{content}</code></del>'
            else:
                gutter = f'<i data-old="{old_number}" data-new="{new_number}"></i>'
                yield f"{header}<div>{gutter}<code>{content}</code></div>"
            old_number += marker in " -"
            new_number += marker in " +"
            header = ""
