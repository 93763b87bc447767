"""JSON as ECMAScript reads and writes it, so that signatures and digests match a JavaScript peer's."""

import hashlib
import json
import math
import re
from decimal import Decimal
from typing import Any, NoReturn

import msgspec

Json = Any

MAX_EXACT_INTEGER = 2**53

_encode_json = msgspec.json.Encoder().encode
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
# Numbers that msgspec formats differently from ECMAScript. A false match inside a string only selects the
# slow path.
_NONCANONICAL_NUMBER = re.compile(rb"[:,\[]-?\d++(?:(?<=\d{16})|\.0[,\]}]|(?:\.\d++)?e)")
_ASTRAL = re.compile(rb"[\xf0-\xf4]")
_ABOVE_SURROGATES = re.compile(rb"[\xee\xef]")
_ASTRAL_CHARACTER = re.compile("[\U00010000-\U0010ffff]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(text: bytes | str) -> Json:
    """Parse JSON `text`, reading `4.0` as an integer. Raise ValueError if it is not JSON."""
    try:
        try:
            return _decode_json(text)
        except msgspec.DecodeError, UnicodeError:
            # JavaScript accepts lone surrogates and overflowing numbers, but msgspec does not.
            source = text if isinstance(text, str) else text.decode(errors="replace")
            return json.loads(
                source, parse_int=_parse_number, parse_float=_parse_number, parse_constant=_reject_constant
            )
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def parse_json_as[Typed](text: bytes, target_type: type[Typed]) -> Typed:
    """Decode output of `encode_canonical` or `encode_compact` as `target_type`."""
    try:
        return msgspec.json.decode(text, type=target_type)
    except msgspec.DecodeError:
        return msgspec.convert(parse_json(text), target_type)


def encode_canonical(value: Json) -> bytes:
    """Return the canonical UTF-8 JSON of `value`: compact, keys in UTF-16 order, numbers as ECMAScript prints
    them.
    """
    if type(value) in (int, float):
        return _format_number(value).encode()
    try:
        text = _encode_sorted(value)
    except UnicodeEncodeError:
        return _encode_exact(value).encode()
    keys_may_be_misordered = not text.isascii() and _ASTRAL.search(text) and _ABOVE_SURROGATES.search(text)
    return (
        _encode_exact(value).encode() if keys_may_be_misordered or _NONCANONICAL_NUMBER.search(text) else text
    )


def encode_compact(value: Json) -> bytes:
    """Return compact JSON for display rather than signing: keys keep their order."""
    try:
        return _encode_json(value)
    except UnicodeEncodeError:
        return encode_canonical(value)


def get_utf16_sort_key(text: str) -> str:
    """Return a sort key that orders strings as JavaScript does: one character for each UTF-16 unit."""
    return text if text.isascii() else _ASTRAL_CHARACTER.sub(_to_surrogate_pair, text)


def count_utf16_units(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-16-be", "surrogatepass")) // 2


def truncate_utf16(text: str, length: int) -> str:
    """Return the longest prefix of `text`, of at most `length` UTF-16 units, that splits no character."""
    if text.isascii():
        return text[:length]
    units = text[: length + 1].encode("utf-16-be", "surrogatepass")
    prefix = units[: 2 * length].decode("utf-16-be", "surrogatepass")
    return prefix if text.startswith(prefix) else prefix[:-1]


def get_wire_size(text: bytes) -> int:
    """Return the length of UTF-8 `text` in UTF-16 units, in which every wire limit is measured."""
    return len(text) if text.isascii() else count_utf16_units(text.decode(errors="replace"))


def replace_surrogates(text: str) -> str:
    """Replace each lone surrogate in `text` with U+FFFD, so that it can be encoded as UTF-8."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def to_text(value: Json) -> str:
    """Return a string unchanged, and any other `value` as JSON."""
    return replace_surrogates(value) if isinstance(value, str) else encode_canonical(value).decode()


def compute_short_hash(data: bytes) -> str:
    """Return the first 16 hex digits of the SHA-256 of `data`."""
    return hashlib.sha256(data).hexdigest()[:16]


def _parse_number(digits: str) -> int | float:
    number = float(digits)
    return int(number) if number.is_integer() and abs(number) <= MAX_EXACT_INTEGER else number


_decode_json = msgspec.json.Decoder(float_hook=_parse_number).decode


def _to_surrogate_pair(match: re.Match[str]) -> str:
    high, low = divmod(ord(match[0]) - 0x10000, 0x400)
    return chr(0xD800 + high) + chr(0xDC00 + low)


def _reject_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")


def _encode_exact(value: Json) -> str:
    if isinstance(value, str):
        quoted = json.dumps(value, ensure_ascii=False)
        return _SURROGATE.sub(lambda match: f"\\u{ord(match[0]):04x}", quoted)
    if isinstance(value, dict):
        keys = sorted(value, key=get_utf16_sort_key)
        return "{" + ",".join(f"{_encode_exact(key)}:{_encode_exact(value[key])}" for key in keys) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_encode_exact, value)) + "]"
    if isinstance(value, msgspec.Struct):
        return _encode_exact(msgspec.to_builtins(value))
    return json.dumps(value) if value is None or isinstance(value, bool) else _format_number(value)


def _format_number(value: int | float) -> str:
    if isinstance(value, int) and abs(value) <= MAX_EXACT_INTEGER:
        return str(value)
    # Converting through Decimal overflows to infinity, whereas float(int) raises.
    double = float(Decimal(value))
    if not math.isfinite(double):
        return "null"
    if double == 0:
        return "0"
    shortest = Decimal(repr(double)).normalize()
    return format(shortest, "f" if 1e-6 <= abs(double) < 1e21 else "e")
