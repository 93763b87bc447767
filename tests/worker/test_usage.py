"""Tokens, cost and their limits, with a script that prints the JSON stream of Claude Code."""

import contextlib
import json
import shlex
import subprocess

import pytest

from tests.hub_connector.harness import HUB_SETTINGS
from tests.support.machines import Machine
from tests.support.waiting import wait_until
from tests.support.workers import read_log_until, wait_for_log

HANG = "sleep 60 & wait"


def print_record(record):
    """Return the shell command that prints `record`, with a unique id in place of _RUN_."""
    return f"""printf '%s\\n' {shlex.quote(json.dumps(record))} | sed "s/_RUN_/$COVEY_TASK_ID.$RUN/"\n"""


def print_request(input_tokens, request_id="request", session_id="_RUN_"):
    usage = {"input_tokens": input_tokens - 10, "cache_read_input_tokens": 10, "output_tokens": 1}
    content = [{"type": "text", "text": "Working."}]
    message = {"id": request_id, "content": content, "usage": usage}
    return print_record({"type": "assistant", "message": message, "session_id": session_id})


def print_result(input_tokens, cost_usd, outcome="done", earlier_tokens=(0, 0), session_id="_RUN_"):
    """`cost_usd` includes the earlier runs of the session, whose tokens are `earlier_tokens`."""
    totals = {"inputTokens": earlier_tokens[0] + input_tokens, "outputTokens": earlier_tokens[1] + 20}
    record = {"type": "result", "result": f"Text\nCOVEY_OUTCOME: {outcome}", "session_id": session_id}
    record["usage"] = {"input_tokens": input_tokens, "output_tokens": 20}
    return print_record(record | {"total_cost_usd": cost_usd, "modelUsage": {"model": totals}})


# Like Claude Code, it reports its cost and fails once it has used what --max-budget-usd gave it.
SPEND_ALLOWANCE = f"""for option; do case $option in --max-budget-usd=*) cost=${{option#*=}};; esac; done
    {print_result(100, 12345).strip()} | sed "s/12345/$cost/"; exit 1"""


def read_usage(machine, *options):
    return json.loads(machine.run_command("usage", "--json", *options).stdout)


def test_usage_is_counted_once_through_a_crash_and_a_resumed_session(project):
    project.add_task(
        "task",
        f"""case $RUN in
        1) {print_request(100, session_id="resumed") * 2}{HANG};;
        2) {print_result(200, 0.25, "failed", (100, 20), "resumed")};;
        3) {print_request(300, session_id="resumed")}{print_result(300, 0.75, "done", (300, 40), "resumed")};;
        esac""",
    )
    worker = project.start_worker(agent="claude")
    wait_until(lambda: read_usage(project.machine)["total"].get("inputTokens"))
    worker.kill()
    worker.wait()
    project.machine.kill_node()
    project.machine.start_node()
    assert "Total: tokens 101+, cost unknown." in project.run_covey("usage")

    log = project.run_worker(agent="claude")

    assert "Used: tokens 540, cost $0.75." in log
    report = read_usage(project.machine)
    lower_bound = {"hasUnreportedTokens": True, "hasUnreportedCost": True}
    assert [attempt["usage"] for attempt in report["attempts"]] == [
        {"inputTokens": 100, "outputTokens": 1} | lower_bound,
        {"inputTokens": 200, "outputTokens": 20, "costUsd": 0.25},
        {"inputTokens": 300, "outputTokens": 20, "costUsd": 0.5},
    ]
    total = {"inputTokens": 600, "outputTokens": 41, "costUsd": 0.75} | lower_bound
    assert (
        report["total"] == json.loads(project.run_covey("task", "show", "task", "--json"))["usage"] == total
    )
    assert report["agents"] == [{"name": "claude", "attemptCount": 3, "usage": total}]
    assert "tokens 641+, cost $0.75+" in project.run_covey("task", "show", "task")


def test_worker_warns_and_stops_at_its_limit_and_keeps_a_finished_answer(project):
    for task_id in ("a", "b", "c", "d"):
        project.add_task(task_id, print_result(100, 0.4))

    log = project.run_worker("--max-cost", "1", agent="claude")

    assert "warning: this worker has used $0.80 of $1.00" in log
    assert "stopping: this worker has used $1.20 of $1.00" in log
    assert [project.get_task(task_id).status for task_id in "abcd"] == ["done", "done", "done", "open"]


