"""The `covey service` commands."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import msgspec

from covey.cli.commands.service.environment import select_environment
from covey.cli.commands.service.installer import ServiceInstaller
from covey.cli.commands.service.runner import run_service
from covey.cli.commands.service.status import ServiceStatus, get_status
from covey.cli.commands.work import build_worker_options, run_workers
from covey.cli.context import require_user
from covey.cli.output import print_json, print_line, print_warning
from covey.client.service_store import ServiceDefinition, StoredService, list_services
from covey.config.peers import initialize_node
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.system.services import get_service_manager

if TYPE_CHECKING:
    from covey.worker.options import WorkerOptions

_ARGUMENTS_KEY = "covey.service.arguments"
_NOT_INSTALLED = "No service is installed. `covey service install` adds one."


class _InstallCommand(click.Command):
    """Keeps its arguments as they were given. Unlike parsed options, they stay valid across upgrades."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ctx.meta[_ARGUMENTS_KEY] = list(args)
        return super().parse_args(ctx, args)


@click.group("service")
def service_group() -> None:
    """Keep the node and worker pools running across logins, with systemd or launchd."""


@service_group.command(
    "install",
    cls=_InstallCommand,
    params=list(run_workers.params),
    context_settings=run_workers.context_settings,
)
@click.option(
    "--env",
    "variable_names",
    metavar="NAME",
    multiple=True,
    help="Also keep this variable of the shell, such as an API key. It is stored in the state directory.",
)
@click.pass_context
def install_services(ctx: click.Context, /, variable_names: tuple[str, ...], **work_options: Any) -> int:
    """Run the node as a service and, given the options of `covey work`, a pool in this directory.

    A service keeps this shell's PATH and other variables, except secrets. Installing again in the same
    repository, with the same --as, replaces that pool.
    """
    installer = _create_installer()
    has_pool = any(
        ctx.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE for name in work_options
    )
    if has_pool:
        build_worker_options(**work_options)
    environment, omitted_names = select_environment(os.environ, variable_names)
    initialize_node(installer.node.state_directory)
    if not has_pool:
        installer.install_service(installer.node, ServiceDefinition(environment=environment))
    elif installer.node.exists:
        installer.start_service(installer.node)
    else:
        node_environment, _ = select_environment(os.environ, ())
        installer.install_service(installer.node, ServiceDefinition(environment=node_environment))
    statuses = [installer.wait_for_start(installer.node)]
    if has_pool:
        definition = ServiceDefinition(
            environment=environment,
            directory=os.getcwd(),
            arguments=ctx.meta[_ARGUMENTS_KEY],
            checkout=str(_find_checkout(Path.cwd())),
            seat=work_options["name"] or "",
        )
        pool = installer.find_pool(definition.checkout, definition.seat)
        installer.install_service(pool, definition)
        statuses.append(installer.wait_for_start(pool))
    exit_status = _print_statuses(statuses)
    if omitted_names:
        print_line(f"These secrets were not kept: {', '.join(omitted_names)}. `--env NAME` keeps one.")
    if overrides := sorted(name for name in environment if name.startswith("COVEY_")):
        print_line(f"These variables were kept, and override `covey config`: {', '.join(overrides)}.")
    return exit_status


@service_group.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def show_services(as_json: bool) -> int:
    """Show each service, and why it is not running. Exits 1 if one has failed."""
    statuses = []
    if services := list_services(StateDirectory.from_environment()):
        (manager := get_service_manager()).require_available()
        statuses = [get_status(manager, service) for service in services]
    if as_json:
        print_json(msgspec.to_builtins(statuses))
        return _get_exit_status(statuses)
    return _print_statuses(statuses)


@service_group.command("restart")
@click.argument("name", required=False)
def restart_services(name: str | None) -> int:
    """Restart a service, or all of them, with this installation of Covey. Unfinished work is kept."""
    installer = _create_installer()
    services, statuses = _select_services(name), []
    for service in reversed(services):
        installer.stop_service(service)
    for service in services:
        installer.start_service(service)
        statuses.append(installer.wait_for_start(service))
    return _print_statuses(statuses)


@service_group.command("remove")
@click.argument("name", required=False)
def remove_services(name: str | None) -> None:
    """Stop and remove a pool, or every pool and the node's service. Unfinished work is kept."""
    installer = _create_installer()
    services = _select_services(name)
    if name == installer.node.name and len(list_services(installer.node.state_directory)) > 1:
        raise CoveyError(
            "The pools need the node's service.",
            code="invalid_argument",
            hint="Remove them first, or give no name to remove everything.",
        )
    for service in reversed(services):
        installer.remove_service(service)
        print_line(f"Stopped and removed {service.name}.")
    if not services:
        print_line("No service is installed.")


@service_group.command("run", hidden=True)
@click.argument("state_path")
@click.argument("name")
def run_unit(state_path: str, name: str) -> int:
    """Run a service in the foreground. Installed unit files depend on these arguments."""
    return run_service(StoredService(StateDirectory(state_path), name), _parse_pool_options)


def _parse_pool_options(arguments: list[str]) -> WorkerOptions:
    parameters = install_services.make_context("install", list(arguments)).params
    del parameters["variable_names"]
    return build_worker_options(**parameters)


def _create_installer() -> ServiceInstaller:
    require_user("change services")
    (manager := get_service_manager()).require_available()
    return ServiceInstaller(manager, StateDirectory.from_environment())


def _select_services(name: str | None) -> list[StoredService]:
    services = list_services(StateDirectory.from_environment())
    selected = [service for service in services if name in (None, service.name)]
    if name is not None and not selected:
        names = ", ".join(service.name for service in services)
        hint = f"There are: {names}." if names else _NOT_INSTALLED
        raise CoveyError(f"No service is called {name!r}.", code="unknown_service", hint=hint)
    return selected


def _find_checkout(directory: Path) -> Path:
    return next((each for each in (directory, *directory.parents) if (each / ".git").exists()), directory)


def _get_exit_status(statuses: list[ServiceStatus]) -> int:
    return int(any(status.state in ("failed", "restarting") for status in statuses))


def _print_statuses(statuses: list[ServiceStatus]) -> int:
    """Return the command's exit status."""
    for status in statuses:
        print_line(f"{status.name}: {status.state}" + (f" (process {status.pid})" if status.pid else ""))
        needs_restart = status.state in ("failed", "stopped")
        fields = {
            "Reason": status.reason,
            "To start": f"covey service restart {status.name}" * needs_restart,
            "Directory": status.directory,
            "Options": status.options,
            "Unit": status.unit_path,
            "Log": status.log_path,
        }
        for label, value in fields.items():
            if value:
                print_line(f"  {label:<9}  {value}".replace("\n", "\n" + " " * 13))
        for warning in status.warnings:
            print_warning(f"{status.name}: {warning}")
    if notice := get_service_manager().get_logout_notice() if statuses else _NOT_INSTALLED:
        print_line(notice)
    return _get_exit_status(statuses)
