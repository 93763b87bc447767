"""Reloads the running node's paired peers when config.json changes."""

import logging
import os

from covey.config.config_file import CONFIG_FILE
from covey.config.endpoint import DATABASE_FILE
from covey.config.peers import read_identity, read_peers
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.node.node import Node
from covey.protocol.labels import sanitize_label

log = logging.getLogger(__name__)


class AllowlistFile:
    """Tracks the peers in config.json. If a reload fails, `last_error` is set and the previous peers are
    kept.
    """

    def __init__(self, state_directory: StateDirectory, node: Node) -> None:
        self.last_error = ""
        self._state_directory = state_directory
        self._node = node
        self._version: tuple[int, int] | None = None

    def state_directory_exists(self) -> bool:
        return os.path.exists(self._state_directory.get_path(DATABASE_FILE))

    def reload_if_changed(self) -> None:
        # Some editors briefly delete a file while saving it, which must not unpair every peer.
        if self._read_file_version() not in (self._version, None):
            self.reload()

    def reload(self) -> None:
        self._version = self._read_file_version()
        try:
            peers, identity = read_peers(self._state_directory), read_identity(self._state_directory)
        except (CoveyError, OSError) as error:
            self.last_error = f"{error} Until then the node keeps the peers that it had."
            log.warning("%s", self.last_error, extra={"action": "reload"})
            return
        self.last_error = ""
        if identity is not None:
            self._node.peers.own_label = sanitize_label(identity.label)
        self._node.peers.set_paired(peers)

    def _read_file_version(self) -> tuple[int, int] | None:
        try:
            file_stat = os.stat(self._state_directory.get_path(CONFIG_FILE))
        except OSError:
            return None
        return file_stat.st_mtime_ns, file_stat.st_size
