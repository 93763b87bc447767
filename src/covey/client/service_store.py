"""The files of `covey service` in the state directory: what each service runs, and how it last ended."""

import hashlib
import os
import time
from pathlib import Path
from typing import Any, Literal

import msgspec

from covey.config.config_file import read_json_object, write_json_object
from covey.config.endpoint import LOG_FILE, SERVICES_DIRECTORY
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.protocol.usage import Usage
from covey.system.services.base import MAX_START_COUNT, START_WINDOW_SECONDS

NODE_SERVICE = "node"
"""The name of the node's service. Every other service is a worker pool."""


class ServiceDefinition(msgspec.Struct, kw_only=True):
    """What a service runs. It is kept out of the unit file, since it may hold secrets."""

    environment: dict[str, str]
    directory: str = ""
    arguments: list[str] = []
    """A pool's arguments, as they were given to `covey service install`."""
    checkout: str = ""
    seat: str = ""
    """With `checkout`, it identifies a pool: installing the same pair again replaces it."""


class RunRecord(msgspec.Struct, kw_only=True):
    """Written by a service's process. After a crash, `phase` is still `starting` or `running`."""

    phase: Literal["starting", "running", "finished", "stopped", "failed"] = "stopped"
    reason: str = ""
    pid: int = 0
    version: str = ""
    usage: Usage = msgspec.field(default_factory=Usage)
    """A pool's total since it was installed, so that a restart does not renew its budget."""


class StoredService:
    """The files of the service `name`."""

    def __init__(self, state_directory: StateDirectory, name: str) -> None:
        self.state_directory = state_directory
        self.name = name
        self.is_node = name == NODE_SERVICE
        self._directory = Path(state_directory.get_path(SERVICES_DIRECTORY, name))
        self._definition_path = self._directory / "definition.json"
        self._record_path = self._directory / "run.json"
        self._starts_path = self._directory / "starts.json"
        self.log_path = (
            Path(state_directory.get_path(LOG_FILE)) if self.is_node else self._directory / "worker.log"
        )

    @property
    def unit_id(self) -> str:
        """It depends on the state directory's path, so that a copy of that controls no unit."""
        digest = hashlib.sha256(os.fsencode(self.state_directory.path)).hexdigest()[:8]
        return f"covey-{self.name}-{digest}"

    @property
    def exists(self) -> bool:
        return self._definition_path.exists()

    def read_definition(self) -> ServiceDefinition:
        try:
            return msgspec.convert(read_json_object(self._definition_path), ServiceDefinition)
        except msgspec.ValidationError as error:
            raise CoveyError(
                f"{self._definition_path} is missing or invalid: {error}.",
                code="invalid_config",
                hint="Run `covey service remove`, and install the service again.",
            ) from None

    def write_definition(self, definition: ServiceDefinition) -> None:
        self.state_directory.ensure_exists()
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_json_object(self._definition_path, msgspec.structs.asdict(definition))

    def read_record(self) -> RunRecord:
        return msgspec.convert(read_json_object(self._record_path) or {}, RunRecord)

    def update_record(self, **changes: Any) -> None:
        record = msgspec.structs.replace(self.read_record(), **changes)
        write_json_object(self._record_path, msgspec.to_builtins(record))

    def count_start(self) -> bool:
        """Record a start. Return False if it exceeds `MAX_START_COUNT` since the last requested one."""
        now, saved_times = time.time(), (read_json_object(self._starts_path) or {}).get("times", [])
        start_times = [each for each in saved_times if 0 <= now - each < START_WINDOW_SECONDS]
        write_json_object(self._starts_path, {"times": [*start_times, now]})
        return len(start_times) < MAX_START_COUNT

    def reset_start_count(self) -> None:
        self._starts_path.unlink(missing_ok=True)

    def delete_files(self) -> None:
        """Delete everything but the log."""
        for path in (self._definition_path, self._record_path, self._starts_path):
            path.unlink(missing_ok=True)
        if not any(self._directory.iterdir()):
            self._directory.rmdir()


def list_services(state_directory: StateDirectory) -> list[StoredService]:
    """Return the installed services, the node's first."""
    paths = Path(state_directory.get_path(SERVICES_DIRECTORY)).glob("*/definition.json")
    names = sorted((path.parent.name for path in paths), key=lambda name: (name != NODE_SERVICE, name))
    return [StoredService(state_directory, name) for name in names]
