"""The default demo: scripted agents take a backlog on a small git repository to a passing branch."""

import contextlib
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from covey.demo.delivery_agent import INITIAL_FILES, PLAN
from covey.demo.environment import build_demo_environment
from covey.errors import CoveyError

_TEST_ARGUMENTS = ("-B", "-m", "unittest", "-q")


def run_delivery_demo(print_line: Callable[[str], None]) -> None:
    print_line(
        "The agents in this demo are scripted. Covey, git and the tests are real, in a temporary directory."
    )
    with tempfile.TemporaryDirectory(prefix="covey-demo-", ignore_cleanup_errors=True) as temporary_directory:
        shell = _DemoShell(Path(temporary_directory), print_line)
        for name, content in INITIAL_FILES.items():
            (shell.repository / name).write_text(content, "utf-8")
        for arguments in (
            ["init", "--initial-branch=main"],
            ["add", "."],
            ["commit", "-m", "Start the shop"],
        ):
            shell.run_quietly(["git", *arguments])
        (shell.repository.parent / "plan.csv").write_text(PLAN, "utf-8")
        python = Path(sys.executable).name
        try:
            shell.show_command(["covey", "init", "--yes", "--check", " ".join([python, *_TEST_ARGUMENTS])])
            shell.show_command(["covey", "task", "add", "--file", "../plan.csv"])
            agent = [python, "-P", "-m", "covey.demo.delivery_agent"]
            shell.show_command(["covey", "work", "--jobs", "3", "--merge", "--until-empty", "--", *agent])
            shell.show_command(["covey", "task", "list", "--all"])
            shell.show_command(["git", "log", "--oneline", "--graph"])
            shell.show_command([python, *_TEST_ARGUMENTS])
        finally:
            with contextlib.suppress(CoveyError):
                shell.run_quietly(["covey", "stop"])
    print_line("\nThe check caught a false claim, a fix task resolved a conflict, and main passes its tests.")


class _DemoShell:
    """Runs commands in the demo's repository, apart from the user's own Covey and git settings."""

    def __init__(self, root: Path, print_line: Callable[[str], None]) -> None:
        self.repository = root / "shop"
        self.repository.mkdir()
        self._print_line = print_line
        self._environment = {
            name: value
            for name, value in build_demo_environment(root).items()
            if not name.startswith(("COVEY_", "P2PA_"))
        }
        self._environment |= {"COVEY_CONFIG_DIR": str(root / "state"), "COVEY_NETWORK": "local"}
        self._environment["COVEY_NOTIFY_DESKTOP"] = "false"

    def show_command(self, command: Sequence[str]) -> None:
        self._print_line(f"\n$ {shlex.join(command)}")
        self._run_command(command, self._print_line)

    def run_quietly(self, command: Sequence[str]) -> None:
        self._run_command(command, lambda _line: None)

    def _run_command(self, command: Sequence[str], on_line: Callable[[str], None]) -> None:
        programs = {
            "covey": [sys.executable, "-P", "-m", "covey"],
            Path(sys.executable).name: [sys.executable],
        }
        last_line = ""
        with subprocess.Popen(
            [*programs.get(command[0], command[:1]), *command[1:]],
            cwd=self.repository,
            env=self._environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as process:
            for line in process.stdout or ():
                on_line(last_line := line.rstrip())
        if process.returncode:
            raise CoveyError(
                f"The demo's `{shlex.join(command)}` exited with status {process.returncode}: {last_line}"
            )
