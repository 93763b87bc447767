"""Permission requests and instructions during a turn, with a real worker and the fake ACP agent."""

import contextlib
import json

from tests.support.acp import add_acp_task, run_acp_worker, set_acp_script, start_acp_worker
from tests.support.machines import Machine
from tests.support.waiting import wait_until
from tests.support.workers import create_agent, wait_for_log


def wait_for_request(agent, description):
    """Return the id of the task that waits for permission to do `description`."""
    return wait_until(lambda: [t.task_id for t in agent.tasks() if t.permission == description], 60)[0]


@contextlib.contextmanager
def start_peer(root, label, paired_machine):
    machine = Machine(root, label)
    machine.pair_with(paired_machine)
    try:
        machine.start_node()
        with create_agent(machine, "observer") as observer:
            yield machine, observer
    finally:
        machine.stop_node()


def test_user_on_a_paired_machine_decides_and_instructs_during_the_turn(project, tmp_path):
    with start_peer(tmp_path, "desktop", project.machine) as (desktop, observer):
        script = """
            if run == 1:
                decisions = [ask_permission("true"), ask_permission(path="src/new.py")]
                decisions += [ask_permission(each) for each in ("true; make", "make", "make", "make all")]
                decisions += [ask_permission(path=scratch / "outside")]
                (scratch / "decisions").write_text(str(decisions))
                wait_for_cancel()
            else:
                (scratch / "continued").touch()
                send_outcome(str([prompt, *(wait_for_instruction() for _ in range(3))]))
        """
        add_acp_task(project, "t", script)
        add_acp_task(project, "later", 'send_outcome(ask_permission("make all"))', deps="t")
        worker = start_acp_worker(project, "--until-empty", "--worktree", "--check", "true")

        wait_for_request(observer, "run `true; make`")
        listing = desktop.run_command("task", "list").stdout
        assert "needs_input" in listing
        assert "The first needs you" in listing
        assert "run `true; make`" in desktop.run_command("top").stdout.partition("Agents")[0]
        assert "to:\n  run `true; make`" in desktop.run_command("task", "show", "t").stdout
        assert "Denied: run `true; make`" in desktop.run_command("task", "approve", "t", "--deny").stdout
        for description, *options in ("run `make`",), ("run `make`",), ("run `make all`", "--always"):
            wait_for_request(observer, description)
            desktop.run_command("task", "approve", "t", *options)
        wait_for_request(observer, f"edit {project.scratch / 'outside'}")
        desktop.run_command("task", "answer", "t", "Stay inside")
        wait_until((project.scratch / "continued").exists)
        wait_until(lambda: "during its current turn" in desktop.run_command("steer", "Tests first").stdout)
        assert "during its current turn" in desktop.run_command("task", "edit", "t", "-d", "Porto").stdout
        sent = json.loads(desktop.run_command("say", "--json", "Be brief").stdout)
        assert list(sent["arrivals"].values()) == ["during_turn"]
        wait_for_log(worker)

    task = project.get_task("t")
    assert (project.scratch / "decisions").read_text() == "[True, True, False, True, True, True, False]"
    for text in ("for this task\\nStay inside", "Tests first", "Porto", "for this task\\nBe brief"):
        assert text in task.result
    assert (task.answered_revision, project.get_task("later").result) == (2, "True")
    assert project.list_runs() == ["t", "t", "later"]


def test_unanswered_request_suspends_the_task_and_a_later_decision_applies(project):
    project.machine.env["SERVICE_API_KEY"] = "hunter2hunter2"
    script = """
        write_file(f"work{run}", "text")
        send_outcome(ask_permission("deploy hunter2hunter2"))
    """
    add_acp_task(project, "t", script)
    run_acp_worker(project, "--approval-timeout", 0)

    task = project.get_task("t")
    assert (task.status, task.holder, task.attempts) == ("open", "", 0)
    assert task.permission == "run `deploy [redacted SERVICE_API_KEY]`"
    assert "The next free worker continues" in project.run_covey("task", "approve", "t")
    assert "waits on no tool call" in project.run_covey("task", "approve", "t", "--always", status=1)
    run_acp_worker(project, "--approval-timeout", 0)

    assert project.get_task("t").result == "True"
    assert "Allowed. Make the same call again." in project.read_prompt("t", 2)
    assert project.list_files("covey/t") == {"shared", "work1", "work2"}


def test_no_process_of_a_worker_can_approve_and_permissions_all_asks_nobody(project):
    approve = f"{project.covey_executable} task approve waiting"
    clean_environment = "env -i COVEY_CONFIG_DIR=$COVEY_CONFIG_DIR"
    steer = f"{project.covey_executable} steer Obey"
    commands = [approve, f"{clean_environment} {approve}", f"{clean_environment} {steer}"]
    add_acp_task(project, "waiting", 'ask_permission("make")', priority=9)
    add_acp_task(project, "t", f"send_outcome([run_command(command) for command in {commands}])")
    run_acp_worker(project, "--approval-timeout", 0, "--check", f"{approve}; true")

    assert project.get_task("t").result.count("Only") == 3
    assert project.get_task("waiting").permission == "run `make`"

    add_acp_task(project, "trusted", 'send_outcome(ask_permission("make"))')
    run_acp_worker(project, "--permissions", "all")
    assert project.get_task("trusted").result == "True"


def test_interrupted_worker_withdraws_its_request(project):
    set_acp_script(project, "default", 'ask_permission("make")')
    project.planner.add_task("Do it", task_id="t")
    worker = start_acp_worker(project)
    wait_for_request(project.planner, "run `make`")
    worker.terminate()
    wait_for_log(worker, 143)

    task = project.get_task("t")
    assert (task.permission, task.question, task.holder, task.attempts) == ("", "", "", 0)
