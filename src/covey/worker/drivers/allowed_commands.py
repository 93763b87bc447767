"""Derives the shell commands that an agent may run from the project's commands."""

import re

import msgspec

_SIMPLE_COMMAND = re.compile(
    r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|\$\([^()]*\)|`[^`]*`|[<>]&|[^;&|()\n'"\\])+""", re.DOTALL
)
_LITERAL_CHARACTER = r"[\w ./:=@%+,\[\]-]"
_LITERAL_COMMAND = re.compile(
    rf"""[\w./][\w./@+-]*(?: (?:{_LITERAL_CHARACTER}|'{_LITERAL_CHARACTER}*'|"{_LITERAL_CHARACTER}*")+)?"""
)
"""It has no assignment, expansion, glob or redirection, which the clients' rules refuse or misread."""
_SHELL_SYNTAX = re.compile(
    r"(?:\.|source|cd|export|set|eval|exec|if|then|elif|else|fi|for|while|until|do|done|case|esac"
    r"|env|nice|nohup|sudo|time|timeout|xargs|\S*sh -\w*c)(?: |$)"
)
"""Builtins, reserved words and wrappers, for which the clients match something other than the text."""
_GENERAL_PURPOSE_PROGRAMS = frozenset(
    {
        "cat",
        "chmod",
        "chown",
        "cp",
        "curl",
        "echo",
        "find",
        "git",
        "kill",
        "ln",
        "mkdir",
        "mv",
        "printf",
        "rm",
    }
    | {"rsync", "sed", "ssh", "tee", "touch", "wget"}
)
"""With more arguments these would do something other than test, as in `rm -rf build OTHER`."""
_INTERPRETERS = re.compile(r"(?:\S*/)?(?:(?:ba|da|z)?sh|python[\d.]*|node|perl|ruby)(?: -\w*)*")
"""An interpreter that is given no script, as after a pipe, would accept any program."""


class AllowedCommand(msgspec.Struct, frozen=True):
    """A command that an agent may run: exactly, or with `accepts_arguments` also with more arguments."""

    text: str
    accepts_arguments: bool = False


def list_allowed_commands(project_commands: tuple[str, ...], check_command: str) -> list[AllowedCommand]:
    """Return the literal simple commands in `project_commands`. Only the check's accept more arguments."""
    allowed: dict[str, bool] = {}
    for command in project_commands:
        if is_literal_chain(command):
            allowed.setdefault(command.strip(), False)
        for part in filter(_is_literal, map(str.strip, _SIMPLE_COMMAND.findall(command))):
            if not _INTERPRETERS.fullmatch(part):
                is_test = command == check_command and part.split()[0] not in _GENERAL_PURPOSE_PROGRAMS
                allowed[part] = allowed.get(part, False) or is_test
    return [AllowedCommand(*item) for item in allowed.items()]


def is_literal_chain(command: str) -> bool:
    """Return whether `command` is only literal simple commands joined by `&&`."""
    return all(_is_literal(part.strip()) for part in command.split("&&"))


def _is_literal(command: str) -> bool:
    return _LITERAL_COMMAND.fullmatch(command) is not None and not _SHELL_SYNTAX.match(command)
