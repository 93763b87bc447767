"""Review comments send a task back to its agent, and keep it out of the merge queue meanwhile."""

import asyncio
import subprocess

import pytest

from covey.operations.delivery import InstructTask
from covey.protocol.review import ReviewComment, format_review
from tests.support.acp import add_acp_task, run_acp_worker, set_acp_script
from tests.support.teams import team as team
from tests.support.teams import wait_for_task
from tests.support.waiting import wait_until


def test_comments_reach_the_same_conversation_with_their_code(project):
    script = r'write_file("shared", "one\n```\nthree\n"); send_outcome("Count")'
    add_acp_task(project, "t", script)
    run_acp_worker(project)
    commit = project.get_task("t").commit
    for location, error in (("absent:1", "has no file absent"), ("shared:4", "last line is 3")):
        assert error in project.run_covey("task", "review", "t", "-c", location, "Why?", status=1)

    comments = ("-c", "shared:2-3", "Use digits", "-c", "shared:-1", "Keep this", "-c", "shared", "Rename it")
    assert '"t" continues as "t-retry"' in project.run_covey("task", "review", "t", "Nearly", *comments)
    assert '"t" continues as "t-retry"' in project.run_covey("task", "review", "t", "And be brief")
    assert project.run_merge()["merged"] == []
    script = """
        assert len(history) == 1
        write_file("shared", open("shared").read().replace("three", "3"))
        send_outcome("Use digits")
    """
    set_acp_script(project, "t-retry", script)
    run_acp_worker(project)

    prompt = project.read_prompt("t-retry")
    assert (
        f"## The user's instruction for this task\nI reviewed your commit {commit[:12]}, and request changes."
        '\n\nNearly\n\n### On "shared", lines 2-3\n````\n```\nthree\n````\nUse digits'
        '\n\n### On "shared", line 1 of the old version, which you removed\n```\nstart\n```\nKeep this'
        '\n\n### On "shared"\nRename it'
    ) in prompt
    assert prompt.index("Rename it") < prompt.index("And be brief")
    assert project.run_merge()["merged"] == ["t-retry"]
    assert project.run_git("show", "main:shared") == "one\n```\n3"
    assert project.run_git("rev-parse", "main^") == commit


@pytest.mark.parametrize(
    ("command", "check_status"),
    [(("review", "a", "No"), 0), (("review", "a", "No"), 1), (("approve", "a", "--deny"), 0)],
)
def test_task_that_is_withdrawn_during_the_check_is_not_merged(project, command, check_status):
    project.add_task("a", "touch a")
    project.add_task("after-a", "touch after-a", deps="a")
    project.add_task("b", "touch b")
    project.run_worker()
    check = (
        'touch "$SCRATCH/checking"; until [ -e "$SCRATCH/resume" ]; do sleep 0.02; done; '
        f"[ ! -e a ] || exit {check_status}"
    )
    with project.machine.spawn_command("merge", "--check", check, stdout=subprocess.DEVNULL):
        try:
            wait_until((project.scratch / "checking").exists)
            project.run_covey("task", *command)
        finally:
            (project.scratch / "resume").touch()

    assert project.list_files() == {"shared", "b"}
    assert not project.get_task("a").fixed_by


def test_commit_that_is_stacked_on_one_that_was_sent_back_waits_for_the_rework(project):
    project.run_git("switch", "--create", "shared-checkout")
    with project.open_agent("agent") as agent:

        def complete_next_task(files):
            task = agent.next_task()
            project.commit_files(files)
            agent.complete(task.task_id, "Done")

        for task_id in ("a", "b"):
            project.add_task(task_id, "")
            complete_next_task({task_id: "draft"})
        project.run_covey("task", "review", "a", "Finish it")
        project.run_git("switch", "main")
        assert project.run_merge()["unmerged"]["b"]["reason"] == "it waits for a"
        project.run_git("switch", "shared-checkout")
        complete_next_task({"a": "final"})
    project.run_git("switch", "main")
    assert project.run_merge()["merged"] == ["b", "a-retry"]


def test_review_from_another_machine_and_not_from_a_worker(team):
    ada, bob = team.add_member("ada"), team.add_member("bob")
    team.connect_members()
    ada.add_task("t", f"echo draft > notes; ! {ada.covey_executable} task review t Mine")
    ada.run_worker()
    wait_for_task(bob, "t")

    bob.run_covey("task", "review", "t", "-c", "notes:1", "Finish it")
    wait_for_task(ada, "t-retry", lambda task: task.status == "open")
    ada.set_script("t-retry", "echo final >> notes")
    ada.run_worker()

    assert '"notes", line 1\n```\ndraft\n```\nFinish it' in ada.read_prompt("t-retry")
    assert "Mine" not in ada.read_prompt("t-retry")
    wait_for_task(bob, "t-retry")
    assert bob.run_merge()["merged"] == ["t-retry"]
    assert bob.run_git("show", "main:notes") == "draft\nfinal"


def test_long_review_is_stored_in_parts_which_a_model_can_read_whole(project):
    project.add_task("t", "")
    comments = [
        ReviewComment(path="a", line=line, code="\x01" * 9000, text=f"{line} " + "é" * 3990)
        for line in range(1, 21)
    ]
    with project.machine.open_client(is_user=True) as client:
        client.call(InstructTask(task_id="t", commit="abc", comments=comments))
    parts = [instruction.text for instruction in project.get_task("t").instructions]
    assert parts == format_review("abc", "", comments)

    async def read_as_model():
        async with project.machine.connect_agent("model") as agent:
            assignment = await agent.call_tool("next_task")
            return assignment, await agent.call_tool("list_tasks", task_id="t", cursor="instructions:0")

    assignment, page = asyncio.run(read_as_model())
    assert "cursor='instructions:0'" in assignment
    assert 'repeat with cursor="instructions:' in page
