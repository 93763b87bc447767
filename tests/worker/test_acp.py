"""`covey work --acp` and `--agent`, with a fake agent process and a real node and repository."""

import datetime
import re
import time

import pytest

from tests.support.acp import (
    add_acp_task,
    install_fake_presets,
    run_acp_worker,
    set_acp_script,
    start_acp_worker,
)
from tests.support.projects import CHECK
from tests.support.teams import team as team
from tests.support.workers import read_log_until, wait_for_log


def format_time(seconds_from_now):
    return datetime.datetime.fromtimestamp(time.time() + seconds_from_now, datetime.UTC).isoformat()


def test_one_conversation_serves_fix_rounds_answers_and_feedback_across_restarts(project):
    script = """
        if len(history) == 0:
            send_text("I will look first.")
            write_file("broken", "")
            send_outcome("Add a file")
        elif len(history) == 1:
            assert "The check fails" in prompt
            run_command("mv broken good")
            send_outcome("Which colour?", "needs_input")
        elif len(history) == 2:
            assert "The user answered: blue" in prompt
            send_text("I will write it.")
            write_file("good", "blue")
            send_outcome("Add a blue file")
        else:
            assert "Make it red" in prompt
            write_file("good", "red")
            send_outcome("Add a red file")
    """
    set_acp_script(project, "default", script)
    project.planner.add_task("Add a file", task_id="t")

    assert "needs input: Which colour?" in run_acp_worker(project, "--check", CHECK)
    project.run_covey("task", "answer", "t", "blue")
    log = run_acp_worker(project, "--check", CHECK)
    task = project.get_task("t")
    assert (task.result, task.check, task.attempts) == ("Add a blue file", "passed", 0), log
    project.run_covey("task", "retry", "t", "Make it red")
    log = run_acp_worker(project, "--check", CHECK, "--merge")

    assert (project.repository / "good").read_text() == "red", log
    assert len(list(project.scratch.glob("session.*"))) == 1


@pytest.mark.parametrize("cause", ["unsupported", "deleted", "failed"])
def test_new_conversation_starts_if_the_old_one_cannot_serve(project, cause):
    if cause == "unsupported":
        set_acp_script(project, "startup", 'handshake["agentCapabilities"]["loadSession"] = False')
    outcome = "failed" if cause == "failed" else "needs_input"
    add_acp_task(
        project, "t", f'send_outcome(f"{{len(history)}} earlier", "{outcome}" if run == 1 else "done")'
    )
    run_acp_worker(project)
    if cause == "deleted":
        next(project.scratch.glob("session.*")).unlink()
    if cause != "failed":
        project.run_covey("task", "answer", "t", "yes")
        run_acp_worker(project)

    assert project.get_task("t").result == "0 earlier"


def test_seat_names_the_agent_that_it_runs_for_an_earlier_conversation(project):
    install_fake_presets(project)
    script = """
        if not history:
            send_outcome("Which colour?", "needs_input")
        else:
            while not (scratch / "listed").exists():
                run_command("sleep 0.05")
            send_outcome("Done")
    """
    add_acp_task(project, "t", script)
    wait_for_log(start_acp_worker(project, "--agent", "codex", "--until-empty"))
    project.run_covey("task", "answer", "t", "blue")
    project.run_covey("task", "edit", "t", "--for", "worker")

    worker = start_acp_worker(project, "--agent", "claude", "--agent", "codex", "--until-empty")
    read_log_until(worker, "worker  t  runs with codex")
    assert re.search(r"worker +worker \(codex\) +working", project.run_covey("agents"))
    assert re.search(r"worker +codex +working", project.run_covey("top"))
    (project.scratch / "listed").touch()
    wait_for_log(worker)


