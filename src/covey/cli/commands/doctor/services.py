"""Checks the services that `covey service` installed."""

from collections.abc import Iterator

from covey.cli.commands.doctor.models import Finding
from covey.cli.commands.service.status import get_status
from covey.client.service_store import list_services
from covey.config.endpoint import SERVICES_DIRECTORY
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.system.services import get_service_manager


def check_services(state_directory: StateDirectory) -> Iterator[Finding]:
    for service in list_services(state_directory):
        subject = f"service {service.name}"
        try:
            status = get_status(get_service_manager(), service)
        except (CoveyError, OSError) as error:
            directory = state_directory.get_path(SERVICES_DIRECTORY)
            fix = f"If the state directory came from another machine, delete {directory}."
            yield Finding("problem", subject, str(error), (fix,))
            continue
        description = f"{status.state}. {status.reason}" if status.reason else status.state
        if status.state in ("failed", "restarting"):
            fix = f"See {status.log_path}, and then run `covey service restart {service.name}`."
            yield Finding("problem", subject, description, (fix,))
        else:
            yield Finding("ok" if status.state == "running" else "note", subject, description)
        yield from (Finding("note", subject, warning) for warning in status.warnings)
