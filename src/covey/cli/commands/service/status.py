"""A service's status, from its manager and from what its process recorded."""

import contextlib
import os
import shlex
from typing import Literal

import msgspec

from covey import __version__
from covey.cli.node_control import call_if_running
from covey.client.connection import find_startup_error
from covey.client.service_store import NODE_SERVICE, RunRecord, StoredService
from covey.config.redaction import Redactor
from covey.integrations.installer import get_covey_command
from covey.operations.admin import GetStatus
from covey.system.services.base import ServiceManager, Unit

State = Literal["starting", "running", "restarting", "finished", "stopped", "failed"]

_RESTART_HINT = "Run `covey service restart`."
_LOG_TAIL_BYTES = 4096


class ServiceStatus(msgspec.Struct, kw_only=True, rename="camel"):
    """`covey service status --json` prints these fields."""

    name: str
    state: State
    reason: str
    """Why it is not running."""
    warnings: list[str]
    pid: int | None
    directory: str
    options: str
    unit_path: str
    log_path: str


def build_unit(service: StoredService) -> Unit:
    state_directory = service.state_directory
    command = [*get_covey_command(), "service", "run", state_directory.path, service.name]
    if service.is_node:
        return Unit(service.unit_id, "Covey node", command, restart_delay_seconds=1)
    node_id = StoredService(state_directory, NODE_SERVICE).unit_id
    return Unit(service.unit_id, f"Covey worker pool {service.name}", command, 5, node_id)


def is_unit_current(manager: ServiceManager, service: StoredService) -> bool:
    """Return whether the unit file of `service` is what this installation of Covey would write."""
    path = manager.get_unit_path(service.unit_id)
    return path.exists() and path.read_bytes() == manager.render_unit(build_unit(service))


def get_status(manager: ServiceManager, service: StoredService) -> ServiceStatus:
    # The process writes its record before it exits, so the record is read second.
    process_state = manager.get_state(service.unit_id)
    definition, record = service.read_definition(), service.read_record()
    unit_path, warnings = manager.get_unit_path(service.unit_id), []
    node_status = call_if_running(service.state_directory, GetStatus()) if service.is_node else None
    state: State
    reason = ""
    if process_state == "running":
        is_ready = node_status.pid == record.pid if node_status else record.phase == "running"
        state = "running" if is_ready else "starting"
    elif record.phase == "failed" or (record.phase == "finished" and process_state == "stopped"):
        state, reason = record.phase, record.reason
    elif process_state == "stopped":
        state = process_state
    else:
        has_crashed = record.pid and record.phase in ("starting", "running")
        state = process_state
        reason = "It ended unexpectedly." if has_crashed else "The service manager could not run Covey."
    if state in ("failed", "restarting") and service.is_node:
        reason = _read_startup_error(service) or reason
    if state not in ("running", "starting") and node_status:
        warnings.append(f"The node runs outside its service, as process {node_status.pid}. {_RESTART_HINT}")
    if not unit_path.exists():
        warnings.append(f"Its unit file is missing, so it does not start at login. {_RESTART_HINT}")
    elif not is_unit_current(manager, service):
        warnings.append(f"Its unit file was edited, or runs another installation of Covey. {_RESTART_HINT}")
    warnings += _check_version(record) if state == "running" else []
    return ServiceStatus(
        name=service.name,
        state=state,
        reason=reason,
        warnings=warnings,
        pid=record.pid if state == "running" else None,
        directory=definition.directory,
        options=Redactor({**os.environ, **definition.environment}).redact_text(
            shlex.join(definition.arguments)
        ),
        unit_path=str(unit_path),
        log_path=str(service.log_path),
    )


def _check_version(record: RunRecord) -> list[str]:
    message = f"It still runs version {record.version}, and this command is {__version__}. {_RESTART_HINT}"
    return [] if record.version == __version__ else [message]


def _read_startup_error(service: StoredService) -> str:
    """Return the error with which the node's log ends, if it ends with one."""
    with contextlib.suppress(OSError), service.log_path.open("rb") as log:
        log.seek(max(0, service.log_path.stat().st_size - _LOG_TAIL_BYTES))
        return find_startup_error(log.read().decode(errors="replace").splitlines()[-1:])
    return ""
