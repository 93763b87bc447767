"""Normalizes the paths that an agent passes into patterns relative to the repository root."""

import os
import posixpath
import re
from collections.abc import Iterable
from pathlib import Path

from covey.errors import CoveyError
from covey.git.checkout import Checkout, find_checkout
from covey.node.tasks.models import MAX_FILES
from covey.protocol.globs import is_glob
from covey.protocol.labels import to_single_line

_MAX_PATH_LENGTH = 500
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")


def normalize_paths(
    paths: Iterable[str], checkout: Checkout | None, working_directory: str
) -> tuple[str, ...]:
    """Return `paths` as patterns relative to the root of `checkout`, or else to `working_directory`."""
    root = checkout.root if checkout else Path(os.path.realpath(working_directory))
    patterns: dict[str, None] = {}
    pending = list(paths)[::-1]
    while pending and len(patterns) + len(pending) <= MAX_FILES:
        raw_path = pending.pop().strip().strip("\"'`")
        if (
            len(raw_path) > _MAX_PATH_LENGTH
            or not raw_path
            or to_single_line(raw_path) != " ".join(raw_path.split())
        ):
            raise CoveyError(
                f"{raw_path[:80]!r} is not a usable path.",
                code="invalid_argument",
                hint=f"Give 1 to {_MAX_PATH_LENGTH} printable characters.",
            )
        if braces := _BRACES.search(raw_path):
            pending += [
                raw_path[: braces.start()] + alternative + raw_path[braces.end() :]
                for alternative in braces[1].split(",")[::-1]
            ]
        else:
            patterns[_normalize_path(raw_path, root, checkout)] = None
    if pending:
        raise CoveyError(
            f"That is over {MAX_FILES} paths.",
            code="limit_exceeded",
            hint="Name their directory, or use a glob such as src/**/*.py.",
            details={"limit": MAX_FILES},
        )
    return tuple(patterns)


def _normalize_path(raw_path: str, root: Path, checkout: Checkout | None) -> str:
    relative = _make_relative(Path(raw_path), root, checkout) if os.path.isabs(raw_path) else raw_path
    pattern = posixpath.normpath(relative.replace("\\", "/"))
    if pattern.split("/")[0] in ("..", "") or re.match(r"[A-Za-z]:/", pattern):
        raise CoveyError(
            f'"{raw_path}" is outside {root}.',
            code="invalid_argument",
            hint="Give paths relative to that directory.",
        )
    if pattern == ".":
        return "**"
    name = posixpath.basename(pattern)
    is_new_directory = not (root / pattern).exists() and "." not in name
    is_directory = raw_path.endswith(("/", "\\")) or (
        not is_glob(name) and ((root / pattern).is_dir() or is_new_directory)
    )
    return f"{pattern}/**" if name != "**" and (is_directory or name == "*") else pattern


def _make_relative(path: Path, root: Path, checkout: Checkout | None) -> str:
    """Return `path` relative to the innermost worktree of the repository that contains it. Worktrees are
    often nested.
    """
    enclosing_checkout = find_checkout(path)
    base = (
        enclosing_checkout.root
        # On macOS, the two paths may differ in case.
        if enclosing_checkout
        and checkout
        and _is_same_directory(enclosing_checkout.repository, checkout.repository)
        else root
    )
    real_path = Path(os.path.realpath(path))
    return real_path.relative_to(base).as_posix() if real_path.is_relative_to(base) else ".."


def _is_same_directory(first: Path, second: Path) -> bool:
    return first.exists() and second.exists() and first.samefile(second)
