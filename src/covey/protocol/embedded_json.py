"""Finds the JSON in an agent's answer. A worker and the hub must agree on whether there is any."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator

from covey.protocol.canonical_json import Json, parse_json

_MAX_CANDIDATES = 20
_OBJECT_START = re.compile(r'\{\s*"')


def extract_json(text: str) -> Json:
    """Parse the JSON in `text`, which may be in a code fence or in prose. Raise ValueError if it has none."""
    for candidate in _iter_candidates(text):
        with contextlib.suppress(ValueError):
            return parse_json(candidate)
    raise ValueError("The text has no JSON.")


def _iter_candidates(text: str) -> Iterator[str]:
    yield text
    yield text[text.find("{") : text.rfind("}") + 1]
    for block in reversed(text.split("```", _MAX_CANDIDATES)[1::2]):
        yield block.partition("\n")[2]
    yield max(itertools.islice(_iter_objects(text), _MAX_CANDIDATES), key=len, default="")


def _iter_objects(text: str) -> Iterator[str]:
    """Yield each top-level object. Stop at a malformed one, whose nested objects are not the answer."""
    end_index = 0
    with contextlib.suppress(ValueError, RecursionError):
        while match := _OBJECT_START.search(text, end_index):
            _, end_index = json.JSONDecoder().raw_decode(text, match.start())
            yield text[match.start() : end_index]
