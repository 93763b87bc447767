"""The requests that a user allowed with `covey task approve --always`. They are never replicated."""

from pathlib import Path

from covey.config.config_file import lock_config, read_json_object, write_json_object
from covey.config.state_directory import StateDirectory


class PermissionStore:
    """`permissions/KEY.json` in the state directory maps each request's digest to its description."""

    def __init__(self, state_directory: StateDirectory, project_key: str) -> None:
        self.path = Path(state_directory.get_path("permissions", f"{project_key}.json"))
        self._state_directory = state_directory

    def has_request(self, digest: str) -> bool:
        return digest in (read_json_object(self.path) or {})

    def add_request(self, digest: str, description: str) -> None:
        with lock_config(self._state_directory):
            self.path.parent.mkdir(exist_ok=True)
            write_json_object(self.path, (read_json_object(self.path) or {}) | {digest: description})
