"""A fake document body that follows the index and revision rules that Google publishes with its Docs schema.

It is a list of UTF-16 code units. Deleted units stay as tombstones, so that a write against an older revision
merges with later edits.
"""

import copy
import itertools
import re
from dataclasses import dataclass, field

STRIPPED_PATTERN = re.compile("[\x00-\x08\x0c-\x1f\ue000-\uf8ff]")
_counter = itertools.count()


class InvalidRequestError(Exception):
    """A request that Google would reject with status 400."""


@dataclass(eq=False)
class CodeUnit:
    """One UTF-16 code unit and its formatting."""

    char: str
    style: dict = field(default_factory=dict)
    paragraph_style: str = "NORMAL_TEXT"
    """Kept by a paragraph's newline, like its bullet."""
    bullet: bool = False
    suggested: bool = False
    element: dict | None = None
    """A picture or a chip, which takes one index."""
    table: list | None = None
    """Every unit of a table has its rows."""
    alive: bool = True
    number: int = field(default_factory=lambda: next(_counter))


def split_code_units(text):
    encoded = text.encode("utf-16-le")
    return [
        chr(int.from_bytes(encoded[position : position + 2], "little"))
        for position in range(0, len(encoded), 2)
    ]


def join_code_units(units):
    return "".join(unit.char for unit in units).encode("utf-16-le", "surrogatepass").decode("utf-16-le")


