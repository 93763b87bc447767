"""Each real client reads and writes the files of a hub's step."""

import subprocess

import pytest

from tests.clients.real_clients import ClaudeCode, Codex
from tests.clients.scripted_model import ToolCall
from tests.clients.test_delivery import DONE, harness  # noqa: F401

pytestmark = pytest.mark.timeout(400)


@pytest.mark.parametrize("options", [[], ["--worktree"]], ids=["checkout", "worktree"])
def test_client_reads_and_writes_the_task_directory(harness, tmp_path, options):  # noqa: F811
    client, machine = harness.client, harness.project.machine
    machine.env |= {"COVEY_HUB_PORT": "0", "COVEY_HUB_EMBEDDINGS": "off"}
    machine.stop_node()
    machine.run_command("up", "--hub", "--work")
    (tmp_path / "input.txt").write_text("INPUT-TEXT\n")

    def script():
        (directory,) = harness.project.repository.glob(".covey-task-*/files")
        assert subprocess.check_output(["git", "status", "--porcelain"], cwd=directory) == b""
        assert "INPUT-TEXT" in (yield harness.build_read_call(str(directory / "input.txt"), 1))
        if isinstance(client, Codex):
            yield client.build_shell_call(f"echo written > {directory}/output.txt")
        else:
            tool = "Write" if isinstance(client, ClaudeCode) else "write_file"
            yield ToolCall(tool, {"file_path": str(directory / "output.txt"), "content": "written\n"})
        yield f"Wrote it{DONE}"

    arguments = ["swarm", "Copy it", "--mode", "single", "--file", "input.txt", "--yes", "--out", "out"]
    with machine.spawn_command(*arguments, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as swarm:
        try:
            next(line for line in swarm.stderr if line.startswith("Goal "))
            harness.run_worker(script(), *options)
            swarm.communicate(timeout=60)
        finally:
            swarm.kill()

    assert (tmp_path / "out/output.txt").read_text() == "written\n"
