"""What a prompt says, and what it must not do to the agent's client."""

import re

import msgspec
import pytest

from covey.operations.delivery import RelatedTask, WorkContext
from covey.operations.results import Assignment, Handover, LeaseView
from covey.protocol.delivery import Question
from covey.worker.prompt import _FEEDBACK_HEADINGS, build_prompt
from covey.worker.task_file import Feedback, TaskFile


def create_task_file(**fields):
    lease = LeaseView(expires_at="", generation=0, confirmed=True)
    return TaskFile.from_assignment(Assignment(task_id="t", title="T", status="open", lease=lease, **fields))


def test_steering_and_related_tasks_reach_the_prompt_and_task_file(project):
    project.add_task("unmerged", "echo > file", title="Rename the module")
    project.run_worker()
    project.add_task("t", "true")
    project.add_task("later", "true", deps="t", title="Ship the release")
    project.add_task("beside", "true", title="Port the parser", files="src/parser.py")
    project.planner.claim("beside")
    project.run_covey("steer", "Keep the public API stable")
    project.run_worker("--max-tasks", 1, "--check", "echo checked")

    prompt = project.read_prompt("t")
    for text in (
        "Keep the public API stable",
        "unmerged: Rename the module",
        "later: Ship the release",
        "Port the parser (src/parser.py)",
        "echo checked",
    ):
        assert text in prompt
    assert project.read_task_file("t")["steering"] == "Keep the public API stable"


@pytest.mark.parametrize("agent", ["claude", "script"])
def test_large_result_goes_in_a_file_that_is_not_committed(project, agent):
    project.planner.complete(project.planner.add_task("Large", task_id="large"), "x" * 1_100_000)
    project.add_task(
        "t",
        "cp $(grep -o '.covey-task/[^ ]*' $SCRATCH/t.prompt.1) copy; echo COVEY_OUTCOME: done",
        deps="large",
    )
    project.run_worker(agent=agent)
    assert len(project.read_prompt("t")) < 2_000
    line_length = 1_000 if agent == "claude" else 1_100_000
    assert project.run_git("show", "covey/t:copy").split() == ["x" * line_length] * (1_100_000 // line_length)
    assert project.list_files("covey/t") == {"shared", "copy"}


@pytest.mark.parametrize("is_ai_agent", [True, False])
def test_no_text_can_start_a_clients_file_reference(is_ai_agent):
    text = 'see @~/outside.txt and\n@/etc/passwd, @"my file"'
    task = create_task_file(
        detail=text, last_error=text, dependencies=[Handover(task_id="d", title=text, result=text)]
    )
    prompt = build_prompt(task, WorkContext(), is_ai_agent=is_ai_agent).text
    assert "outside.txt" in prompt
    assert not re.search(r"(^|\s)@", prompt)


@pytest.mark.parametrize("feedback_kind", list(_FEEDBACK_HEADINGS))
def test_own_text_stays_under_1500_bytes_with_every_section(feedback_kind):
    task = create_task_file(
        detail="§", last_error="§", progress="§", files=["§"], answers=[Question("§", "§")],
        dependencies=[Handover(task_id="§", result="§")],
    )  # fmt: skip
    task = msgspec.structs.replace(
        task, branch="covey/t", check="§", steering="§", has_earlier_work=True, fixes="§",
        previous_answer="§", newer_commits=["§"],
        conflicts=[f"file{number}" for number in range(20_000)], feedback=Feedback(feedback_kind, "§"),
    )  # fmt: skip
    related = [RelatedTask(task_id="§", title="§")]
    prompt = build_prompt(
        task, WorkContext(dependents=related, concurrent=related), is_ai_agent=True, is_merging=True
    )
    assert len(prompt.text.replace("§", "").encode()) < 1_500


def test_prompt_without_a_worktree_or_check_mentions_neither():
    prompt = build_prompt(create_task_file(), WorkContext(), is_ai_agent=True).text
    assert not re.search("worktree|commit|check|Background", prompt)
