"""Selects the files that `covey swarm --file` sends to the hub."""

import os
import posixpath
import subprocess
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.git.checkout import find_checkout
from covey.git.command import run_standalone_git
from covey.hub_connector.files import read_attachments
from covey.hub_connector.ignore_rules import (
    IGNORE_FILE,
    is_cache_directory,
    is_ignored,
    matches_pattern,
    read_ignore_file,
)
from covey.hubclient.files import Attachment, IgnoreRules
from covey.protocol.labels import format_names

_GIT_TIMEOUT_SECONDS = 10
_MAX_DISPLAYED_NAMES = 20


class FileSelection(Struct):
    """The files to send, the entries that were skipped, and the rules that apply to agents' new files."""

    attachments: list[Attachment] = []
    skipped_names: list[str] = []
    ignore_rules: list[IgnoreRules] = []


def select_files(paths: Sequence[Path]) -> FileSelection:
    """Read `paths`. Each is named relative to the current directory or, if outside it, to its own parent.

    In a directory, hidden files, symlinks, caches and the files that git would ignore are skipped.
    """
    selection = FileSelection()
    paths_by_name: dict[str, Path] = {}
    for argument in paths:
        absolute_path = Path(os.path.abspath(argument))
        base = Path.cwd() if absolute_path.is_relative_to(Path.cwd()) else absolute_path.parent
        for name, path in _list_files(absolute_path, _get_relative_name(absolute_path, base), selection):
            if not paths_by_name.setdefault(name, path).samefile(path):
                raise CoveyError(
                    f"{paths_by_name[name]} and {path} would both be named {name}.",
                    code="invalid_argument",
                    hint="Rename one.",
                )
    selection.attachments = read_attachments(paths_by_name)
    selection.skipped_names = [name for name in selection.skipped_names if name not in paths_by_name]
    return selection


def describe_selection(selection: FileSelection, *, is_complete: bool = False) -> str:
    """Return what is sent and what is skipped. With `is_complete`, every name is listed, one on each line."""
    names = [attachment.filename for attachment in selection.attachments]
    if is_complete:
        lines = [*(f"send  {name}" for name in names), *(f"skip  {name}" for name in selection.skipped_names)]
        return "\n".join(lines)
    groups = {"Attaching": names, "Skipping": selection.skipped_names}
    return "\n".join(f"{verb} {_summarise_names(group)}" for verb, group in groups.items() if group)


def _summarise_names(names: Sequence[str]) -> str:
    """Join `names`, with the deepest directories collapsed to counts until the list is short."""
    labels = list(names)
    for depth in range(max(name.count("/") for name in names), 0, -1):
        if len(labels) <= _MAX_DISPLAYED_NAMES:
            break
        groups = {name: "/".join(name.split("/")[:depth]) for name in names}
        counts = Counter(groups.values())
        labels = list(
            dict.fromkeys(
                f"{group}/ ({counts[group]:,} files)" if counts[group] > 1 else name
                for name, group in groups.items()
            )
        )
    return format_names(labels, _MAX_DISPLAYED_NAMES)


def _list_files(path: Path, name: str, selection: FileSelection) -> list[tuple[str, Path]]:
    if not path.is_dir():
        return [(name, path)]
    directory = path.resolve()
    ignore_case = _read_git_setting(directory, "core.ignoreCase", "bool") == "true"
    inherited_rules = _read_inherited_rules(directory, name, ignore_case=ignore_case)
    selection.ignore_rules += inherited_rules
    if files := list(_iter_files(directory, name, inherited_rules, selection, ignore_case=ignore_case)):
        return files
    raise CoveyError(
        f"{path} has no files other than hidden files, ignored files and symlinks.",
        code="invalid_argument",
        hint="Name each file to send with --file.",
    )


