"""The swarm demo: scripted agents on three real nodes take one goal to a merged, checked branch."""

import contextlib
import queue
import re
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path

import psutil

from covey.demo.cluster import NODE_LABELS, TIMEOUT_SECONDS, DemoCluster, start_cluster, wait_until
from covey.demo.environment import build_demo_environment
from covey.demo.swarm_agent import CHECK_ARGUMENTS, GOAL, INITIAL_FILES, PLAN
from covey.errors import CoveyError
from covey.operations.hub import ShowHub

_INTRODUCTION = """\
Three paired nodes, ash, birch and cedar, stand for three machines. Each has its own clone of a small shop.
ash hosts the hub, which hands out the steps of cedar's goal: plan it, build and review each part, and merge.
One part fails its review and is built again, and a worker and the hub are killed during the run.
The agents are scripts, not models. The nodes, the hub, git and the tests are real.
"""
_SECONDS_PER_PART = "1.5"
_HUB_ENVIRONMENT = {"COVEY_HUB_PORT": "0", "COVEY_HUB_EMBEDDINGS": "off", "COVEY_HUB_PATIENCE_SECONDS": "2"}


def run_swarm_demo(print_line: Callable[[str], None]) -> None:
    print_line(_INTRODUCTION)
    with start_cluster(_HUB_ENVIRONMENT) as cluster, contextlib.ExitStack() as exit_stack:
        SwarmDemo(cluster, exit_stack, print_line).run()


class SwarmDemo:
    """Submits the goal, kills a worker and the hub during the run, and tests the merged result."""

    def __init__(
        self, cluster: DemoCluster, exit_stack: contextlib.ExitStack, print_line: Callable[[str], None]
    ) -> None:
        self._cluster, self._exit_stack, self._print_line = cluster, exit_stack, print_line
        self._stderr_lines: queue.Queue[tuple[str, str | None]] = queue.Queue()
        self._root = Path(cluster.state_directories[NODE_LABELS[0]].path).parent
        self._environment = build_demo_environment(self._root)

    def run(self) -> None:
        host, *guests = NODE_LABELS
        python = Path(sys.executable).name
        self._create_clones()
        for label in NODE_LABELS:
            self._run_command(label, "init", "--yes", "--check", " ".join([python, *CHECK_ARGUMENTS]))
        self._run_command(host, "up", "--hub", "--work")
        (join_command,) = re.findall("covey (hub join .*)", self._run_command(host, "hub", "share"))
        for label in guests:
            self._run_command(label, *join_command.split())
        agent = python, "-P", "-m", "covey.demo.swarm_agent", _SECONDS_PER_PART
        workers = {label: self._start_command(label, "work", "--", *agent) for label in NODE_LABELS}
        for label, worker in workers.items():
            self._collect_stderr(label, worker)
        wait_until(
            lambda: all(node.call(ShowHub()).seats for node in self._cluster.nodes.values()), "join the hub"
        )

        requester = guests[-1]
        swarm = self._start_command(requester, "swarm", GOAL, "--merge", "--yes")
        self._collect_stderr("swarm", swarm)
        self._follow_progress(workers)
        answer = swarm.stdout.read().strip() if swarm.stdout else ""
        if swarm.wait(TIMEOUT_SECONDS):
            raise CoveyError("The demo's goal did not finish.")
        self._print_line(f"\nThe summary: {answer}\n\n{requester}$ git log --oneline --graph")
        self._print_line(self._run_program(requester, "git", "log", "--oneline", "--graph"))
        self._run_program(requester, sys.executable, *CHECK_ARGUMENTS)
        self._print_line(f"Checked: main passes its tests on {requester}. No clone has a git remote.")

    def _create_clones(self) -> None:
        origin, *others = NODE_LABELS
        for label in NODE_LABELS:
            self._get_clone(label).mkdir()
        for name, content in INITIAL_FILES.items():
            (self._get_clone(origin) / name).write_text(content, "utf-8", newline="\n")
        for arguments in (
            ["init", "--initial-branch=main"],
            ["add", "."],
            ["commit", "-m", "Start the shop"],
        ):
            self._run_program(origin, "git", *arguments)
        for label in others:
            self._run_program(label, "git", "clone", "--no-local", str(self._get_clone(origin)), ".")
            self._run_program(label, "git", "remote", "remove", "origin")

    def _follow_progress(self, workers: dict[str, subprocess.Popen[str]]) -> None:
        has_killed, part_titles = False, tuple(f"started: {part['title']}" for part in PLAN)
        while True:
            try:
                source, line = self._stderr_lines.get(timeout=TIMEOUT_SECONDS)
            except queue.Empty:
                raise CoveyError(f"The demo's agents did nothing for {TIMEOUT_SECONDS} s.") from None
            if source == "swarm":
                if line is None:
                    return
                self._print_line(line)
            elif line and line.endswith(part_titles) and not has_killed:
                self._print_line(
                    f"** Killing {source}'s worker in the middle of a part, and the hub with it **"
                )
                workers[source].kill()
                psutil.Process(self._cluster.nodes[NODE_LABELS[0]].call(ShowHub()).pid).kill()
                has_killed = True

    def _get_clone(self, label: str) -> Path:
        return self._root / f"shop-on-{label}"

    def _run_program(self, label: str, *command: str) -> str:
        result = subprocess.run(
            command, cwd=self._get_clone(label), env=self._environment, capture_output=True, text=True
        )
        if result.returncode:
            raise CoveyError(f"The demo's `{' '.join(command)}` failed: {result.stderr.strip()}")
        return result.stdout

    def _run_command(self, label: str, *arguments: str) -> str:
        process = self._start_command(label, *arguments)
        stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
        if process.returncode:
            raise CoveyError(stderr.strip().removeprefix("covey error: "))
        return stdout

    def _start_command(self, label: str, *arguments: str) -> subprocess.Popen[str]:
        command_line = " ".join(f'"{word}"' if " " in word else word for word in arguments)
        command_line = re.sub(r"(?<= -- ).*", "AGENT", re.sub(r"(?<=--token )\S+", "TOKEN", command_line))
        self._print_line(f"{label}$ covey {command_line}")
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", "covey", *arguments],
            cwd=self._get_clone(label),
            env=self._environment | {"COVEY_CONFIG_DIR": self._cluster.state_directories[label].path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self._exit_stack.enter_context(process)
        self._exit_stack.callback(process.kill)
        return process

    def _collect_stderr(self, source: str, process: subprocess.Popen[str]) -> None:
        def read_lines() -> None:
            # Raised if the demo has ended and closed the pipe.
            with contextlib.suppress(ValueError):
                for line in process.stderr or ():
                    self._stderr_lines.put((source, line.rstrip()))
            self._stderr_lines.put((source, None))

        threading.Thread(target=read_lines, daemon=True).start()
