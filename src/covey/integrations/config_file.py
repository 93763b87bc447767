"""A client's config file, which is edited in memory and then replaced atomically."""

import codecs
import contextlib
import json
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from covey.errors import CoveyError
from covey.integrations.jsonc import JsoncEditor, KeyPath
from covey.system.app_paths import preserve_owner

if TYPE_CHECKING:
    from covey.integrations.toml import TomlEditor


class ClientConfigFile:
    """A JSON, JSONC or TOML config file with pending edits."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.changes: list[str] = []
        """The edits in words. Unlike a diff, they show no neighbouring line, which may hold a key."""
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            content = b""
        self._bom = codecs.BOM_UTF8 if content.startswith(codecs.BOM_UTF8) else b""
        self._original_bytes = content
        self._format = "TOML" if path.suffix == ".toml" else "JSON"
        try:
            self.original_text = content.decode("utf-8-sig")
        except UnicodeDecodeError:
            raise self._build_error("is not saved as UTF-8") from None
        newline = "\r\n" if "\r\n" in self.original_text else "\n"
        try:
            self._editor = self._get_editor_class()(self.original_text, newline)
        except (ValueError, RecursionError) as error:
            raise self._build_error(f"is not valid {self._format}: {error}") from None
        self._unedited_text = self._editor.text
        if not isinstance(self._editor.get_value(()), dict):
            raise self._build_error("must hold one JSON object, in braces")

    @property
    def edited_text(self) -> str:
        """The text to save. Empty if the file contained only Covey's settings, and is to be deleted."""
        text = self._editor.text
        if text == self._unedited_text:
            return self.original_text
        return "" if text.strip() in ("", "{}") and not self.path.is_symlink() else text

    def get_table(self, *path: str | int) -> Mapping[str, Any]:
        for depth in range(1, len(path)):
            if isinstance(path[depth], str):
                self._get_typed_value(path[:depth], dict)
        return self._get_typed_value(path, dict) or {}

    def get_list(self, *path: str | int) -> list[Any]:
        self.get_table(*path[:-1])
        return self._get_typed_value(path, list) or []

    def set_value(self, path: KeyPath, value: object) -> None:
        siblings = self._editor.get_value(path[:-1])
        if not (isinstance(siblings, dict) and siblings.get(path[-1]) == value):
            with self._record_change(
                f"set {_format_key_path(path)} = {json.dumps(value, ensure_ascii=False)}"
            ):
                self._editor.set_value(path, value)

    def remove_value(self, path: KeyPath) -> None:
        """Remove the value at `path`, and each parent that this leaves empty."""
        with self._record_change(f"remove {_format_key_path(path)}"):
            self._editor.remove_value(path)
            while (path := path[:-1]) and self._editor.is_empty(path):
                self._editor.remove_value(path)

    def check_writable(self) -> None:
        """Raise CoveyError if the file is read-only."""
        if self.path.exists() and not (os.access(self.path, os.W_OK) and self.path.stat().st_mode & 0o222):
            raise self._build_error("is read-only")

    def save_changes(self) -> None:
        """Write `edited_text`, unless the file has changed on disk since it was read."""
        from covey.config.config_file import replace_file

        target = self.path.resolve()
        original_stat = target.stat() if target.exists() else None
        if original_stat and target.read_bytes() != self._original_bytes:
            raise CoveyError(f"{self.path} changed just now, and was left as it is. Run the command again.")
        if not self.edited_text and not self.path.is_symlink():
            target.unlink()
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        replace_file(target, self._bom + self.edited_text.encode())
        if original_stat:
            preserve_owner(target, original_stat)
            target.chmod(stat.S_IMODE(original_stat.st_mode))

    def _get_editor_class(self) -> type[JsoncEditor | TomlEditor]:
        if self._format == "JSON":
            return JsoncEditor
        # Imported lazily, since tomllib is slow to import.
        from covey.integrations.toml import TomlEditor

        return TomlEditor

    @contextlib.contextmanager
    def _record_change(self, change: str) -> Iterator[None]:
        self.changes.append(change)
        try:
            yield
        except ValueError:
            raise self._build_error(f"is laid out so that Covey cannot safely {change}") from None

    def _get_typed_value(self, path: KeyPath, expected_type: type) -> Any:
        value = self._editor.get_value(path)
        if value is not None and not isinstance(value, expected_type):
            expected = (
                "a list" if expected_type is list else "a table" if self._format == "TOML" else "an object"
            )
            raise self._build_error(f"should have {expected} at {_format_key_path(path)}")
        return value

    def _build_error(self, reason: str) -> CoveyError:
        return CoveyError(
            f"{self.path} {reason}.",
            code="invalid_client_config",
            hint="Nothing was changed; correct it and run the command again.",
        )


def _format_key_path(path: KeyPath) -> str:
    return ".".join(map(str, path))
