"""Decides which files are not sent to a hub, in either direction: caches, and what `.gitignore` matches."""

import functools
import glob
import posixpath
import re
from collections.abc import Sequence
from pathlib import Path

from covey.hubclient.files import IgnoreRules
from covey.protocol.canonical_json import replace_surrogates

IGNORE_FILE = ".gitignore"
BYTECODE_DIRECTORY = "__pycache__"
_CACHE_NAMES = (BYTECODE_DIRECTORY, "node_modules")
_CACHE_MARKERS = ("CACHEDIR.TAG", "pyvenv.cfg")
_TRAILING_SPACES = re.compile(r"(?<!\\) +$")
_ESCAPE_OR_NEGATED_SET = re.compile(r"\\(.)|\[\^")
_CHARACTER_CLASSES = {
    "alnum": "a-zA-Z0-9",
    "alpha": "a-zA-Z",
    "blank": " \t",
    "digit": "0-9",
    "lower": "a-z",
    "print": " -~",
    "space": " \t",
    "upper": "A-Z",
    "xdigit": "0-9a-fA-F",
}


def is_cache_directory(path: Path) -> bool:
    """Return whether a tool generated the directory `path`, and can generate it again."""
    return path.name in _CACHE_NAMES or any((path / marker).is_file() for marker in _CACHE_MARKERS)


def read_ignore_file(
    path: Path, directory: str, prefix: str = "", *, ignore_case: bool = False
) -> list[IgnoreRules]:
    """Return the rules in the file `path`, as a list that is empty if there are none."""
    if not path.is_file():
        return []
    lines = replace_surrogates(path.read_text("utf-8-sig", "surrogateescape")).split("\n")
    patterns = [line for line in lines if line.strip() and not line.startswith("#")]
    rules = IgnoreRules(patterns, replace_surrogates(directory), replace_surrogates(prefix), ignore_case)
    return [rules] if patterns else []


def is_ignored(name: str, rule_sets: Sequence[IgnoreRules], *, is_directory: bool) -> bool:
    """Return whether `rule_sets`, by increasing precedence, ignore the entry `name` itself.

    As in git, the caller must not enter an ignored directory.
    """
    name = replace_surrogates(name)
    for rules in reversed(rule_sets):
        if rules.directory and not name.startswith(f"{rules.directory}/"):
            continue
        path = posixpath.join(rules.prefix, name.removeprefix(rules.directory).lstrip("/"))
        for pattern in reversed(rules.patterns):
            if matches_pattern(pattern, path, is_directory=is_directory, ignore_case=rules.ignore_case):
                return not pattern.startswith("!")
    return False


def matches_pattern(pattern: str, path: str, *, is_directory: bool, ignore_case: bool) -> bool:
    """Return whether `pattern` matches the entry `path` itself, and not only a directory that contains it."""
    expression = _compile_pattern(pattern, is_directory, ignore_case)
    return bool(expression and expression.match(path))


@functools.lru_cache(maxsize=8192)
def _compile_pattern(pattern: str, is_directory: bool, ignore_case: bool) -> re.Pattern[str] | None:
    body = _TRAILING_SPACES.sub("", pattern.removeprefix("!"))
    if body.endswith("/") and not is_directory:
        return None
    body = body.removesuffix("/")
    body = body.removeprefix("/") if "/" in body else f"**/{body}"
    for name, characters in _CHARACTER_CLASSES.items():
        body = body.replace(f"[:{name}:]", characters)
    body = _ESCAPE_OR_NEGATED_SET.sub(lambda match: glob.escape(match[1]) if match[1] else "[!", body)
    expression = glob.translate(body, recursive=True, include_hidden=True, seps="/")
    return re.compile(expression, re.IGNORECASE if ignore_case else re.NOFLAG)
