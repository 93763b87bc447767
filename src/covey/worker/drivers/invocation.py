"""Adds to the command of Claude Code, Codex or Gemini CLI what it needs to work and to be observed."""

import contextlib
import json
import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

from covey.system.process_runner import build_shell_command
from covey.worker.drivers.agent_clis import detect_agent, find_agent_index
from covey.worker.drivers.allowed_commands import AllowedCommand, is_literal_chain, list_allowed_commands
from covey.worker.drivers.base import Turn
from covey.worker.drivers.gemini_settings import list_policy_paths, read_directory_trust


class Invocation(msgspec.Struct):
    """The process that runs one turn."""

    command: list[str]
    environment: dict[str, str]
    prompt: str


@contextlib.contextmanager
def prepare_invocation(command: Sequence[str], turn: Turn) -> Iterator[Invocation]:
    """Yield how to run `command` for `turn`. The files that it refers to are removed afterwards."""
    invocation = Invocation(list(command), dict(turn.environment), turn.prompt)
    agent_name, agent_index = detect_agent(command), find_agent_index(command)
    if agent_name == "gemini" and should_trust_directory(turn):
        invocation.environment.setdefault("GEMINI_CLI_TRUST_WORKSPACE", "true")
    if agent_index is None:
        yield invocation
        return
    arguments = invocation.command[agent_index + 1 :]
    separator_index = _find_option(arguments, "--", default=len(arguments))
    options, operands = arguments[:separator_index], arguments[separator_index:]
    with tempfile.TemporaryDirectory(prefix="covey-turn-", ignore_cleanup_errors=True) as name:
        directory = Path(name)
        match agent_name:
            case "claude":
                options += _build_claude_stream_options(options, turn)
                options += _build_claude_options(turn, _prepare_allowed_commands(turn, invocation, directory))
            case "codex":
                options = _extend_codex_options(options, turn)
            case "gemini":
                allowed_commands = _prepare_allowed_commands(turn, invocation, directory)
                options += _build_gemini_options(options, turn, allowed_commands, directory)
        invocation.command[agent_index + 1 :] = options + operands
        yield invocation


def _build_claude_options(turn: Turn, allowed_commands: Sequence[AllowedCommand]) -> list[str]:
    patterns = [allowed.text for allowed in allowed_commands]
    patterns += [f"{allowed.text} *" for allowed in allowed_commands if allowed.accepts_arguments]
    return [
        *(f"--allowedTools=Bash({pattern})" for pattern in patterns),
        *(f"--add-dir={path}" for path in turn.extra_directories),
    ]


def _build_claude_stream_options(user_options: Sequence[str], turn: Turn) -> list[str]:
    if _find_option(user_options, "-p", "--print") < 0:
        return []
    options = []
    if _find_option(user_options, "--output-format") < 0:
        options += ["--output-format=stream-json", "--verbose"]
    # It reports its cost only when it ends, so only it can stop at a limit in time.
    if turn.max_cost_usd and _find_option(user_options, "--max-budget-usd") < 0:
        options.append(f"--max-budget-usd={max(turn.max_cost_usd, 1e-9):.9f}")
    return options


def _extend_codex_options(user_options: Sequence[str], turn: Turn) -> list[str]:
    # Codex takes the last --config for a key, so Covey's goes just before the user's.
    index = _find_option(user_options, "-c", "--config", default=len(user_options))
    needs_json = _find_option(user_options, "exec", "e") >= 0 > _find_option(user_options, "--json")
    return [
        *user_options[:index],
        # A login shell may reset PATH, which would deactivate the worktree's .venv.
        "--config=allow_login_shell=false",
        *user_options[index:],
        *["--json"] * needs_json,
        *(f"--add-dir={path}" for path in turn.extra_directories),
    ]


def _build_gemini_options(
    user_options: Sequence[str],
    turn: Turn,
    allowed_commands: Sequence[AllowedCommand],
    temporary_directory: Path,
) -> list[str]:
    options = [f"--include-directories={path}" for path in turn.extra_directories]
    if _find_option(user_options, "-o", "--output-format") < 0:
        options.append("--output-format=stream-json")
    if allowed_commands:
        policy_path = temporary_directory / "policy.toml"
        policy = {"rule": [_build_gemini_rule(allowed) for allowed in allowed_commands]}
        import tomlkit

        policy_path.write_text(tomlkit.dumps(policy), "utf-8")
        # --policy replaces the user's policies, which may deny something.
        has_policy = _find_option(user_options, "--policy") >= 0
        user_paths = [] if has_policy else list_policy_paths(turn.environment, turn.directory)
        options += [f"--policy={path}" for path in (policy_path, *user_paths)]
    return options


def _build_gemini_rule(allowed: AllowedCommand) -> dict[str, str | int]:
    """Return a rule with the lowest priority, so that the user's own rules win."""
    rule: dict[str, str | int] = {"toolName": "run_shell_command", "decision": "allow", "priority": 0}
    if allowed.accepts_arguments:
        return rule | {"commandPrefix": allowed.text}
    # The pattern is matched against the command as JSON, after its opening quote.
    return rule | {"commandRegex": re.escape(json.dumps(allowed.text, ensure_ascii=False)[1:])}


def _prepare_allowed_commands(
    turn: Turn, invocation: Invocation, temporary_directory: Path
) -> list[AllowedCommand]:
    """Return the commands to allow. A check that no rule can express gets a script, named in the prompt."""
    allowed_commands = list_allowed_commands(turn.project_commands, turn.check_command)
    check_arguments = build_shell_command(turn.check_command)
    if turn.check_command and not is_literal_chain(turn.check_command) and isinstance(check_arguments, list):
        script_path = temporary_directory / "check.sh"
        script_path.write_text(f"exec {shlex.join(check_arguments)}\n", "utf-8")
        allowed_commands.append(AllowedCommand(shlex.join(["sh", str(script_path)])))
        invocation.prompt += f"\nTo run the check with your shell tool, use: `{allowed_commands[-1].text}`\n"
    return allowed_commands


def should_trust_directory(turn: Turn) -> bool:
    """Follow the user's choice for the checkout. With none, having approved its commands implies trust."""
    is_trusted = read_directory_trust(turn.environment, turn.checkout_directory)
    return bool(turn.project_commands) if is_trusted is None else is_trusted


def _find_option(arguments: Sequence[str], *names: str, default: int = -1) -> int:
    return next((index for index, each in enumerate(arguments) if each.partition("=")[0] in names), default)