def test_jobs_share_the_limit_on_cost_and_a_task_continues_after_its_share(project):
    command = "work", "--until-empty", "--jobs", 3, "--max-cost", 3, "--", project.scratch / "claude", "-p"
    project.add_task("long", f"if [ $RUN = 1 ]; then {SPEND_ALLOWANCE}; fi; {print_result(100, 0.5)}")
    assert "cost $1.50" in project.run_covey(*command)
    assert (project.get_task("long").status, project.get_task("long").attempts) == ("done", 0)

    wait_for_all = 'until [ "$(ls "$SCRATCH" | grep -c ^started)" = 3 ]; do sleep 0.02; done'
    for task_id in "abc":
        project.add_task(task_id, f'touch "$SCRATCH/started-{task_id}"; {wait_for_all}; {SPEND_ALLOWANCE}')
    assert "cost $3.00" in project.run_covey(*command)


def test_worker_limit_stops_a_running_agent_and_keeps_its_work(project):
    project.add_task("task", f"echo started > partial; {print_request(2000)}{HANG}")

    project.run_worker("--max-tokens", "2k", agent="claude")

    task = project.get_task("task")
    assert (task.status, task.attempts, task.question) == ("open", 0, "")
    assert "partial" in project.list_files("covey/task")


def test_task_waits_at_its_limit_until_a_user_raises_it(project):
    project.planner.set("started", True)
    project.run_covey("task", "add", "--id", "task", "--max-tokens", "1000", "Do it")
    project.set_script(
        "task",
        f"""if [ $RUN = 1 ]; then
            echo started > partial
            {shlex.quote(str(project.covey_executable))} task edit task --max-tokens 0 2> "$SCRATCH/refusal"
            {print_request(850)}until [ -e "$SCRATCH/warned" ]; do sleep 0.02; done
            {print_request(200, "second")}{HANG}
        fi
        test -e partial && {print_result(100, 0.1)}""",
    )
    worker = project.start_worker("--worktree", "--until-empty", agent="claude")
    read_log_until(worker, "warning: this task has used 851 of 1,000 tokens")
    (project.scratch / "warned").touch()
    wait_for_log(worker)
    assert "Only a user" in (project.scratch / "refusal").read_text()

    project.run_covey("task", "answer", "task", "Go on")
    project.run_worker(agent="claude")
    assert "It still waits" in project.run_covey("task", "edit", "task", "--max-tokens", "1001")
    assert "Over its budget:\n  It has used 1,052+ of 1,001 tokens" in project.run_covey(
        "task", "show", "task"
    )
    task = project.get_task("task")
    assert task.question.endswith("covey task edit task --max-tokens N")
    assert (task.attempts, project.list_runs()) == (0, ["task"])

    project.run_covey("task", "edit", "task", "--max-tokens", "1M")
    project.run_worker(agent="claude")
    assert project.get_task("task").status == "done"


def test_crash_is_not_diagnosed_from_the_output_of_a_tool(project):
    result = {"type": "tool_result", "tool_use_id": "1", "content": "HTTP 429 Too Many Requests"}
    project.add_task("task", print_record({"type": "user", "message": {"content": [result]}}) + "exit 1")

    log = project.run_worker("--max-tasks", "1", "--max-time", "30", agent="claude")

    assert "failed attempt 1: The command exited with status 1\n" in log


def test_unreported_usage_is_announced_and_never_shown_as_zero(project):
    (project.scratch / "codex").symlink_to(project.scratch / "script")
    project.add_task("plain", "true")
    assert "script reports neither tokens nor cost" in project.run_worker("--max-cost", "1")
    assert "Total: tokens unknown, cost unknown." in project.run_covey("usage")

    answer = {"type": "item.completed", "item": {"type": "agent_message", "text": "COVEY_OUTCOME: done"}}
    usage = {"type": "turn.completed", "usage": {"input_tokens": 900, "output_tokens": 100}}
    project.add_task("tokens", print_record(answer) + print_record(usage))
    log = project.run_worker("--max-cost", "1", agent="codex")

    assert log.index("codex reports tokens but no cost") < log.index("ready as")
    assert "Total: tokens 1,000+, cost unknown." in project.run_covey(
        "usage", "--by", "attempt", "--days", "2"
    )


