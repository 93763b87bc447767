"""Compares canonical JSON with the output of Node.js."""

import json
import random
import struct
import subprocess

import pytest

from covey.protocol.canonical_json import (
    count_utf16_units,
    encode_canonical,
    encode_compact,
    get_utf16_sort_key,
    get_wire_size,
    parse_json,
    truncate_utf16,
)
from tests.support.programs import require_program

STRING_FRAGMENTS = [
    "a",
    "1",
    "e",
    ":",
    ",",
    ".0]",
    '"',
    "\\",
    "\0",
    "\n",
    "\x7f",
    "é",
    "\u2028",
    "\ue000",
    "\U0001f600",
    "\ud83d",
]
NUMBERS = [
    "-0",
    "-0.0",
    "4.0",
    "1E2",
    "1e21",
    "1e-7",
    "0.000001",
    "1e400",
    "1e-400",
    "9007199254740993",
    "1" + "0" * 400,
]

JAVASCRIPT_ENCODER = """
const text = (v) => Array.isArray(v) ? `[${v.map(text)}]`
  : v && typeof v === "object" ? `{${Object.keys(v).sort().map((k) => `${text(k)}:${text(v[k])}`)}}`
  : JSON.stringify(v);
for (const line of require("fs").readFileSync(0, "utf8").split("\\n")) console.log(text(JSON.parse(line)));
"""


def generate_text(rng):
    return "".join(rng.choices(STRING_FRAGMENTS, k=rng.randrange(4)))


def generate_json(rng, depth=2):
    kind, count = rng.randrange(8 if depth else 5), range(rng.randrange(4))
    if kind == 0:
        return rng.choice([*NUMBERS, "null", "true"])
    if kind == 1:
        (double,) = struct.unpack("d", rng.randbytes(8))
        return repr(double).replace("nan", "0")
    if kind == 2:
        integer = rng.randrange(-(10 ** rng.randrange(1, 24)), 999)
        return str(integer) + rng.choice(["", ".5", "e-9", "e3"])
    if kind < 5:
        return json.dumps(generate_text(rng))
    if kind == 5:
        return "[" + ", ".join(generate_json(rng, depth - 1) for _ in count) + "]"
    return (
        "{"
        + ",".join(f"{json.dumps(generate_text(rng))}:{generate_json(rng, depth - 1)}" for _ in count)
        + "}"
    )


def generate_documents():
    return [generate_json(random.Random(seed)) for seed in range(3000)]


def test_encoding_matches_javascript():
    texts = generate_documents()
    node_result = subprocess.run(
        [require_program("node"), "-e", JAVASCRIPT_ENCODER],
        input="\n".join(texts).encode(),
        capture_output=True,
        check=True,
        timeout=60,
    )
    assert [encode_canonical(parse_json(text)) for text in texts] == node_result.stdout.split(b"\n")[:-1]


def test_encoding_round_trips():
    for text in generate_documents():
        encoded = encode_canonical(parse_json(text))
        assert (
            encode_canonical(parse_json(encoded))
            == encode_canonical(parse_json(encode_compact(parse_json(text))))
            == encoded
        )


def test_length_order_and_truncation_use_utf16_units():
    def encode_utf16(text):
        return text.encode("utf-16-be", "surrogatepass")

    texts = [generate_text(random.Random(seed)) for seed in range(500)]
    assert sorted(texts, key=get_utf16_sort_key) == sorted(texts, key=encode_utf16)
    for text in texts:
        assert count_utf16_units(text) == len(encode_utf16(text)) // 2
        prefixes = [text[:end] for end in range(len(text) + 1)]
        assert truncate_utf16(text, 2) == max((p for p in prefixes if len(encode_utf16(p)) <= 4), key=len)
    assert get_wire_size("aé\U0001f600".encode()) == 4


@pytest.mark.parametrize(
    "text",
    ["", "NaN", "[Infinity]", "{'a':1}", "[1,]", "01", "\ufeff1", "[" * 100_000],
    ids=lambda text: text[:12],
)
def test_invalid_json_is_rejected(text):
    with pytest.raises(ValueError, match=r"."):
        parse_json(text.encode())
