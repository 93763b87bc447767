"""Shared support for commands that act as a seat: the session, input parsing and shell completion."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click

from covey.cli.invocation import get_invocation, require_local_process
from covey.client.pagination import LIST_PAGE_BYTES, is_paginated, iter_pages
from covey.client.session import Session, is_under_worker
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations.base import Operation
from covey.operations.results import Result
from covey.operations.table import USER_SEAT


def pass_session(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add --as and --json to `command`, which receives a `Session` and the `as_json` keyword."""

    @click.option(
        "--as", "seat", metavar="NAME", help=f"Act as this seat. Default: $COVEY_AGENT, or {USER_SEAT}."
    )
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @functools.wraps(command)
    def run_with_session(seat: str | None, **options: Any) -> Any:
        with contextlib.closing(_create_session(seat)) as session:
            return command(session, **options)

    return run_with_session


def _create_session(seat: str | None) -> Session:
    invocation = get_invocation()
    process, is_worker = invocation.forwarded_process, is_under_worker(invocation.environment)
    return Session(
        process.state_directory if process else StateDirectory.from_environment(),
        seat or invocation.environment.get("COVEY_AGENT") or USER_SEAT,
        is_user=not is_worker,
        is_worker=is_worker,
        is_command=True,
        working_directory=process.working_directory if process else None,
        forwarded_process=process,
        is_repeat=invocation.is_repeat,
    )


def require_user(action: str) -> None:
    """Raise CoveyError, naming `action`, if `covey work` started this process."""
    if is_under_worker(get_invocation().environment):
        raise CoveyError(
            f"Only the user can {action}, and this command was started by `covey work`.", code="user_required"
        )


def strip_model_notes(result: Result) -> Result:
    """Clear the fields of `result` that only guide a model."""
    result.note = result.note_on_content = result.unread = ""
    return result


def read_text_argument(argument: str) -> str:
    """Return `argument`, or standard input if it is "-"."""
    return read_stdin_text().rstrip("\r\n") if argument == "-" else argument


def read_stdin_text() -> str:
    """Return standard input, decoded as UTF-8 without its byte order mark."""
    require_local_process()
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        message = f"Standard input is not UTF-8 text (at byte {error.start:,})."
        raise CoveyError(message, code="invalid_encoding", hint="Save it as UTF-8.") from None


def split_option_values(values: Iterable[str]) -> list[str] | None:
    """Return the items of an option that may be repeated or comma-separated, or None if there are none."""
    return [item.strip() for value in values for item in value.split(",") if item.strip()] or None


def create_completer(
    operation: Operation[Any], get_names: Callable[[Any], Iterable[str]]
) -> Callable[[click.Context, click.Parameter, str], list[str]]:
    """Return a completion callback that applies `get_names` to the result of `operation`.

    It never starts a node or prints an error.
    """

    def complete(context: click.Context, _parameter: click.Parameter, prefix: str) -> list[str]:
        with contextlib.suppress(CoveyError, OSError):
            state_directory = StateDirectory.from_environment(context.find_root().params.get("space"))
            with contextlib.closing(Session(state_directory, USER_SEAT)) as session:
                client = session.connect(start_node=False)
                max_list_bytes = LIST_PAGE_BYTES if is_paginated(operation) else None
                pages = iter_pages(lambda call: client.send_request(call, 2, max_list_bytes), operation)
                return [name for page in pages for name in get_names(page.result) if name.startswith(prefix)]
        return []

    return complete