@pytest.mark.parametrize("option", ["--max-cost=0", "--max-cost=nan", "--max-cost=1,5", "--max-tokens=1.5"])
def test_invalid_limit_is_refused(tmp_path, option):
    assert option.partition("=")[0] in Machine(tmp_path, "laptop").run_expecting_error(
        "work", option, "--", "true"
    )


@pytest.fixture
def start_machine(project):
    """Return a function that starts another node, which can run the scripts of `project`."""
    with contextlib.ExitStack() as cleanup:

        def start(label, *arguments, **settings):
            machine = Machine(project.scratch, label, **settings)
            machine.env["SCRATCH"] = str(project.scratch)
            cleanup.callback(machine.stop_node)
            machine.run_command("up", *arguments)
            return machine

        yield start


def test_usage_replicates_and_the_transcript_stays_where_it_ran(project, start_machine):
    desktop = start_machine("desktop")
    project.machine.pair_with(desktop)
    project.add_task("task", "echo LOCAL-ONLY >&2\n" + print_result(100, 0.004), anywhere=True)
    wait_until(lambda: "task" in desktop.run_command("task", "list").stdout.split())

    desktop.run_command("work", "--until-empty", "--", project.scratch / "claude")

    wait_until(lambda: project.get_task("task").status == "done")
    assert read_usage(project.machine)["tasks"] == read_usage(desktop)["tasks"]
    assert "Total: tokens 120, cost $0.004." in project.run_covey("usage")
    assert "ran on desktop" in project.run_covey("task", "log", "task", status=1)
    assert not any(
        b"LOCAL-ONLY" in path.read_bytes() for path in project.machine.path.rglob("*") if path.is_file()
    )
    assert "LOCAL-ONLY" in desktop.run_command("task", "log", "task").stdout
    project.run_covey("task", "delete", "task")
    wait_until(lambda: not any(desktop.path.glob("transcripts/*")))
    assert read_usage(desktop)["total"]["costUsd"] == 0.004


def test_run_pauses_at_its_limit_and_continues_once_that_is_raised(project, start_machine):
    host = start_machine("host", "--hub", "--work", **HUB_SETTINGS)
    agent_path = project.scratch / "claude"
    agent_path.write_text(
        f"""#!/bin/sh
        echo run >> "$SCRATCH/runs"
        RUN=$(grep -c run "$SCRATCH/runs")
        [ $RUN != 1 ] || {{ {print_request(5000)}{HANG}; }}
        {print_result(100, 0.5)}"""
    )
    with host.spawn_command("work", "--", agent_path, stderr=subprocess.PIPE, text=True) as worker:
        try:
            paused = host.run_command(
                "swarm", "Write", "--mode", "single", "-y", "--max-tokens", "4k", check=False
            )
            assert paused.returncode == 3, paused.stderr
            assert "The run has used 5,001+ of 4,000 tokens" in paused.stderr
            assert project.list_runs() == ["run"]
            (run,) = read_usage(host, "--by", "run")
            resumed = host.run_command("swarm", "--resume", run["name"], "-y", "--max-tokens", "6k")
        finally:
            worker.terminate()
            log = worker.stderr.read()

    assert resumed.stdout == "Text\n"
    assert "warning: its run has used 5,001+ of 6,000 tokens" in log
    assert "Used: tokens 5,121+, cost $0.50+." in resumed.stderr


def test_workers_share_the_limit_on_the_cost_of_a_run(project, start_machine):
    host = start_machine("host", "--hub", "--work", **HUB_SETTINGS)
    agent_path = project.scratch / "claude"
    # Neither turn reports its cost until both have started.
    agent_path.write_text(
        f"""#!/bin/sh
        RUN=$$; echo run >> "$SCRATCH/runs"
        until [ "$(grep -c run "$SCRATCH/runs")" -ge 2 ]; do sleep 0.02; done
        {SPEND_ALLOWANCE}"""
    )
    with contextlib.ExitStack() as cleanup:
        for name in ("alpha", "beta"):
            worker = host.spawn_command(
                "work", "--as", name, "--", agent_path, "-p", stderr=subprocess.PIPE, text=True
            )
            cleanup.enter_context(worker)
            cleanup.callback(worker.terminate)
            read_log_until(worker, "waiting.")
        paused = host.run_command("swarm", "Write", "--mode", "diverge", "-y", "--max-cost", 2, check=False)

    assert paused.returncode == 3, paused.stderr
    assert read_usage(host)["total"]["costUsd"] == pytest.approx(2)
