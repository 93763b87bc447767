"""Starts the node through the service manager, once `covey service` has installed it.

A client would otherwise start a node that nothing restarts and that, under systemd, ends with the client's
own unit.
"""

import time

from covey.client.service_store import NODE_SERVICE, StoredService
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.system.services import get_service_manager

_POLL_SECONDS = 0.5
_MAX_REQUEST_COUNT = 2
"""The first request has no effect if the previous node is still exiting."""


class ServiceStart:
    """One client's requests to start the node's unit."""

    def __init__(self, state_directory: StateDirectory) -> None:
        self._service = StoredService(state_directory, NODE_SERVICE)
        self._request_count = 0
        self._next_poll_at = 0.0
        self._has_failed = not self._service.exists

    def poll(self) -> bool:
        """Start the unit if it is not running. Return False once the client must start the node itself."""
        if not self._has_failed and time.monotonic() >= self._next_poll_at:
            try:
                self._has_failed = not self._request_start()
            except CoveyError, OSError:
                self._has_failed = True
            self._next_poll_at = time.monotonic() + _POLL_SECONDS
        return not self._has_failed

    def _request_start(self) -> bool:
        manager, unit_id = get_service_manager(), self._service.unit_id
        if not manager.get_unit_path(unit_id).exists():
            return False
        if manager.get_state(unit_id) == "running":
            return True
        if self._request_count == _MAX_REQUEST_COUNT:
            return False
        self._request_count += 1
        self._service.reset_start_count()
        manager.start_unit(unit_id)
        return True
