"""Reads and writes config.json (settings, topic, allowlist) and other user-editable JSON files."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.system.files import replace_path

CONFIG_FILE = "config.json"
FORMAT_VERSION = 1


def read_json_object(path: str | Path) -> dict[str, Any] | None:
    """Return the JSON object stored at `path`, or None if the file does not exist."""
    try:
        content = json.loads(Path(path).read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError) as error:
        raise CoveyError(
            f"{path} is not valid JSON: {error}.",
            code="invalid_config",
            hint="Correct it; it was not changed.",
        ) from None
    if not isinstance(content, dict):
        raise CoveyError(
            f"{path} must hold one JSON object, in braces.",
            code="invalid_config",
            hint="Correct it; it was not changed.",
        )
    return content


def write_json_object(path: str | Path, content: dict[str, Any]) -> None:
    replace_file(path, json.dumps(content, indent=2).encode() + b"\n")


def replace_file(path: str | Path, content: bytes, *, durable: bool = True) -> None:
    """Atomically replace `path` with `content`, readable only by its owner. If `durable`, fsync first."""
    target = Path(path).resolve()
    descriptor, temporary_path = tempfile.mkstemp(dir=target.parent, prefix=f".{target.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(descriptor)
        replace_path(temporary_path, target)
    except BaseException as error:
        os.unlink(temporary_path)
        if isinstance(error, OSError) and error.strerror:
            raise OSError(error.errno, error.strerror, str(target)) from None
        raise


def read_config(state_directory: StateDirectory) -> dict[str, Any]:
    """Return the contents of config.json in `state_directory`, or an empty dict if it does not exist."""
    path = state_directory.get_path(CONFIG_FILE)
    config = read_json_object(path) or {}
    if str(config.get("version", FORMAT_VERSION)) != str(FORMAT_VERSION):
        raise CoveyError(
            f"{path} has format version {config['version']!r}.",
            code="config_too_new",
            hint="Upgrade Covey to read it.",
        )
    return config


def lock_config(state_directory: StateDirectory) -> contextlib.AbstractContextManager[object]:
    """Return a context manager that holds the inter-process lock on config.json."""
    # Imported lazily: filelock is slow to import, and most commands only read.
    from filelock import FileLock

    state_directory.ensure_exists()
    return FileLock(state_directory.get_path("config.lock"))


@contextlib.contextmanager
def edit_config(state_directory: StateDirectory) -> Iterator[dict[str, Any]]:
    """Yield the config under the lock, then write it back. Unmodified fields are preserved."""
    with lock_config(state_directory):
        config = {"version": FORMAT_VERSION, **read_config(state_directory)}
        yield config
        write_json_object(state_directory.get_path(CONFIG_FILE), config)
