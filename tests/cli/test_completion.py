"""Tab completion, in a real bash."""

import os
import subprocess

from tests.support import cli_runner as support
from tests.support.programs import COVEY_EXECUTABLE, require_program

cli_runner, cli_machine = support.cli_runner, support.cli_machine


def get_completions(machine, *lines):
    script = 'eval "$(covey completion bash)"\n' + "".join(
        f"COMP_WORDS=({line}); COMP_CWORD={len(line.split()) - 1}; COMPREPLY=(); _covey_completion covey\n"
        'echo "${COMPREPLY[*]}"\n'
        for line in lines
    )
    env = machine.env | {"PATH": os.path.dirname(COVEY_EXECUTABLE) + os.pathsep + os.environ["PATH"]}
    result = subprocess.run([require_program("bash"), "-c", script], env=env, capture_output=True, text=True)
    assert result.stderr == ""
    return result.stdout.splitlines()


def test_commands_tasks_keys_and_agents_are_completed(cli_runner):
    cli_runner("task", "add", "Parser", "--id", "parser")
    cli_runner("set", "plan", "B")
    with cli_runner.create_agent("reviewer"):
        lines = "covey task sh", "covey task show pa", "covey get p", "covey say --to r"
        assert get_completions(cli_runner.machine, *lines) == ["show", "parser", "plan", "reviewer"]


def test_completion_does_not_start_node(machine):
    stopped = machine()
    assert get_completions(stopped, "covey task show p") == [""]
    assert not stopped.path.exists()
