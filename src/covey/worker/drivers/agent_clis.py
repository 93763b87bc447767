"""What the command driver knows about the AI agents' own command-line programs."""

import itertools
import re
from collections.abc import Sequence
from pathlib import PureWindowsPath

_AGENT_NAMES = (
    *("claude", "codex", "gemini", "cursor-agent", "copilot", "opencode", "aider", "goose", "amp", "qwen"),
    *("kiro-cli", "droid", "crush"),
)
_PACKAGE_NAMES = {"claude-code": "claude", "gemini-cli": "gemini", "aider-chat": "aider"}
_SHELLS = ("sh", "bash", "zsh", "cmd")
_LAUNCHERS = ("env", "npx", "pnpx", "bunx", "uvx", "nice", "nohup", "timeout", "caffeinate", *_SHELLS)
_FIRST_WORD = re.compile(r"(?:^|[;&|(\n]\s*)(?:exec\s+)?(?:\w+=\S*\s+)*([^\s;&|]+)")


def detect_agent(command: Sequence[str]) -> str | None:
    """Return the name of the agent that `command` runs, directly or through a launcher such as npx."""
    names = [_get_program_name(command[0])]
    if names[0] in _LAUNCHERS:
        # Only the first word of each shell command counts, not one that merely mentions an agent.
        names += [
            _get_program_name(word)
            for argument in command[1:]
            for word in _FIRST_WORD.findall(argument.strip())
        ]
    return next((name for name in names if name in _AGENT_NAMES), None)


def find_agent_index(command: Sequence[str]) -> int | None:
    """Return the index of the agent's program in `command`, or None if it is absent or a shell runs it."""
    if agent_name := detect_agent(command):
        for index, name in enumerate(map(_get_program_name, command)):
            if name == agent_name:
                return index
            if name in _SHELLS:
                break
    return None


def find_model_option(command: Sequence[str]) -> str:
    """Return the value of the command's own --model. Only Codex and Gemini CLI mean that by -m."""
    flags = ["--model", *(["-m"] if detect_agent(command) in ("codex", "gemini") else [])]
    for word, following in itertools.pairwise([*command[1:], ""]):
        flag, has_value, value = word.partition("=")
        if flag in flags:
            return value if has_value else following
    return ""


def _get_program_name(word: str) -> str:
    name = PureWindowsPath(word).name.lower().partition("@")[0]
    name = re.sub(r"\.(exe|cmd|bat|ps1)$", "", name)
    return _PACKAGE_NAMES.get(name, name)