def test_mixed_pool_finishes_the_backlog_while_one_vendor_is_limited(project):
    install_fake_presets(project)
    script = f"""
        if agent == "claude":
            send_text("The parser is next.")
            write_file(task_id, "started ")
            (scratch / "limited").write_text(task_id)
            raise_error(-32003, "Quota exceeded", resetsAt="{format_time(7200)}")
        while not (scratch / "limited").exists():
            run_command("sleep 0.05")
        run_command(f"printf {{agent}} >> {{task_id}}")
        send_outcome(f"Add {{task_id}}")
    """
    set_acp_script(project, "default", script)
    task_ids = [f"t{index}" for index in range(20)]
    for task_id in task_ids:
        project.planner.add_task(f"Do {task_id}", task_id=task_id)

    agents = "--agent", "claude", "--agent", "codex", "--agent", "gemini"
    worker = start_acp_worker(project, *agents, "--check", CHECK, "--merge", "--until-empty")
    _, log = worker.communicate(timeout=240)

    assert worker.returncode == 0, log
    assert [(task.merge, task.attempts) for task in map(project.get_task, task_ids)] == [("merged", 0)] * 20
    assert len(re.findall(r"claude is rate limited: paused until \d\d:", log)) == 1
    assert len(project.list_runs()) == 21
    limited_id = (project.scratch / "limited").read_text()
    assert (project.repository / limited_id).read_text() in ("started codex", "started gemini")
    prompt = project.read_prompt(limited_id, 2)
    assert "claude reached its usage limit" in prompt
    assert f"- Write {limited_id} (completed)" in prompt
    assert "The parser is next." in prompt
    assert {(project.repository / each).read_text() for each in task_ids} >= {"codex", "gemini"}
    installs = (project.scratch / "npm.log").read_text().splitlines()
    assert [re.search(r"/([\w-]+)@\d+\.\d+\.\d+$", line)[1] for line in installs] == [
        "claude-agent-acp",
        "codex-acp",
    ]


def test_another_machine_continues_a_limited_task_and_the_paused_worker_then_exits(team):
    ada, bob = team.add_member("ada"), team.add_member("bob")
    team.connect_members()
    ada.machine.env["SERVICE_TOKEN"] = secret = "tok-5f1c9a7e3b"
    script = f"""
        if run == 1:
            run_command("echo half > work # {secret}")
            raise_error(-32003, "Quota exceeded", resetsAt="{format_time(7200)}")
        send_outcome(run_command("cat work").strip())
    """
    add_acp_task(ada, "t", script)
    paused_worker = start_acp_worker(ada, "--until-empty")
    read_log_until(paused_worker, "paused until")
    assert "rate limited: paused until" in bob.run_covey("agents")

    wait_for_log(start_acp_worker(bob, "--max-tasks", 1))

    assert (bob.get_task("t").result, bob.get_task("t").attempts) == ("half", 0)
    assert "- echo half > work # [redacted SERVICE_TOKEN] (completed)" in bob.read_prompt("t", 2)
    assert "No task is left to wait for" in wait_for_log(paused_worker)


def test_usage_limit_pauses_every_worker_on_the_account_until_a_restart(project):
    script = f"""
        if run == 1:
            raise_error(-32003, "Quota exceeded", resetsAt="{format_time(7200)}")
        send_outcome(f"{{len(history)}} earlier")
    """
    project.machine.start_node()
    workers = [start_acp_worker(project, "--as", name, "--worktree") for name in ("one", "two")]
    for worker in workers:
        read_log_until(worker, "waiting.")
    add_acp_task(project, "t", script)
    for worker in workers:
        read_log_until(worker, "paused until")

    assert project.list_runs() == ["t"]
    run_acp_worker(project)
    assert (project.get_task("t").result, project.get_task("t").attempts) == ("1 earlier", 0)


def test_expired_login_stops_only_that_agent_and_max_tasks_still_counts_its_task(project):
    install_fake_presets(project)
    script = """
        if agent == "codex":
            (scratch / "refused").touch()
            raise_error(-32000, "Authentication required")
        while not (scratch / "refused").exists():
            run_command("sleep 0.05")
        send_outcome(agent)
    """
    for task_id in "abc":
        add_acp_task(project, task_id, script)

    log = run_acp_worker(project, "--agent", "codex", "--agent", "gemini", "--max-tasks", 2, status=1)

    assert "Agent codex stopped, and the task used no attempt. Log in with `codex login`" in log
    tasks = list(map(project.get_task, "abc"))
    assert sorted((task.status, task.attempts) for task in tasks) == [("done", 0), ("done", 0), ("open", 0)]


