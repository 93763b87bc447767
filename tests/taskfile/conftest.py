"""Imports files through `covey task add` into a real node."""

import json
import uuid

import pytest

from tests.support import cli_runner as support
from tests.support.repositories import create_repository

cli_runner, cli_machine = support.cli_runner, support.cli_machine


class FileImporter:
    """Writes files into a repository and imports them."""

    def __init__(self, cli_runner, directory):
        self.cli_runner = cli_runner
        self.directory = directory
        self.stderr = ""

    def write_file(self, name, content):
        path = self.directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        text = json.dumps(content, indent=1) if isinstance(content, dict | list) else content
        path.write_bytes(text if isinstance(text, bytes) else text.encode())

    def add_file(self, name, content=None, *options, stdin=""):
        """Import the file `name`, and return the added tasks by id."""
        if content is not None:
            self.write_file(name, content)
        result = self.cli_runner.run_command("task", "add", "--file", name, "--json", *options, stdin=stdin)
        self.stderr = result.stderr
        return {task["taskId"]: task for task in json.loads(result.stdout)}

    def preview_file(self, name, content=None, *options):
        return self.add_file(name, content, "--dry-run", *options)

    def preview_deps(self, name, content=None, *options):
        """Return the ids that each task of the file would wait for, joined by spaces."""
        tasks = self.preview_file(name, content, *options)
        return {task_id: " ".join(task.get("deps", ())) for task_id, task in tasks.items()}


@pytest.fixture
def importer(cli_runner, tmp_path, monkeypatch):
    monkeypatch.chdir(directory := create_repository(tmp_path / "project", {"id": uuid.uuid4().hex}))
    return FileImporter(cli_runner, directory)
