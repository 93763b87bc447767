"""The agents that `--agent` names. Each runs the user's own CLI, with the user's login and settings."""

import contextlib
import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path

import msgspec

from covey.errors import CoveyError
from covey.project.project import Log
from covey.system.process_runner import ProcessRunner
from covey.worker.drivers.acp.adapters import (
    CLAUDE_ADAPTER,
    CODEX_ADAPTER,
    Adapter,
    prepare_adapter,
    require_version,
)
from covey.worker.drivers.acp.launch import Launch, Launcher
from covey.worker.drivers.allowed_commands import list_allowed_commands
from covey.worker.drivers.base import Turn
from covey.worker.drivers.invocation import should_trust_directory
from covey.worker.options import WorkerOptions
from covey.worker.permission_policy import COVEY_SERVER_NAME


class Preset(msgspec.Struct, frozen=True, kw_only=True):
    title: str
    cli_package: str
    cli_variable: str = ""
    """The variable that gives the adapter the path of the CLI."""
    adapter: Adapter | None = None
    login_hint: str
    account_prefixes: tuple[str, ...]
    """The prefixes of the variables that select a login."""
    reports_cost: bool = False
    configure_launch: Callable[[Launch, Turn, WorkerOptions], None]
    """Adapts a launch to a turn. `options.model` is "" for the CLI's own default."""


def _configure_claude(launch: Launch, turn: Turn, options: WorkerOptions) -> None:
    if options.model:
        launch.environment["ANTHROPIC_MODEL"] = options.model
    # In its auto mode a model decides, and may refuse without asking.
    if options.permissions == "all":
        launch.mode_id = "default"
    rules = [f"Bash({allowed.text})" for allowed in list_allowed_commands(turn.project_commands, "")]
    sdk_options: dict[str, object] = {"allowedTools": [f"mcp__{COVEY_SERVER_NAME}", *rules]}
    if turn.max_cost_usd:
        sdk_options["maxBudgetUsd"] = turn.max_cost_usd
    launch.session_meta["claudeCode"] = {
        "options": sdk_options,
        # Only these give the tokens of each model call, and those of a turn that fails.
        "emitRawSDKMessages": [{"type": "stream_event"}],
    }


def _configure_codex(launch: Launch, turn: Turn, options: WorkerOptions) -> None:
    # In the adapter's default mode, a model whose tokens are not reported approves instead of the user.
    launch.environment.setdefault("INITIAL_AGENT_MODE", "workspace-write")
    # A login shell may reset PATH, which would deactivate the worktree's .venv.
    config: dict[str, object] = {"allow_login_shell": False}
    # The adapter reports an invalid value itself.
    with contextlib.suppress(ValueError, TypeError):
        config |= json.loads(launch.environment.get("CODEX_CONFIG") or "{}")
        config |= {"model": options.model} if options.model else {}
        launch.environment["CODEX_CONFIG"] = json.dumps(config)


def _configure_gemini(launch: Launch, turn: Turn, options: WorkerOptions) -> None:
    launch.command.append("--acp")
    launch.command.extend(f"--include-directories={path}" for path in turn.extra_directories)
    if options.model:
        launch.command.append(f"--model={options.model}")
    if should_trust_directory(turn):
        launch.environment.setdefault("GEMINI_CLI_TRUST_WORKSPACE", "true")


PRESETS = {
    "claude": Preset(
        title="Claude Code",
        cli_package="@anthropic-ai/claude-code",
        cli_variable="CLAUDE_CODE_EXECUTABLE",
        adapter=CLAUDE_ADAPTER,
        login_hint="Log in with `claude auth login`, or set ANTHROPIC_API_KEY",
        account_prefixes=("ANTHROPIC_", "CLAUDE_CONFIG_DIR", "CLAUDE_CODE_OAUTH_", "CLAUDE_CODE_USE_"),
        reports_cost=True,
        configure_launch=_configure_claude,
    ),
    "codex": Preset(
        title="Codex",
        cli_package="@openai/codex",
        cli_variable="CODEX_PATH",
        adapter=CODEX_ADAPTER,
        login_hint="Log in with `codex login`",
        account_prefixes=("OPENAI_", "CODEX_HOME", "CODEX_API_KEY", "MODEL_PROVIDER"),
        configure_launch=_configure_codex,
    ),
    "gemini": Preset(
        title="Gemini CLI",
        cli_package="@google/gemini-cli",
        login_hint="Run `gemini` once to log in, or set GEMINI_API_KEY",
        account_prefixes=("GOOGLE_", "GEMINI_API_KEY", "GEMINI_CLI_HOME"),
        configure_launch=_configure_gemini,
    ),
}


def prepare_preset(
    name: str, options: WorkerOptions, adapters_directory: Path, runner: ProcessRunner, log: Log
) -> Launcher:
    """Find the CLI of the preset `name`, and install its adapter if necessary."""
    preset = PRESETS[name]
    install_command = f"npm install --global {preset.cli_package}"
    program = os.environ.get(preset.cli_variable) or name
    if not (cli_path := shutil.which(program)):
        raise CoveyError(
            f"{preset.title} is not installed: no program called {program!r} was found.",
            code="missing_program",
            hint=f"Install it, for example with `{install_command}`.",
        )
    command, variables = [os.path.abspath(cli_path)], {}
    if adapter := preset.adapter:
        hint = f"Update it, for example with `{install_command}@latest`."
        variables[preset.cli_variable] = command[0]
        command = prepare_adapter(adapter, adapters_directory, runner, log)
        require_version([cli_path], preset.title, adapter.min_cli_version, runner, hint=hint)

    def build_launch(turn: Turn) -> Launch:
        launch = Launch(list(command), {**turn.environment, **variables}, login_hint=preset.login_hint)
        preset.configure_launch(launch, turn, options)
        return launch

    return build_launch