def test_answer_returns_to_the_agent_that_asked(project):
    install_fake_presets(project)
    add_acp_task(
        project, "t", 'send_outcome(f"{agent} {len(history)}", "done" if history else "needs_input")'
    )
    run_acp_worker(project, "--agent", "gemini")
    project.run_covey("task", "answer", "t", "yes")
    # Only the seat of the other agent may take it.
    project.run_covey("task", "edit", "t", "--for", f"{project.planner.address.partition('/')[0]}/worker")

    run_acp_worker(project, "--agent", "codex", "--agent", "gemini")

    assert project.get_task("t").result == "gemini 1"


def test_missing_prerequisite_is_named_before_any_task_is_taken(project):
    directory = install_fake_presets(project)
    add_acp_task(project, "t", 'send_outcome("Done")')

    def read_error(*options):
        return wait_for_log(start_acp_worker(project, *options), status=1)

    set_acp_script(project, "startup", 'auth_status["state"] = "unauthenticated"')
    assert "claude cannot take tasks. Log in with `claude auth login`" in read_error("--agent", "claude")
    set_acp_script(project, "startup", 'handshake["protocolVersion"] = 2')
    assert "uses ACP version 2, and Covey uses version 1" in read_error()
    (directory / "claude").write_text("#!/bin/sh\necho '2.1.99 (Claude Code)'")
    assert "Claude Code 2.1.99 is too old" in read_error("--agent", "claude")
    (directory / "npm").write_text("#!/bin/sh\necho 'npm error ENOTFOUND' >&2; exit 1")
    assert re.search(r"ENOTFOUND.*npm install --omit=optional", read_error("--agent", "codex"), re.DOTALL)
    (directory / "node").write_text("#!/bin/sh\necho v20.1.0")
    assert "Node.js 20.1.0 is too old" in read_error("--agent", "codex")
    # The system's own directories may have these programs.
    project.machine.env["PATH"] = str(directory)
    (directory / "node").unlink()
    assert "Install Node.js 22 or later" in read_error("--agent", "codex")
    (directory / "gemini").unlink()
    assert "npm install --global @google/gemini-cli" in read_error("--agent", "gemini")
    assert "use `--acp -- COMMAND`" in read_error("--agent", "goose")
    assert "--jobs 1 is less" in read_error("--agent", "claude", "--agent", "codex", "-j", 1)

    assert not (project.scratch / "runs").exists()
    assert (project.get_task("t").attempts, project.get_task("t").holder) == (0, "")


def test_faulty_agent_fails_only_its_own_attempt(project):
    scripts = {
        "crash": r'os.write(2, b"[idle-compaction] skip: no request\nSegmentation fault\n"); os._exit(3)',
        "garbage": 'while True: os.write(1, b"{not json\\n")',
        "stall": "wait_for_cancel()",
    }
    for task_id, script in scripts.items():
        add_acp_task(
            project,
            task_id,
            f'write_file(task_id, "")\nif not (scratch / task_id).exists():\n'
            f'    if task_id != "stall" or history: (scratch / task_id).touch()\n'
            f'    exec({script!r})\nelse: send_outcome("Recovered")',
        )
    add_acp_task(project, "good", 'send_outcome("Fine")')

    log = run_acp_worker(project, "--jobs", 2, "--stall-timeout", 2)

    assert [project.get_task(each).attempts for each in (*scripts, "good")] == [1, 1, 1, 0], log
    assert {project.get_task(each).result for each in scripts} == {"Recovered"}
    assert "exited with status 3 before it answered: Segmentation fault" in log
    assert "wrote over 100 lines that are not JSON-RPC" in log
    assert "stalled for 2 s with no output and no running tool, twice" in log
