"""Finds the working directory of an agent in its client's MCP roots."""

import os
from pathlib import Path

import msgspec

from covey.git.checkout import find_checkout
from covey.tools.call_context import Caller


class _Root(msgspec.Struct):
    uri: str


class _RootList(msgspec.Struct):
    roots: list[_Root]


def needs_roots(caller: Caller) -> bool:
    """Return whether the client started its server outside any project, as VS Code does."""
    # A home directory may be a repository of dotfiles.
    is_outside_project = caller.checkout is None or caller.checkout.root == Path.home().resolve()
    return is_outside_project and not caller.is_worker


def apply_roots(caller: Caller, roots_result: object) -> None:
    """Move `caller` to the first root that is in a repository, unless it is in one of those already.

    `roots_result` is the result of `roots/list`. If no root is in a repository, the first one is used.
    """
    try:
        roots = msgspec.convert(roots_result, _RootList).roots
    except ValueError, msgspec.ValidationError:
        return
    directories = [directory for root in roots if (directory := _find_local_directory(root.uri))]
    checkouts = {directory: checkout for directory in directories if (checkout := find_checkout(directory))}
    if directories and caller.checkout not in checkouts.values():
        caller.change_directory(next(iter(checkouts), directories[0]))


def _find_local_directory(uri: str) -> str | None:
    try:
        path = Path.from_uri(uri)
    except ValueError:
        return None
    return str(path) if os.path.isdir(path) else None
