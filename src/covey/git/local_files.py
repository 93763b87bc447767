"""Finds the untracked files of the user's checkout that a worktree needs in order to behave like it."""

import os
from collections.abc import Sequence
from pathlib import Path

from covey.git.repository import Repository

INCLUDE_FILE = ".worktreeinclude"

_CLIENT_SETTINGS = (
    *(".mcp.json", ".claude/settings.json", ".claude/settings.local.json", "CLAUDE.md", "CLAUDE.local.md"),
    *(".codex/config.toml", ".codex/hooks.json", "AGENTS.md", "AGENTS.override.md"),
    *(".gemini/settings.json", "GEMINI.md", ".cursor/mcp.json", ".cursor/hooks.json", ".vscode/mcp.json"),
)
_DEPENDENCY_DIRECTORIES = ("node_modules", ".venv")


def list_requested_files(repository: Repository, patterns: Sequence[str]) -> list[str]:
    """Return the untracked files that match `patterns` or `.worktreeinclude`, in gitignore syntax."""
    options = [f"--exclude={pattern}" for pattern in patterns]
    include_file = repository.root / INCLUDE_FILE
    requested_text = " ".join(patterns)
    if include_file.is_file():
        options.append(f"--exclude-from={include_file}")
        requested_text += include_file.read_text("utf-8-sig", "replace")
    if not options:
        return []
    # A pattern such as `.env` is not meant to match inside installed packages.
    skipped = [
        f":(exclude,glob)**/{name}/**" for name in _DEPENDENCY_DIRECTORIES if name not in requested_text
    ]
    paths = repository.git.list_entries(
        "ls-files", "-z", "--others", "--ignored", *options, "--", ".", *skipped
    )
    return [path for path in paths if not path.endswith("/")]


def list_tool_settings(repository: Repository) -> list[str]:
    """Return the untracked git hooks and agent clients' project settings."""
    paths = [path for path in _CLIENT_SETTINGS if (repository.root / path).is_file()]
    # git resolves a relative hooks directory in each worktree separately.
    # Without `run_hooks`, the answer would be the value with which Covey disables them.
    hooks_path = repository.git.query("config", "--type=path", "core.hooksPath", run_hooks=True)
    if hooks_path and not os.path.isabs(hooks_path) and ".." not in Path(hooks_path).parts:
        paths.append(hooks_path)
    if not paths:
        return []
    pathspecs = [f":(literal){path}" for path in paths]
    return repository.git.list_entries("ls-files", "-z", "--others", "--", *pathspecs)


def read_user_excludes(repository: Repository) -> bytes:
    """Return the content of the user's global gitignore file."""
    config_home = os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config"
    path = repository.git.query("config", "--type=path", "core.excludesFile")
    try:
        return (repository.root / (path or Path(config_home, "git", "ignore"))).read_bytes()
    except OSError:
        return b""
