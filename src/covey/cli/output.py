"""Terminal output. Control characters are replaced, so that agents' text cannot inject escape sequences."""

import re
from collections.abc import Iterable, Mapping, Sequence

import click

from covey.cli.invocation import get_invocation

_CONTROL_CHARACTERS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)


def sanitize_text(text: str) -> str:
    return _CONTROL_CHARACTERS.sub("\ufffd", text.replace("\r\n", "\n"))


def print_line(text: str = "") -> None:
    _write_stdout(sanitize_text(text))


def print_warning(text: str) -> None:
    click.echo(f"{click.style('warning', fg='yellow')}: {sanitize_text(text)}", get_invocation().stderr)


def format_error(error: object) -> str:
    return sanitize_text(f"covey error: {error}")


def print_fields(fields: dict[str, str]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print_line(f"{name:<{width}}  {value}")


def print_table(rows: list[list[str]], indent: str = "") -> None:
    columns = [[" ".join(cell.split()) for cell in column] for column in zip(*rows, strict=True)]
    row_format = indent + "  ".join(f"%-{max(map(len, column))}s" for column in columns)
    print_line("\n".join([(row_format % row).rstrip() for row in zip(*columns, strict=True)]))


def print_json(value: object) -> None:
    """Print `value` as one line of JSON. Control characters are escaped, and so preserved."""
    _write_stdout(_encode_json(value))


def print_json_pages(pages: Iterable[Mapping[str, object]] | Iterable[Sequence[object]]) -> None:
    """Print `pages`, at least one, as a single JSON object or array, without holding more than one."""
    closing = separator = b""
    for page in pages:
        encoded = _encode_json(page)
        opening, closing = b"" if closing else encoded[:1], encoded[-1:]
        _write_stdout(opening + separator + encoded[1:-1] if page else opening, ends_line=False)
        separator = b"," if page else separator
    _write_stdout(closing)


def _encode_json(value: object) -> bytes:
    from covey.protocol.canonical_json import encode_compact

    text = encode_compact(value).decode()
    return _CONTROL_CHARACTERS.sub(lambda control: f"\\u{ord(control[0]):04x}", text).encode()


def print_data(text: str) -> None:
    """Print `text` unchanged to a pipe or file, and sanitized to a terminal."""
    if get_invocation().stdout.isatty():
        print_line(text)
    else:
        _write_stdout(text.encode(errors="replace"))


def _write_stdout(content: str | bytes, *, ends_line: bool = True) -> None:
    click.echo(content, get_invocation().stdout, nl=ends_line)
