"""Where desktop applications store their settings, and how commands are quoted in them."""

import os
import re
import shlex
import shutil
import sys
from pathlib import Path


def get_app_config_directory() -> Path:
    if sys.platform == "win32":
        return Path(os.environ.get("APPDATA") or Path.home() / "AppData" / "Roaming")
    if sys.platform == "darwin":
        return Path.home() / "Library" / "Application Support"
    return Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")


def get_system_config_directory(name: str, *, macos_name: str) -> Path:
    """Return the directory of an application's settings for all users."""
    if sys.platform == "win32":
        return Path(os.environ.get("PROGRAMDATA") or r"C:\ProgramData") / name
    if sys.platform == "darwin":
        return Path("/Library/Application Support") / macos_name
    return Path("/etc") / name


def find_app_config_file(relative_path: str, package_pattern: str) -> Path:
    """Return the file that an application reads as `relative_path` under `get_app_config_directory`.

    On Windows, an MSIX package whose name matches `package_pattern` has a private copy of that directory.
    It reads a file from the shared one only if it has none of its own.
    """
    shared_path = get_app_config_directory() / relative_path
    if sys.platform == "win32":
        local_directory = Path(os.environ.get("LOCALAPPDATA") or Path.home() / "AppData" / "Local")
        for package in (local_directory / "Packages").glob(package_pattern):
            private_path = package / "LocalCache" / "Roaming" / relative_path
            if private_path.exists() or not shared_path.exists():
                return private_path
    return shared_path


def has_bash() -> bool:
    """Return False on Windows without Git Bash."""
    if sys.platform != "win32" or os.environ.get("CLAUDE_CODE_GIT_BASH_PATH"):
        return True
    git = shutil.which("git")
    return git is not None and any(
        (parent / "bin" / "bash.exe").is_file() for parent in Path(git).parents[:3]
    )


def quote_command(command: list[str], *, prefers_bash: bool) -> str:
    """Quote `command` for a client's shell.

    On Windows that is PowerShell, unless the client `prefers_bash` and Git Bash is installed.
    """
    if sys.platform != "win32":
        return shlex.join(command)
    words = [word.replace("\\", "/") for word in command]
    if prefers_bash and has_bash():
        return shlex.join(words)
    if all(re.fullmatch(r"[\w:/.-]+", word, re.ASCII) for word in words):
        command_line = " ".join(words)
    else:
        # PowerShell also reads the typographic apostrophes as quotes.
        quoted_words = ("'" + re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", word) + "'" for word in words)
        command_line = " ".join(["&", *quoted_words])
    # PowerShell turns every failure into status 1, and Claude Code wakes a session only on status 2.
    return f"{command_line}; exit $LASTEXITCODE" if prefers_bash else command_line


def preserve_owner(path: Path, original_stat: os.stat_result) -> None:
    """Give `path` the owner in `original_stat`. Under sudo, a replaced file would belong to root."""
    if sys.platform != "win32" and os.geteuid() == 0:
        os.chown(path, original_stat.st_uid, original_stat.st_gid)
