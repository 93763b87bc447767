"""Reads the settings of Gemini CLI that Covey's additions to its command would otherwise replace."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from covey.system.app_paths import get_system_config_directory

_COMMENT_OR_STRING = re.compile(r'("(?:\\.|[^"\\])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)


def list_policy_paths(environment: Mapping[str, str], directory: Path) -> list[str]:
    """Return the policies that Gemini CLI loads in `directory` when it is given no --policy."""
    user_directory = _get_user_directory(environment)
    system_directory = get_system_config_directory("gemini-cli", macos_name="GeminiCli")
    system_path = Path(
        environment.get("GEMINI_CLI_SYSTEM_SETTINGS_PATH") or system_directory / "settings.json"
    )
    settings_paths = (
        Path(
            environment.get("GEMINI_CLI_SYSTEM_DEFAULTS_PATH")
            or system_path.with_name("system-defaults.json")
        ),
        user_directory / "settings.json",
        directory / ".gemini" / "settings.json",
        system_path,
    )
    paths = [path for each in settings_paths for path in _read_settings(each).get("policyPaths") or ()]
    return [os.path.expandvars(str(path)) for path in paths] or [str(user_directory / "policies")]


def read_directory_trust(environment: Mapping[str, str], directory: Path) -> bool | None:
    """Return whether the user told Gemini CLI to trust `directory`, or None if no rule covers it."""
    default_path = _get_user_directory(environment) / "trustedFolders.json"
    rules = _read_settings(Path(environment.get("GEMINI_CLI_TRUSTED_FOLDERS_PATH") or default_path))
    for path in sorted(rules, key=len, reverse=True):
        root = Path(path).parent if rules[path] == "TRUST_PARENT" else Path(path)
        if directory.resolve().is_relative_to(root.resolve()):
            return rules[path] in ("TRUST_FOLDER", "TRUST_PARENT")
    return None


def _get_user_directory(environment: Mapping[str, str]) -> Path:
    return Path(environment.get("GEMINI_CLI_HOME") or environment.get("HOME") or Path.home()) / ".gemini"


def _read_settings(path: Path) -> dict[str, Any]:
    """Return {} for a file that is absent or invalid. Gemini CLI reports an invalid one itself."""
    try:
        settings = json.loads(_COMMENT_OR_STRING.sub(r"\1", path.read_text("utf-8-sig")))
    except OSError, ValueError:
        return {}
    return settings if isinstance(settings, dict) else {}
