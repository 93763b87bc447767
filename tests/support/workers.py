"""A shared node, and real workers that run a shell script as their command."""

import contextlib
import itertools
import subprocess

import psutil

from covey import Agent
from tests.support.machines import Machine, has_exited
from tests.support.programs import require_program
from tests.support.waiting import wait_until

_harness_ids = itertools.count()


@contextlib.contextmanager
def start_machine(root, label="laptop"):
    machine = Machine(root, label).start_node()
    try:
        yield machine
    finally:
        machine.stop_node()


def create_agent(machine, name, **options):
    options.setdefault("cwd", machine.cwd)
    return Agent(name, config_dir=machine.path, **options)


class WorkerHarness:
    """One test's tasks and workers. A unique capability isolates them from other tests on the same node."""

    def __init__(self, machine, directory):
        self.machine = machine
        self.directory = directory
        self.capability = f"pool{next(_harness_ids)}"
        self.planner = create_agent(machine, f"planner-{self.capability}")
        self._workers = []

    def add_task(self, title, detail=None, **options):
        options.setdefault("needs", self.capability)
        return self.planner.add_task(title, detail, **options).task_id

    def get_task(self, task_id):
        return self.planner.task(task_id)

    def start_worker(self, script, *options, machine=None, cwd=None):
        arguments = ["--as", self.capability, "--can", self.capability, "--retry-delay", 0, *options]
        command = [require_program("sh"), "-c", script]
        worker = (machine or self.machine).spawn_command(
            "work", *arguments, "--", *command, cwd=cwd or self.directory, stderr=subprocess.PIPE, text=True
        )
        self._workers.append(worker)
        return worker

    def run_worker(self, script, *options, status=0, **start_options):
        """Run a worker until the backlog is empty, and return its log."""
        return wait_for_log(self.start_worker(script, "--until-empty", *options, **start_options), status)

    def wait_for_pid_file(self, name):
        """Return the process whose id a command writes to the file `name`."""
        path = self.directory / name
        return psutil.Process(int(wait_until(lambda: path.exists() and path.read_text().strip())))

    def close(self):
        for worker in self._workers:
            with worker:
                worker.kill()
        self.planner.close()


def wait_for_log(worker, status=0):
    _, log = worker.communicate(timeout=60)
    assert worker.returncode == status, log
    return log


def read_log_until(worker, expected_text):
    assert any(expected_text in line for line in iter(worker.stderr.readline, "")), (
        f"the worker never said {expected_text}"
    )


def wait_for_exit(process):
    wait_until(lambda: has_exited(process))
