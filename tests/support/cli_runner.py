"""Runs commands in the test's process, which avoids starting Python for each. The node is real."""

import json

import click
import pytest
from click.testing import CliRunner

from covey.cli.main import root_group
from covey.errors import CoveyError
from covey.operations.table import FailTask, ListTasks
from tests.support.workers import create_agent, start_machine


class CoveyCliRunner:
    """Invokes `covey` commands against one machine. Calling it returns the command's stdout."""

    def __init__(self, machine):
        self.machine = machine

    def run_command(self, *arguments, stdin="", **environment):
        return CliRunner().invoke(
            root_group,
            list(map(str, arguments)),
            input=stdin,
            env={"COVEY_CONFIG_DIR": str(self.machine.path), "COVEY_NETWORK": "local", **environment},
            catch_exceptions=False,
            standalone_mode=False,
        )

    def __call__(self, *arguments, **options):
        return self.run_command(*arguments, **options).stdout

    def run_json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options))

    def run_expecting_error(self, *arguments, **options):
        with pytest.raises((CoveyError, click.ClickException)) as exc_info:
            self.run_command(*arguments, **options)
        return str(exc_info.value)

    def create_agent(self, name, **options):
        return create_agent(self.machine, name, **options)


@pytest.fixture(scope="module")
def cli_machine(tmp_path_factory):
    with start_machine(tmp_path_factory.mktemp("commands")) as machine:
        yield machine


@pytest.fixture
def cli_runner(cli_machine, monkeypatch):
    monkeypatch.chdir(cli_machine.cwd)
    yield CoveyCliRunner(cli_machine)
    with cli_machine.open_client("tidier", is_user=True) as client:
        for task in client.call(ListTasks()).tasks:
            client.call(FailTask(task_id=task.task_id, reason="the test is over", outcome="cancelled"))
