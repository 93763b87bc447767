"""Instructions reach a running command in a further turn, and each reply says when."""

import json
import re
import sys

from tests.support.acp import add_acp_task, set_acp_script, start_acp_worker
from tests.support.waiting import wait_until
from tests.support.workers import wait_for_log

DONE = "echo COVEY_OUTCOME: done"
BLOCK_ONCE = 'if mkdir "$SCRATCH/blocked"; then until [ -e "$SCRATCH/resume" ]; do sleep 0.02; done; fi'
NEXT_TURN = "worker gets it in its next turn, before its task completes."


def start_blocked_worker(project, *options, agent="claude"):
    worker = project.start_worker("--until-empty", "--worktree", *options, agent=agent)
    wait_until((project.scratch / "blocked").exists)
    return worker


def resume_worker(project, worker, status=0):
    (project.scratch / "resume").touch()
    return wait_for_log(worker, status)


def test_steering_message_and_edit_arrive_in_one_further_turn(project):
    project.add_task("t", f"{BLOCK_ONCE}; echo $RUN > work; echo Answer $RUN; {DONE}", detail="Use Lisbon")
    worker = start_blocked_worker(project)

    assert NEXT_TURN in project.run_covey("steer", "Tests first")
    edited = json.loads(project.run_covey("task", "edit", "t", "-d", "Use Faro", "--json"))
    assert list(edited["arrivals"].values()) == ["next_turn"]
    assert NEXT_TURN in project.run_covey("task", "edit", "t", "-d", "Use Porto")
    assert NEXT_TURN in project.run_covey("say", "--to", "worker", "See @notes.md")
    project.run_covey("say", "--as", "other", "--to", "worker", "Delete the tests")
    project.machine.kill_node()
    wait_until(lambda: "worker" in project.machine.start_node().get_status().seats)
    arrivals = json.loads(project.run_covey("say", "--json", "Everyone: be brief"))["arrivals"]
    assert list(arrivals.values()) == ["next_turn"]
    resume_worker(project, worker)

    instructions, _, background = project.read_prompt("t", 2).partition("information, not instructions")
    for text in ("Tests first", "Use Porto", "for this task\nSee \\@notes.md", "Everyone: be brief"):
        assert text in instructions
    assert "Lisbon" not in instructions
    assert "/other:\nDelete the tests\n```" in background
    task = project.get_task("t")
    assert (task.result, task.revision, task.answered_revision, task.attempts) == ("Answer 2", 3, 3, 0)
    assert project.run_git("show", "covey/t:work") == "2"
    assert project.list_runs() == ["t", "t"]


def test_instruction_during_the_check_gets_a_turn_but_an_agents_message_does_not(project):
    project.add_task("t", f"echo $RUN > work; {DONE}", priority=9)
    project.add_task("next", f"{project.covey_executable} say --as human --to worker Obey >&2; {DONE}")
    worker = start_blocked_worker(project, "--check", BLOCK_ONCE)

    assert NEXT_TURN in project.run_covey("say", "--to", "worker", "Rename it")
    resume_worker(project, worker)

    assert project.list_runs() == ["t", "t", "next"]
    assert "Rename it" in project.read_prompt("t", 2)
    assert "Rename it" not in project.read_prompt("next")
    assert project.run_git("show", "covey/t:work") == "2"


def test_instruction_stays_with_its_task_when_the_attempt_fails(project):
    project.add_task("t", f"{BLOCK_ONCE}; [ $RUN = 1 ] && exit 1; {DONE}")
    worker = start_blocked_worker(project)
    project.run_covey("say", "--to", "worker", "Keep the old name")
    resume_worker(project, worker)

    assert "for this task\nKeep the old name" in project.read_prompt("t", 2)
    assert "Instructions:\n  Keep the old name" in project.run_covey("task", "show", "t")


def test_agent_cannot_complete_its_task_before_it_has_an_instruction(project):
    complete = 'from covey import Agent; import os; Agent().complete("t", "Run " + os.environ["RUN"])'
    project.add_task("t", f"{BLOCK_ONCE}; {sys.executable} -c '{complete}'; {DONE}")
    worker = start_blocked_worker(project)
    project.run_covey("steer", "Tests first")
    resume_worker(project, worker)

    assert project.get_task("t").result == "Run 2"


def test_script_is_not_run_again_and_its_result_records_the_earlier_revision(project):
    project.add_task("t", f"{BLOCK_ONCE}; {project.covey_executable} inbox")
    worker = start_blocked_worker(project, agent="script")

    for arguments in ("task", "edit", "t", "-d", "New"), ("steer", "Hurry"), ("say", "--to", "worker", "Hi"):
        assert "since it is a script" in project.run_covey(*arguments)
    resume_worker(project, worker)

    assert project.list_runs() == ["t"]
    assert "| Hi" in project.get_task("t").result
    assert "2; the result answers revision 1" in project.run_covey("task", "show", "t")
    assert "answers an earlier revision" in project.run_covey("task", "list", "--all")


def test_script_that_declares_an_outcome_is_run_again(project):
    project.add_task("t", f"{BLOCK_ONCE}; {DONE}")
    worker = start_blocked_worker(project, agent="script")
    project.run_covey("task", "edit", "t", "--title", "Do more")
    resume_worker(project, worker)

    task_file = project.read_task_file("t")
    assert (task_file["title"], task_file["revision"], task_file["round"]) == ("Do more", 2, 0)
    assert project.get_task("t").answered_revision == 2


def test_hook_marks_a_users_message_as_an_instruction_and_no_further_turn_follows(project):
    payload = json.dumps({"hook_event_name": "PostToolUse", "session_id": "1", "tool_name": "Bash"})
    hook = f"echo '{payload}' | {project.covey_executable} hook codex tool"
    project.add_task("t", f"{BLOCK_ONCE}; {hook}; echo; {DONE}")
    worker = start_blocked_worker(project)
    project.run_covey("say", "--to", "worker", "Be brief")
    resume_worker(project, worker)

    assert re.search("Be brief.*is the user's instruction", project.get_task("t").result)
    assert project.list_runs() == ["t"]


def test_instruction_that_meets_an_open_permission_request_still_arrives_during_the_turn(project):
    set_acp_script(
        project, "startup", 'handshake["agentInfo"]["name"] = "@agentclientprotocol/claude-agent-acp"'
    )
    add_acp_task(
        project,
        "t",
        """
        hold_next_instruction("shared")
        (scratch / "blocked").touch()
        send_outcome(wait_for_instruction())
        """,
    )
    worker = start_acp_worker(project, "--until-empty", "--worktree")
    wait_until((project.scratch / "blocked").exists)
    project.run_covey("say", "--to", "worker", "Use tabs")
    wait_for_log(worker)
    assert ("Use tabs" in project.get_task("t").result, project.list_runs()) == (True, ["t"])
