"""Saves a finished result to disk for the user when neither the node nor a hub accepted it."""

import os
import tempfile
from pathlib import Path

from covey.config.state_directory import StateDirectory

UNREPORTED_DIRECTORY = "unreported"


def save_unreported_result(state_directory: StateDirectory, label: str, content: str | bytes) -> Path:
    """Write `content` to a new file whose name starts with `label`, and return its path."""
    os.makedirs(directory := state_directory.get_path(UNREPORTED_DIRECTORY), exist_ok=True)
    descriptor, path = tempfile.mkstemp(".txt", f"{label}.", directory)
    with open(descriptor, "wb") as file:
        file.write(content.encode() if isinstance(content, str) else content)
    return Path(path)
