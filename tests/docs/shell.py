"""Runs the code blocks from the docs in a shell, with an isolated home directory."""

import itertools
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from tests.support.acp import write_fake_programs
from tests.support.machines import Machine
from tests.support.programs import COVEY_EXECUTABLE, require_program
from tests.support.repositories import create_repository
from tests.support.waiting import wait_until

_LONG_RUNNING_COMMAND = re.compile(r"covey (hub serve|sealed runner|inbox --follow|work (?!.*--until-empty))")
_FAKE_AGENT_COMMAND = f'exec "{sys.executable}" -IS "{Path(__file__).with_name("fake_agent.py")}"'
_FAKE_PROGRAMS = {"codex": _FAKE_AGENT_COMMAND, "pip": ""}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


class ShellMachine(Machine):
    """A machine with its own home directory, a repository, and fake agent programs on its PATH."""

    def __init__(self, root, label):
        super().__init__(root / label, ".covey", hub_port=0, hub_embeddings="off", hub_patience_seconds=1)
        self.home = root / label
        self.cwd = create_repository(self.home / "shop")
        write_fake_programs(programs := self.home / "bin")
        (programs / "default.py").write_text(f"send_text(run_command({_FAKE_AGENT_COMMAND!r}))")
        for name, line in _FAKE_PROGRAMS.items():
            (programs / name).write_text(f"#!/bin/sh\n{line}\n")
            (programs / name).chmod(0o755)
        path = os.pathsep.join([str(programs), str(Path(COVEY_EXECUTABLE).parent), os.environ["PATH"]])
        self.env |= {
            "HOME": str(self.home),
            "PATH": path,
            "COVEY_PEER_LABEL": label,
            "SCRATCH": str(programs),
        }
        for name in ("COVEY_CONFIG_DIR", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "XDG_CONFIG_HOME"):
            self.env.pop(name, None)
        self._background_processes = []

    def write_files(self, files):
        for name, text in files.items():
            (self.cwd / name).parent.mkdir(exist_ok=True)
            (self.cwd / name).write_text(text)

    def run_block(self, block, stdin=""):
        """Run `block` and return its output. Long-running commands are started in the background."""
        output = ""
        for is_long_running, lines in itertools.groupby(
            block.splitlines(), lambda line: bool(_LONG_RUNNING_COMMAND.match(line))
        ):
            script = "\n".join(lines)
            output += (
                self._start_in_background(script)
                if is_long_running
                else self._run_to_completion(self._build_bash_command(script), stdin)
            )
        return output

    def run_python(self, code):
        return self._run_to_completion([sys.executable, "-c", code], "")

    def stop_background_processes(self):
        while self._background_processes:
            process = self._background_processes.pop()
            process.terminate()
            process.wait(30)

    def _build_bash_command(self, script):
        return [require_program("bash"), "-eo", "pipefail", "-c", script]

    def _run_to_completion(self, command, stdin):
        result = subprocess.run(
            command, env=self.env, cwd=self.cwd, input=stdin, capture_output=True, text=True, timeout=45
        )
        assert result.returncode == 0, f"{command[-1]}\n{result.stdout}{result.stderr}"
        return result.stdout

    def _start_in_background(self, line):
        output_path = self.home / f"terminal-{len(self._background_processes)}"
        with output_path.open("w") as file:
            streams = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = subprocess.Popen(
                self._build_bash_command(f"exec {line}"), env=self.env, cwd=self.cwd, **streams
            )
        self._background_processes.append(process)
        output = wait_until(output_path.read_text)
        assert "covey error" not in output
        return output
