"""A real repository and node, whose tasks are each done by a shell script of their own."""

import contextlib
import json
import os
import subprocess
import venv

import pytest

from tests.support.machines import Machine
from tests.support.programs import COVEY_EXECUTABLE, require_program
from tests.support.repositories import commit_files, create_repository, run_git
from tests.support.workers import create_agent, wait_for_log

# It passes unless a file called `broken` exists, or both `left` and `right` do.
CHECK = "test ! -e broken && ! { test -e left && test -e right; }"

_AGENT_SCRIPT = """#!/bin/sh
echo "$COVEY_TASK_ID" >> "$SCRATCH/runs"
export RUN=$(grep -cxF "$COVEY_TASK_ID" "$SCRATCH/runs")
cat > "$SCRATCH/$COVEY_TASK_ID.prompt.$RUN"
cp "$COVEY_TASK_FILE" "$SCRATCH/$COVEY_TASK_ID.json"
. "$SCRATCH/$COVEY_TASK_ID.sh"
"""


class ProjectHarness:
    """A script sees $RUN, the count of its task's runs, and $SCRATCH, a directory outside the repository.

    With `origin`, another harness, it is a second machine that has a clone with no remote.
    """

    covey_executable = COVEY_EXECUTABLE

    def __init__(self, root, files=None, *, origin=None, machine=None):
        require_program("sh")
        self.scratch = root / "scratch"
        self.scratch.mkdir(exist_ok=True)
        self.machine = machine or Machine(root, "laptop")
        if origin:
            self.repository = root / f"{self.machine.label}-repository"
            run_git(root, "clone", "--no-local", origin.repository, self.repository)
            self.run_git("remote", "remove", "origin")
        else:
            self.repository = create_repository(root / "repository", files or {"shared": "start\n"})
        self.run_git("config", "user.name", "Test")
        self.run_git("config", "user.email", "test@example.invalid")
        self.machine.cwd = self.repository
        self.machine.env["SCRATCH"] = str(self.scratch)
        self._cleanup = contextlib.ExitStack()
        self._planner = None
        # Covey treats a command called `claude` as an AI agent.
        for name in ("script", "claude"):
            write_executable(self.scratch / name, _AGENT_SCRIPT)

    @property
    def planner(self):
        if self._planner is None:
            self.machine.start_node()
            self._planner = self._cleanup.enter_context(create_agent(self.machine, "planner"))
        return self._planner

    def add_task(self, task_id, script, **options):
        self.set_script(task_id, script)
        self.planner.add_task(options.pop("title", f"Do {task_id}"), task_id=task_id, **options)

    def set_script(self, task_id, script):
        (self.scratch / f"{task_id}.sh").write_text(script)

    def get_task(self, task_id):
        return self.planner.task(task_id)

    def start_worker(self, *options, agent="script"):
        arguments = ("work", "--retry-delay", 0, *options, "--", self.scratch / agent)
        worker = self.machine.spawn_command(*arguments, stderr=subprocess.PIPE, text=True)
        self._cleanup.enter_context(worker)
        self._cleanup.callback(worker.kill)
        return worker

    def run_worker(self, *options, status=0, agent="script"):
        """Run a worker with worktrees until the backlog is empty, and return its log."""
        return wait_for_log(self.start_worker("--until-empty", "--worktree", *options, agent=agent), status)

    def run_covey(self, *arguments, status=0, **options):
        result = self.machine.run_command(*arguments, check=False, **options)
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def run_merge(self, *options, check=CHECK, status=0):
        result = self.machine.run_command("merge", "--json", "--check", check, *options, check=False)
        assert result.returncode == status, result.stdout + result.stderr
        return json.loads(result.stdout)

    def run_git(self, *arguments):
        return run_git(self.repository, *arguments)

    def commit_files(self, files):
        return commit_files(self.repository, files)

    def open_agent(self, name, **options):
        return create_agent(self.machine, name, **options)

    def create_editable_environment(self):
        """Install the checkout's `src` in its own .venv, and return the variables that activate that."""
        path = self.repository / ".venv"
        venv.create(path, symlinks=True)
        (next(path.glob("lib/*/site-packages")) / "editable.pth").write_text(str(self.repository / "src"))
        return {"VIRTUAL_ENV": str(path), "PATH": f"{path / 'bin'}{os.pathsep}{os.environ['PATH']}"}

    def list_files(self, revision="main"):
        return set(self.run_git("ls-tree", "-r", "--name-only", revision).splitlines())

    def list_branches(self):
        return self.run_git("branch", "--format=%(refname:short)").split()

    def list_runs(self):
        return (self.scratch / "runs").read_text().split()

    def read_prompt(self, task_id, run=1):
        return (self.scratch / f"{task_id}.prompt.{run}").read_text("utf-8")

    def read_task_file(self, task_id):
        return json.loads((self.scratch / f"{task_id}.json").read_bytes())

    def list_worktrees(self):
        return sorted(path for path in self.machine.path.glob("worktrees/*/*") if path.is_dir())

    def write_hook(self, name, script):
        write_executable(self.repository / ".git/hooks" / name, f"#!/bin/sh\n{script}\n")

    def close(self):
        self._cleanup.close()
        self.machine.stop_node()


def write_executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def project(tmp_path):
    with contextlib.closing(ProjectHarness(tmp_path)) as harness:
        yield harness