class FakeDocument:
    """A document body that both a simulated user and the API can edit."""

    def __init__(self, text=""):
        self.units = [CodeUnit(char) for char in split_code_units(text + "\n")]
        self.named_ranges = {}
        self.revisions = {}
        self.save_revision()

    @property
    def live_units(self):
        return [unit for unit in self.units if unit.alive]

    @property
    def text(self):
        return join_code_units(self.live_units)

    def save_revision(self):
        self.revision = f"revision-{next(_counter)}"
        self.revisions[self.revision] = {unit.number for unit in self.live_units}

    # User edits

    def find_units(self, text):
        chars = "".join(unit.char for unit in self.live_units)
        start = chars.index("".join(split_code_units(text)))
        return self.live_units[start : start + len(split_code_units(text))]

    def type_text(self, after, text, **attributes):
        self.insert_units(after, [CodeUnit(char, **attributes) for char in split_code_units(text)])

    def insert_units(self, after, units):
        position = self.units.index(self.find_units(after)[-1]) + 1
        self.units[position:position] = units
        self.save_revision()

    def add_table(self, after, rows):
        size = 2 + sum(1 + sum(len(split_code_units(cell)) + 2 for cell in row) for row in rows)
        self.insert_units(after, [CodeUnit("\x10", table=rows) for _ in range(size)])

    def delete_text(self, text):
        for unit in self.find_units(text):
            unit.alive = False
        self.save_revision()

    def get_paragraph_end(self, text):
        live = self.live_units
        return next(unit for unit in live[live.index(self.find_units(text)[-1]) :] if unit.char == "\n")

    # API requests

    def batch_update(self, requests, control):
        """Apply `requests` atomically."""
        if len(control) > 1:
            raise InvalidRequestError("Only one kind of write control may be set")
        if control.get("requiredRevisionId", self.revision) != self.revision:
            raise InvalidRequestError("The required revision ID does not match the latest revision")
        if (base := self.revisions.get(control.get("targetRevisionId", self.revision))) is None:
            raise InvalidRequestError("The target revision is too far behind")
        if not requests:
            raise InvalidRequestError("Must specify at least one request")
        snapshot = [copy.copy(unit) for unit in self.units], dict(self.named_ranges)
        # Index 0 is the section break.
        view = [None, *(unit for unit in self.units if unit.number in base)]
        try:
            for request in requests:
                ((name, arguments),) = request.items()
                getattr(self, "_" + re.sub("([A-Z])", r"_\1", name).lower())(view, arguments)
        except InvalidRequestError:
            self.units, self.named_ranges = snapshot
            raise
        self.save_revision()

    def _insert_text(self, view, request):
        position = request["location"]["index"]
        if not 1 <= position < len(view) or view[position].table or _is_low_surrogate(view[position]):
            raise InvalidRequestError(
                "The insertion index must be inside the bounds of an existing paragraph"
            )
        paragraph_end = next(unit for unit in view[position:] if unit.char == "\n")
        neighbour = view[position - 1] if position > 1 and view[position - 1].char != "\n" else view[position]
        new_units = [
            CodeUnit(char, neighbour.style, paragraph_end.paragraph_style, paragraph_end.bullet)
            for char in split_code_units(STRIPPED_PATTERN.sub("", request["text"]))
        ]
        unit_index = self.units.index(view[position])
        self.units[unit_index:unit_index] = view[position:position] = new_units

    def _delete_content_range(self, view, request):
        start, end = _validate_range(view, request)
        if end == len(view):
            raise InvalidRequestError(
                "The range cannot include the newline character at the end of the segment"
            )
        if _is_low_surrogate(view[start]) or _is_low_surrogate(view[end]):
            raise InvalidRequestError("Cannot delete one code unit of a surrogate pair")
        if view[end].table and (view[end - 1].table or view[end - 1].char == "\n"):
            raise InvalidRequestError("Cannot delete part of a table, or the newline before one")
        for unit in view[start:end]:
            unit.alive = False
        del view[start:end]

    def _update_text_style(self, view, request):
        for unit in view[slice(*_validate_range(view, request))]:
            unit.style = request["textStyle"]

    def _update_paragraph_style(self, view, request):
        for paragraph_end in _get_paragraph_ends(view, request):
            paragraph_end.paragraph_style = request["paragraphStyle"]["namedStyleType"]

    def _delete_paragraph_bullets(self, view, request):
        for paragraph_end in _get_paragraph_ends(view, request):
            paragraph_end.bullet = False

    def _create_named_range(self, view, request):
        if not 1 <= len(split_code_units(request["name"])) <= 256:
            raise InvalidRequestError("A name has 1 to 256 units")
        covered = {unit.number for unit in view[slice(*_validate_range(view, request))]}
        self.named_ranges[f"kix.{next(_counter)}"] = request["name"], covered

    def _delete_named_range(self, view, request):
        if self.named_ranges.pop(request["namedRangeId"], None) is None:
            raise InvalidRequestError("No named range has that ID")

    def to_json(self):
        live, content, start = self.live_units, [{"endIndex": 1, "sectionBreak": {}}], 0
        for position, unit in enumerate(live):
            span = {"startIndex": start + 1, "endIndex": position + 2}
            if unit.table and not live[position + 1].table:
                cells = [
                    [{"content": FakeDocument(cell).to_json()["body"]["content"][1:]} for cell in row]
                    for row in unit.table
                ]
                content.append(span | {"table": {"tableRows": [{"tableCells": row} for row in cells]}})
            elif unit.char == "\n":
                content.append(span | {"paragraph": _build_paragraph(live[start : position + 1], start + 1)})
            else:
                continue
            start = position + 1
        index, named = {unit.number: position for position, unit in enumerate(live, 1)}, {}
        for range_id, (name, covered) in self.named_ranges.items():
            if indexes := [index[number] for number in covered if number in index]:
                span = {"startIndex": min(indexes), "endIndex": max(indexes) + 1}
                group = named.setdefault(name, {"name": name, "namedRanges": []})
                group["namedRanges"].append({"namedRangeId": range_id, "name": name, "ranges": [span]})
        return {"body": {"content": content}, "namedRanges": named}


def _build_paragraph(units, start):
    elements = []
    for (style, suggested, element), group in itertools.groupby(
        units, lambda u: (u.style, u.suggested, u.element)
    ):
        run = list(group)
        text_run = {"content": join_code_units(run), "textStyle": style}
        text_run |= {"suggestedInsertionIds": ["suggest.1"]} if suggested else {}
        elements.append(
            {"startIndex": start, "endIndex": start + len(run)} | (element or {"textRun": text_run})
        )
        start += len(run)
    return {"elements": elements, "paragraphStyle": {"namedStyleType": units[-1].paragraph_style}}


def _validate_range(view, request):
    start, end = request["range"]["startIndex"], request["range"]["endIndex"]
    if not 1 <= start < end <= len(view):
        raise InvalidRequestError(f"The range {start} to {end} is empty, or outside the segment")
    return start, end


def _get_paragraph_ends(view, request):
    start, end = _validate_range(view, request)
    last = next(unit for unit in view[end - 1 :] if unit.char == "\n")
    return [*(unit for unit in view[start:end] if unit.char == "\n"), last]


def _is_low_surrogate(unit):
    return "\udc00" <= unit.char <= "\udfff"
