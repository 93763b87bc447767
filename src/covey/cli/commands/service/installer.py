"""Installs, starts and removes the services of one state directory."""

import itertools
import re
import time
from pathlib import Path

from covey.cli.commands.service.status import ServiceStatus, build_unit, get_status, is_unit_current
from covey.client.service_store import NODE_SERVICE, ServiceDefinition, StoredService, list_services
from covey.config.config_file import replace_file
from covey.config.state_directory import StateDirectory
from covey.protocol.usage import Usage
from covey.system.services.base import ServiceManager

_START_TIMEOUT_SECONDS = 60
_POLL_SECONDS = 0.2
_MAX_NAME_LENGTH = 48


class ServiceInstaller:
    """Keeps the manager's units consistent with the definitions in `state_directory`."""

    def __init__(self, manager: ServiceManager, state_directory: StateDirectory) -> None:
        self._manager = manager
        self._state_directory = state_directory
        self.node = StoredService(state_directory, NODE_SERVICE)

    def find_pool(self, checkout: str, seat: str) -> StoredService:
        """Return the pool of `seat` in `checkout`, or else an unused name for it."""
        for service in list_services(self._state_directory):
            definition = service.read_definition()
            if (definition.checkout, definition.seat) == (checkout, seat):
                return service
        words = re.findall("[a-z0-9]+", f"{Path(checkout).name} {seat}".lower())
        base_name = "-".join(words)[-_MAX_NAME_LENGTH:].lstrip("-") or "pool"
        names = itertools.chain([base_name], (f"{base_name}-{number}" for number in itertools.count(2)))
        candidates = (StoredService(self._state_directory, name) for name in names)
        return next(each for each in candidates if not (each.exists or each.is_node))

    def install_service(self, service: StoredService, definition: ServiceDefinition) -> None:
        """Replace the definition of `service`, reset its usage, and start it."""
        self.stop_service(service)
        service.write_definition(definition)
        service.update_record(usage=Usage())
        self.start_service(service)

    def start_service(self, service: StoredService) -> None:
        """Start `service` from this installation of Covey, unless it already runs from that."""
        manager, unit_id = self._manager, service.unit_id
        if not is_unit_current(manager, service):
            self.stop_service(service)
            (unit_path := manager.get_unit_path(unit_id)).parent.mkdir(parents=True, exist_ok=True)
            replace_file(unit_path, manager.render_unit(build_unit(service)))
            unit_path.chmod(0o644)
        manager.enable_unit(unit_id)
        if manager.get_state(unit_id) != "running":
            service.update_record(phase="starting", reason="", pid=0)
            service.reset_start_count()
            manager.start_unit(unit_id)

    def stop_service(self, service: StoredService) -> None:
        self._manager.stop_unit(service.unit_id)

    def remove_service(self, service: StoredService) -> None:
        self.stop_service(service)
        service.delete_files()
        # Until its definition was deleted, a client could start the node's unit again.
        self.stop_service(service)
        self._manager.remove_unit(service.unit_id)

    def wait_for_start(self, service: StoredService) -> ServiceStatus:
        """Return the status once `service` is ready or has ended, or after `_START_TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while (status := get_status(self._manager, service)).state in ("starting", "restarting"):
            if time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)
        return status
