"""The agents of a pool: a plain command, an ACP command, or one or more presets."""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

import msgspec

from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.project.project import Log
from covey.system.process_runner import ProcessRunner
from covey.worker.drivers.agent_clis import detect_agent
from covey.worker.drivers.base import Driver
from covey.worker.drivers.command import CommandDriver, find_program
from covey.worker.options import WorkerOptions
from covey.worker.usage_limits import AccountLimit


class PoolAgent(msgspec.Struct, kw_only=True):
    """One agent, which any number of jobs run."""

    name: str
    """A preset with its model, such as "claude" or "claude:opus", or else the name of the program."""
    model: str
    driver: Driver
    limit: AccountLimit
    reports_cost: bool | None = None
    """None if only its first report can tell."""
    error: CoveyError | None = None
    """Why it takes no more tasks."""
    consecutive_failures: int = 0

    @property
    def is_available(self) -> bool:
        return self.error is None and self.limit.read_pause_end() is None


def create_agents(
    options: WorkerOptions, state_directory: StateDirectory, runner: ProcessRunner, log: Log
) -> list[PoolAgent]:
    """Return one agent for each `--agent`, or the one that the command runs. A repeated one is one object."""
    if not (options.agents or options.is_acp):
        driver = CommandDriver(options.command, runner, state_directory)
        limit = AccountLimit(None, options.retry_delay_seconds)
        name = _get_command_name(options.command)
        return [
            PoolAgent(
                name=name, model=options.model, driver=driver, limit=limit, reports_cost=driver.reports_cost
            )
        ]
    state_directory.ensure_exists()
    # Imported lazily: the SDK takes longer to load than the rest of the worker.
    from covey.worker.drivers.acp.driver import AcpDriver
    from covey.worker.drivers.acp.launch import Launch
    from covey.worker.drivers.acp.presets import PRESETS, prepare_preset

    def create_limit(identity: Sequence[str], prefixes: tuple[str, ...]) -> AccountLimit:
        variables = sorted(item for item in os.environ.items() if item[0].startswith(prefixes))
        digest = hashlib.sha256(ascii([identity, str(Path.home()), variables]).encode()).hexdigest()
        path = Path(state_directory.get_path("limits", f"{digest[:16]}.json"))
        return AccountLimit(path, options.retry_delay_seconds)

    if options.is_acp:
        command = [find_program(options.command[0]), *options.command[1:]]
        acp_driver = AcpDriver(
            lambda turn: Launch(command, dict(turn.environment)), runner, options.stall_timeout_seconds
        )
        prefixes = tuple(prefix for preset in PRESETS.values() for prefix in preset.account_prefixes)
        name, limit = _get_command_name(options.command), create_limit(command, prefixes)
        return [PoolAgent(name=name, model=options.model, driver=acp_driver, limit=limit)]
    agents, adapters_directory = {}, Path(state_directory.get_path("adapters"))
    for name in dict.fromkeys(options.agents):
        preset_name, _, model = name.partition(":")
        preset, model = PRESETS[preset_name], model or options.model
        launcher = prepare_preset(
            preset_name, msgspec.structs.replace(options, model=model), adapters_directory, runner, log
        )
        agents[name] = PoolAgent(
            name=name,
            model=model if preset_name in model else f"{preset_name} {model}".strip(),
            driver=AcpDriver(launcher, runner, options.stall_timeout_seconds),
            # Vendors limit some models separately.
            limit=create_limit([preset_name, model], preset.account_prefixes),
            reports_cost=preset.reports_cost,
        )
    return [agents[name] for name in options.agents]


def _get_command_name(command: Sequence[str]) -> str:
    return detect_agent(command) or PureWindowsPath(command[0]).stem
