"""Removes a caller's secrets from what it reports about a task, before the node stores or sends it."""

import codecs
import contextlib
import functools
import os
import stat
from collections.abc import Iterable, Mapping
from typing import Any

from covey.config.redaction import ENVIRONMENT_FILES, Redactor


class ReportRedactor:
    """Redacts the secrets of a client's `environment`, the node's own, and the .env files in `directories`.

    It reads nothing until its first use, so a client that reports nothing pays nothing.
    """

    def __init__(self, environment: Mapping[str, str] = {}, directories: Iterable[str] = ()) -> None:
        self._environment = environment
        self._paths = [
            os.path.join(directory, name) for directory in set(directories) for name in ENVIRONMENT_FILES
        ]
        self._file_versions: dict[str, tuple[int, int]] | None = None
        self._client_redactor = Redactor({})

    def set_environment(self, environment: Mapping[str, str]) -> None:
        """Replace the client's environment, which a running program can change."""
        self._environment, self._file_versions = environment, None

    def redact_json(self, value: Any) -> Any:
        """Return a copy of the JSON `value` with every string redacted."""
        if (file_versions := self._read_file_versions()) != self._file_versions:
            self._client_redactor = Redactor(self._environment, file_versions)
            self._file_versions = file_versions
        return _get_node_redactor().redact_json(self._client_redactor.redact_json(value))

    def redact_bytes(self, content: bytes) -> bytes:
        """Return `content` with each secret replaced, and all other bytes unchanged."""
        encoding, errors = "utf-8", "surrogateescape"
        # Windows PowerShell redirects output as UTF-16.
        if content.startswith(codecs.BOM_UTF16_LE) and len(content) % 2 == 0:
            encoding, errors = "utf-16-le", "surrogatepass"
        text: str = self.redact_json(content.decode(encoding, errors))
        return text.encode(encoding, errors)

    def _read_file_versions(self) -> dict[str, tuple[int, int]]:
        versions = {}
        for path in self._paths:
            with contextlib.suppress(OSError):
                # Secret managers serve .env as a named pipe, which would block the node.
                if stat.S_ISREG((file_stat := os.stat(path)).st_mode):
                    versions[path] = file_stat.st_mtime_ns, file_stat.st_size
        return versions


@functools.cache
def _get_node_redactor() -> Redactor:
    return Redactor(os.environ)
