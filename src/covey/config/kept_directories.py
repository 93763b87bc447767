"""The list of task directories that were kept because they hold files that no hub received."""

import contextlib
import json
import os

from covey.config.state_directory import StateDirectory

KEPT_DIRECTORIES_FILE = "kept-directories.jsonl"


def record_kept_directory(state_directory: StateDirectory, path: str, task_id: str) -> None:
    with open(state_directory.get_path(KEPT_DIRECTORIES_FILE), "a", encoding="ascii") as file:
        file.write(json.dumps({"path": path, "task_id": task_id}) + "\n")


def list_kept_directories(state_directory: StateDirectory) -> dict[str, str]:
    """Return the task id of each kept directory that the user has not removed, by path."""
    task_ids_by_path = {}
    with (
        contextlib.suppress(FileNotFoundError, NotADirectoryError),
        open(state_directory.get_path(KEPT_DIRECTORIES_FILE), "rb") as file,
    ):
        for line in file:
            # A full disk can leave a partial line.
            with contextlib.suppress(ValueError):
                if os.path.isdir((entry := json.loads(line))["path"]):
                    task_ids_by_path[entry["path"]] = entry["task_id"]
    return task_ids_by_path
