"""The process that a command acts for: this one or, inside the node, one that forwarded the command."""

import os
import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TextIO

import msgspec

from covey.client.rpc import ForwardedProcess
from covey.system.streams import get_terminal_columns


class LocalProcessRequired(Exception):
    """A forwarded command must run in its own process instead. It has had no effect."""


class Invocation(msgspec.Struct, kw_only=True):
    """What a command that can be forwarded may know of its process."""

    environment: Mapping[str, str]
    stdout: TextIO
    stderr: TextIO
    terminal_columns: int
    """0 unless stdout is a terminal whose size is known."""
    nonce: str = ""
    """If set, it replaces the random part of a new id."""
    is_repeat: bool = False
    """Whether the command was forwarded first, and the node stopped during it."""
    forwarded_process: ForwardedProcess | None = None
    wait_until_printed: Callable[[], None] = lambda: None


current_invocation: ContextVar[Invocation] = ContextVar("current_invocation")


def get_invocation() -> Invocation:
    return current_invocation.get(None) or describe_own_process()


def describe_own_process() -> Invocation:
    return Invocation(
        environment=os.environ, stdout=sys.stdout, stderr=sys.stderr, terminal_columns=get_terminal_columns()
    )


def require_local_process() -> None:
    """A forwardable command calls this, before any effect, if it is to read a file or stdin, or wait."""
    if get_invocation().forwarded_process:
        raise LocalProcessRequired
