"""Runs the workers of a `ProjectHarness` with the fake ACP agent in `tests/worker/acp_agent.py`."""

import os
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

from covey.worker.drivers.acp.presets import PRESETS
from tests.support.projects import write_executable
from tests.support.workers import wait_for_log

FAKE_AGENT_COMMAND = (sys.executable, "-I", str(Path(__file__).parents[1] / "worker/acp_agent.py"))


def set_acp_script(project, name, script):
    """`name` is a task's id, "default" or "startup"."""
    (project.scratch / f"{name}.py").write_text(textwrap.dedent(script), "utf-8")


def add_acp_task(project, task_id, script, **options):
    set_acp_script(project, task_id, script)
    project.planner.add_task(options.pop("title", f"Do {task_id}"), task_id=task_id, **options)


def start_acp_worker(project, *options):
    """Run the fake agent by `--acp`, unless `options` has `--agent`: see `install_fake_presets`."""
    command = () if "--agent" in options else ("--acp", "--", *FAKE_AGENT_COMMAND)
    arguments = ("work", "--retry-delay", 0, *options, *command)
    worker = project.machine.spawn_command(*arguments, stderr=subprocess.PIPE, text=True)
    project._cleanup.enter_context(worker)
    project._cleanup.callback(worker.kill)
    return worker


def run_acp_worker(project, *options, status=0):
    """Run a worker with worktrees until the backlog is empty, and return its log."""
    return wait_for_log(start_acp_worker(project, "--until-empty", "--worktree", *options), status)


def install_fake_presets(project):
    """Make each `--agent NAME` run the fake agent, and return the directory of the fake programs."""
    write_fake_programs(directory := project.scratch / "bin")
    project.machine.env["PATH"] = f"{directory}{os.pathsep}{os.defpath}"
    return directory


def write_fake_programs(directory):
    """Write the vendors' CLIs, `node` and `npm` as shell scripts. `npm` logs to `$SCRATCH/npm.log`."""
    command = shlex.join(FAKE_AGENT_COMMAND)
    for name in PRESETS:
        script = f'[ "$1" = --version ] && echo 99.0.0 || FAKE_AGENT_NAME={name} exec {command}'
        write_executable(directory / name, f"#!/bin/sh\n{script}\n")
    write_executable(directory / "node", '#!/bin/sh\n[ "$1" = --version ] && echo v26.0.0 || . "$1"\n')
    write_executable(
        directory / "npm",
        """#!/bin/sh
        echo "$@" >> "$SCRATCH/npm.log"
        for requirement; do :; done
        case $requirement in *claude*) name=CLAUDE_CODE_EXECUTABLE;; *) name=CODEX_PATH;; esac
        mkdir -p "node_modules/${requirement%@*}/dist"
        echo "exec \\$$name" > "node_modules/${requirement%@*}/dist/index.js"
        """,
    )
