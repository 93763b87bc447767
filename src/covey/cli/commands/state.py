"""`covey get` and `covey set`."""

import contextlib
import re

import click

from covey.cli.context import create_completer, pass_session, read_stdin_text, strip_model_notes
from covey.cli.output import print_data, print_json, print_json_pages, print_line, print_table
from covey.client.session import Session
from covey.errors import CoveyError
from covey.operations.table import DeleteContext, PullContext, PushContext
from covey.protocol.canonical_json import Json, encode_canonical, parse_json, to_text

_MAX_PREVIEW_LENGTH = 100
_complete_key = create_completer(PullContext(), lambda context: context.values)


@click.command("get")
@click.argument("key", required=False, shell_complete=_complete_key)
@click.option("--prefix", default="", help="List only the keys that start with this.")
@pass_session
def get_value(session: Session, key: str | None, prefix: str, as_json: bool) -> None:
    """Print a shared value, or list them all."""
    if key is not None and (prefix or not key):
        raise click.UsageError("Give a key or --prefix, not both." if key else "The key is empty.")
    if key:
        value = session.call(PullContext(key=key)).values[key]
        if as_json:
            print_json(value)
        else:
            print_data(to_text(value))
        return
    pages = (reply.result.values for reply in session.iter_pages(PullContext(prefix=prefix)))
    if as_json:
        print_json_pages(pages)
    elif rows := [[name, _format_preview(value)] for page in pages for name, value in page.items()]:
        print_table(rows)
    else:
        print_line(f"No key starts with {prefix}." if prefix else "Nothing is shared yet.")


def _format_preview(value: Json) -> str:
    text = to_text(value)
    return text[:_MAX_PREVIEW_LENGTH] + "…" * (len(text) > _MAX_PREVIEW_LENGTH)


@click.command("set")
@click.argument("key", shell_complete=_complete_key)
@click.argument("value", required=False)
@click.option("--text", "is_text", is_flag=True, help="Store the value as text, even if it parses as JSON.")
@click.option("--delete", is_flag=True, help="Delete the key.")
@pass_session
def set_value(
    session: Session, key: str, value: str | None, is_text: bool, delete: bool, as_json: bool
) -> None:
    """Set or delete a shared value.

    A VALUE that parses as JSON, such as 42, true or {"a": 1}, is stored as JSON, and any other as text. `-`
    reads it from stdin.
    """
    if delete == (value is not None):
        raise click.UsageError("Give either a value or --delete.")
    if value is None:
        reply = session.send_request(DeleteContext(key=key))
    else:
        text = _read_stdin_value() if value == "-" else value
        reply = session.send_request(PushContext(key=key, value=text if is_text else parse_value(text)))
    if as_json:
        print_json(strip_model_notes(reply.result))
    else:
        print_line(reply.text)


def _read_stdin_value() -> str:
    """Read stdin, and strip the one line ending that `covey get` appends, so that values round-trip."""
    return re.sub(r"\r?\n\Z", "", read_stdin_text())


def parse_value(text: str) -> Json:
    """Return `text` decoded as JSON if that preserves it, and otherwise unchanged."""
    if re.match(r'\s*[\[{]\s*["{]', text) and not text.lstrip().startswith("{{"):
        try:
            return parse_json(text)
        except ValueError as error:
            raise CoveyError(
                f"The value looks like JSON, but is not: {error}. Correct the JSON, or add --text."
            ) from None
    with contextlib.suppress(ValueError):
        value = parse_json(text)
        # 1.10 and 1234e5 are more likely a version and a commit than numbers, so they stay strings.
        if isinstance(value, dict | list | str) or encode_canonical(value).decode() == text:
            return value
    return text
