"""End-to-end tests of `covey swarm`."""

import json
import re
import signal
import subprocess
from pathlib import Path

import pytest

from covey.cli.commands.swarm.stall_detector import StallDetector
from covey.hubclient.runs import NewGoal
from tests.hub_connector.harness import make_valid_result, run_fake_agents


def test_up_prints_sign_in_link(hub_host):
    assert re.search(r"Sign in at http://127\.0\.0\.1:\d+/\S+", hub_host.greeting)


def test_goal_waits_for_agent_then_for_each_user_decision(hub_host, tmp_path):
    with hub_host.spawn_command(
        "swarm", "Write a \x1b[2J poem", "--mode", "PDRI", stderr=subprocess.PIPE, text=True
    ) as swarm:
        goal = re.search(r"task_\w+", swarm.stderr.readline())[0]
        notice = next(line for line in swarm.stderr if "agent" in line)
        assert notice == "Waiting for an agent to come online.\n"
        swarm.send_signal(signal.SIGINT)
        assert f"covey swarm --resume {goal}" in swarm.stderr.read()
    assert swarm.returncode == 130

    def answer_task(task):
        if task.role != "aggregator":
            return make_valid_result(task.result_schema)
        Path(task.folder, "poem.txt").write_text(text := f"Poem {task.last_error}".strip())
        return text

    (tmp_path / "poem.txt").write_text("mine")
    with run_fake_agents(hub_host, ["poet"], answer_task):
        pending_result = hub_host.run_command("swarm", "--resume", goal, check=False)
        assert (pending_result.returncode, pending_result.stdout) == (3, "")
        assert "The plan:\n  1. some text" in pending_result.stderr
        assert "\x1b" not in pending_result.stderr
        final_result = hub_host.run_command(
            "swarm", "--resume", goal, "--out", tmp_path, stdin="what?\nYes\ns\nrhyme\ny\n"
        )
    assert final_result.stdout == "Poem\nPoem rhyme\n"
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "poem.txt": "mine",
        "poem.2.txt": "Poem rhyme",
    }
    assert json.loads(hub_host.run_command("swarm", "--list", "--json").stdout)[0]["status"] == "settled"


@pytest.mark.anyio
async def test_stall_is_reported_after_a_grace_period_that_restarts_after_an_outage(owner_client):
    started = await owner_client.submit(NewGoal(title="Unclaimed", strategy="pdri"))
    run, detector = await owner_client.run(started.task_id), StallDetector()
    await owner_client.cancel(started.task_id)

    def is_reported(now):
        return "No agent can take the next step" in detector.describe_stall(run, now)

    assert [is_reported(now) for now in (100, 114, 115)] == [False, False, True]
    run.waiting_for[0].failure = "API key expired"
    assert "Its last agent stopped with: API key expired" in detector.describe_stall(run, 115)
    detector.reset_timer()
    assert [is_reported(now) for now in (200, 215)] == [False, True]


def test_invalid_input_prints_specific_errors(hub_host, machine):
    assert "covey up --hub" in machine().run_expecting_error("swarm", "Anything")
    assert "The goal is empty" in hub_host.run_expecting_error("swarm", " ")
    assert "credits" in hub_host.run_expecting_error("swarm", "Too dear", "--bounty", "1000000")
    assert "neither a URL nor a paired node" in hub_host.run_expecting_error("hub", "join", "example:7420")


def test_swarm_demo_verifies_its_answer(machine):
    output = machine().run_command("demo", "--swarm").stdout
    for expected in (
        "scripts, not models",
        "Killing",
        "scored 20",
        "Merged into main",
        "main passes its tests",
    ):
        assert expected in output


@pytest.mark.parametrize("review", ["zero", "unfinished"])
def test_yes_does_not_accept_answer_that_failed_review(hub_host, tmp_path, review):
    def answer_task(task):
        result = make_valid_result(task.result_schema)
        if task.role != "reviewer":
            return result
        return {"scores": [row | {"score": 0} for row in result["scores"]]} if review == "zero" else None

    with run_fake_agents(hub_host, [f"critic-{review}"], answer_task):
        result = hub_host.run_command(
            "swarm", "Write it", "--mode", "pdri", "--bounty", "5", "--yes", "--json", check=False
        )
    run = json.loads(result.stdout)["run"]
    assert (result.returncode, run["status"]) == (3, "awaiting_acceptance")
    assert run["review_failure"] in result.stderr
    assert "Accepted" not in result.stderr
    accepted = hub_host.run_command("swarm", "--resume", run["task_id"], stdin="y\n", cwd=tmp_path)
    assert "Accepted. Paid" in accepted.stderr