def _iter_files(
    directory: Path, name: str, rule_sets: list[IgnoreRules], selection: FileSelection, *, ignore_case: bool
) -> Iterator[tuple[str, Path]]:
    own_rules = read_ignore_file(directory / IGNORE_FILE, name, ignore_case=ignore_case)
    if (directory / ".git").exists():
        own_rules[:0] = _read_repository_rules(directory, name, "", ignore_case=ignore_case)
    selection.ignore_rules += own_rules
    rule_sets = rule_sets + own_rules
    for path in sorted(directory.iterdir()):
        entry_name, is_directory = posixpath.join(name, path.name), path.is_dir()
        if (
            path.name.startswith(".")
            or path.is_symlink()
            or not (path.is_file() or (is_directory and not is_cache_directory(path)))
            or is_ignored(entry_name, rule_sets, is_directory=is_directory)
        ):
            selection.skipped_names.append(entry_name + "/" * is_directory)
        elif is_directory:
            yield from _iter_files(path, entry_name, rule_sets, selection, ignore_case=ignore_case)
        else:
            yield entry_name, path


def _read_inherited_rules(directory: Path, name: str, *, ignore_case: bool) -> list[IgnoreRules]:
    """Return the rules that apply to `directory` from the user's settings and the directories above it."""
    checkout, current_directory = find_checkout(directory), Path.cwd().resolve()
    if checkout and checkout.root == directory:
        return []
    # An exported tree has no repository, but its ignore files still say what is private.
    outermost = current_directory if directory.is_relative_to(current_directory) else directory
    root = checkout.root if checkout else outermost
    rule_sets = _read_repository_rules(
        root, name, _get_relative_name(directory, root), ignore_case=ignore_case
    )
    for parent in (parent for parent in reversed(directory.parents) if parent.is_relative_to(root)):
        prefix = _get_relative_name(directory, parent)
        rule_sets += read_ignore_file(parent / IGNORE_FILE, name, prefix, ignore_case=ignore_case)
    return _exempt_named_directory(rule_sets)


def _exempt_named_directory(rule_sets: list[IgnoreRules]) -> list[IgnoreRules]:
    """If the rules ignore the directory that the user named, drop the patterns that do so, such as `*`."""

    def matches_directory(rules: IgnoreRules, pattern: str) -> bool:
        return matches_pattern(pattern, rules.prefix, is_directory=True, ignore_case=rules.ignore_case)

    matches = [
        pattern
        for rules in rule_sets
        for pattern in rules.patterns
        if rules.prefix and matches_directory(rules, pattern)
    ]
    if not matches or matches[-1].startswith("!"):
        return rule_sets
    return [
        replace(rules, patterns=[each for each in rules.patterns if not matches_directory(rules, each)])
        for rules in rule_sets
    ]


def _read_repository_rules(root: Path, name: str, prefix: str, *, ignore_case: bool) -> list[IgnoreRules]:
    """Return the user's global rules and, if `root` is a checkout, those of its `info/exclude`."""
    default_path = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git", "ignore")
    paths = [root / (_read_git_setting(root, "core.excludesFile", "path") or default_path)]
    if checkout := find_checkout(root):
        paths.append(checkout.repository / "info" / "exclude")
    return [
        rules for path in paths for rules in read_ignore_file(path, name, prefix, ignore_case=ignore_case)
    ]


def _read_git_setting(directory: Path, key: str, value_type: str) -> str:
    """Return "" if `key` is not set, or git is not installed."""
    try:
        arguments = "config", f"--type={value_type}", "--get", key
        output = run_standalone_git(directory, *arguments, timeout_seconds=_GIT_TIMEOUT_SECONDS).stdout
    except FileNotFoundError:
        return ""
    except subprocess.TimeoutExpired:
        raise CoveyError(f"git config {key} timed out, so the ignore rules are unknown.") from None
    return os.fsdecode(output).rstrip("\r\n")


def _get_relative_name(path: Path, base: Path) -> str:
    return "/".join(path.relative_to(base).parts)
