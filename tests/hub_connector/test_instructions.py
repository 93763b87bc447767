"""Instructions and permissions for the steps of a hub's run."""

import json
import re
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from tests.hub_connector.harness import get_hub_credentials
from tests.support.acp import FAKE_AGENT_COMMAND
from tests.support.projects import write_executable
from tests.support.waiting import wait_until

pytestmark = pytest.mark.posix

_AGENT_SCRIPT = f"""#!{sys.executable}
import json, os, pathlib, sys, time
sys.path.append({str(Path(__file__).parents[2])!r})
from tests.hub_connector.harness import make_valid_result

task = json.loads(pathlib.Path(os.environ["COVEY_TASK_FILE"]).read_bytes())
with open("prompts", "a") as file:
    print(json.dumps([task["role"], sys.stdin.read()]), file=file, flush=True)
while not os.path.exists("resume"):
    time.sleep(0.02)
print(json.dumps(make_valid_result(task["result_schema"])), "COVEY_OUTCOME: done", sep="\\n")
"""


def test_owners_instructions_reach_the_running_step_and_every_later_one(hub_host, tmp_path):
    write_executable(tmp_path / "claude", _AGENT_SCRIPT)
    url, token = get_hub_credentials(hub_host)
    swarm_arguments = ("swarm", "Write a poem", "--mode", "pdri", "--yes")
    with (
        hub_host.spawn_command("work", "--as", "poet", "--", tmp_path / "claude", cwd=tmp_path) as worker,
        hub_host.spawn_command(*swarm_arguments, stderr=subprocess.PIPE, text=True) as swarm,
    ):
        try:
            run_id = re.search(r"task_\w+", swarm.stderr.readline())[0]
            wait_until((tmp_path / "prompts").exists)
            for text in ("No rhymes", "In Portuguese"):
                response = httpx2.post(
                    f"{url}/task/{run_id}/inject",
                    json={"instruction": text},
                    headers={"Authorization": f"Bearer {token}"},
                    trust_env=False,
                )
                assert response.json() == {"injected": 1}
            assert "in its next turn" in hub_host.run_command("say", "--to", "poet", "Two parts").stdout
            (tmp_path / "resume").touch()
            assert swarm.wait(60) == 0
        finally:
            swarm.kill()
            worker.terminate()

    (_, first_prompt), *turns = map(json.loads, (tmp_path / "prompts").read_text().splitlines())
    assert "No rhymes" not in first_prompt
    assert turns[0][0] == "planner"
    assert "The user's instruction for this task\nTwo parts" in turns[0][1]
    assert {"builder", "reviewer", "aggregator"} <= {role for role, _ in turns}
    heading = "## An instruction from the owner of this run"
    for _, prompt in turns:
        assert f"{heading}\nNo rhymes\n\n{heading}\nIn Portuguese" in prompt
        assert prompt.count("In Portuguese") == 1


def test_permission_request_of_a_step_is_a_task_that_a_user_approves(hub_host, tmp_path, monkeypatch):
    monkeypatch.setitem(hub_host.env, "SCRATCH", str(tmp_path))
    (tmp_path / "default.py").write_text('send_outcome([ask_permission("make"), ask_permission("make")])')

    def find_request():
        tasks = json.loads(hub_host.run_command("task", "list", "--json").stdout)
        return next((task["taskId"] for task in tasks if task.get("permission") == "run `make`"), None)

    worker_arguments = ("work", "--as", "asker", "--acp", "--", *FAKE_AGENT_COMMAND)
    with (
        hub_host.spawn_command(*worker_arguments, cwd=tmp_path) as worker,
        hub_host.spawn_command(
            "swarm", "Build", "--mode", "single", "--yes", stdout=subprocess.PIPE
        ) as swarm,
    ):
        try:
            for options in (), ("--deny",):
                hub_host.run_command("task", "approve", wait_until(find_request), *options)
            assert swarm.communicate(timeout=60)[0] == b"[True, False]\n"
        finally:
            swarm.kill()
            worker.terminate()
    assert "permit-" not in hub_host.run_command("task", "list", "--json").stdout
