"""`covey work`, with real commands against one real node."""

import contextlib
import json
import shlex
import signal
from pathlib import Path

import psutil
import pytest

from tests.support.programs import COVEY_EXECUTABLE
from tests.support.repositories import commit_files, create_repository, run_git
from tests.support.waiting import wait_until
from tests.support.workers import (
    WorkerHarness,
    create_agent,
    read_log_until,
    start_machine,
    wait_for_exit,
    wait_for_log,
)

WAIT_FOR_GO_FILE = "until [ -e go ]; do sleep 0.02; done"
WITH_GRANDCHILD = "sleep 60 & echo $! > $COVEY_TASK_ID.pid; wait"


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with start_machine(tmp_path_factory.mktemp("work")) as machine:
        yield machine


@pytest.fixture
def harness(node, tmp_path):
    with contextlib.closing(WorkerHarness(node, tmp_path)) as created:
        yield created


def test_command_receives_prompt_and_task_file_and_stdout_is_the_result(harness):
    large = "é```\n# Not a heading\n" * 20_000
    first = harness.add_task("Survey")
    harness.planner.complete(first, large)
    second = harness.add_task("Sum up; $(touch owned)", "Keep it short.", deps=first)
    harness.run_worker(
        'cat > prompt; cp "$COVEY_TASK_FILE" task.json; echo "  $COVEY_AGENT $COVEY_WORKER" > /dev/stdout'
    )

    assert harness.get_task(second).result == f"  {harness.capability} 1"
    prompt = (harness.directory / "prompt").read_text("utf-8")
    assert prompt.startswith("# Sum up; $(touch owned)\n\nKeep it short.\n")
    assert f"````\n{large}\n````" in prompt
    task = json.loads((harness.directory / "task.json").read_bytes())
    assert (task["task_id"], task["attempt"], task["role"], task["result_schema"]) == (second, 1, None, None)
    assert [(dep["task_id"], dep["result"]) for dep in task["dependencies"]] == [(first, large)]
    assert not (harness.directory / "owned").exists()


def test_failure_is_retried_with_stderr_tail_and_blocked_dependents_are_not_awaited(harness):
    failing = harness.add_task("Doomed")
    stranded = harness.add_task("Stranded", deps=failing)
    script = "cat > prompt; seq 5000 >&2; printf 'no \\033[31mluck' >&2; exit 3"
    log = harness.run_worker(script, status=1)

    task = harness.get_task(failing)
    assert (task.status, task.attempts) == ("failed", 3)
    assert task.last_error.startswith("The command exited with status 3: …")
    assert task.last_error.endswith("5000\nno \x1b[31mluck")
    assert task.last_error in (harness.directory / "prompt").read_text("utf-8")
    assert harness.get_task(stranded).blocked_by == [failing]
    assert "\x1b" not in log


def test_timeout_kills_descendants_and_consecutive_failures_stop_the_worker(harness):
    slow, untouched = harness.add_task("Slow"), harness.add_task("Spared")
    worker = harness.start_worker(WITH_GRANDCHILD, "--timeout", 0.4, "--max-failures", 1)
    assert "--max-failures" in wait_for_log(worker, 1)
    with contextlib.suppress(psutil.NoSuchProcess):
        wait_for_exit(harness.wait_for_pid_file(f"{slow}.pid"))
    assert harness.get_task(slow).last_error == "The command was stopped after 0.4 s"
    assert harness.get_task(untouched).attempts == 0


def test_output_past_the_limit_fails_the_attempt(harness):
    task = harness.add_task("Endless")
    harness.run_worker("yes", "--max-failures", 1, status=1)
    assert "over 8 MiB" in harness.get_task(task).last_error


def test_each_job_has_a_seat_and_cancelling_or_ctrl_c_stops_its_command(harness):
    cancelled, interrupted = harness.add_task("Cancelled"), harness.add_task("Interrupted")
    worker = harness.start_worker(WITH_GRANDCHILD, "--jobs", 2)
    first, second = (
        harness.wait_for_pid_file(f"{cancelled}.pid"),
        harness.wait_for_pid_file(f"{interrupted}.pid"),
    )
    assert {harness.get_task(cancelled).seat, harness.get_task(interrupted).seat} == {
        harness.capability,
        f"{harness.capability}-2",
    }

    harness.planner.cancel(cancelled)
    wait_for_exit(first)
    assert second.is_running()
    worker.send_signal(signal.SIGINT)
    wait_for_log(worker, 130)
    wait_for_exit(second)
    task = harness.get_task(interrupted)
    assert (task.status, task.attempts, task.holder) == ("open", 0, "")


def test_killed_worker_leaves_no_process_and_next_worker_completes_the_task(harness):
    task = harness.add_task("Outlives a worker")
    worker = harness.start_worker(f"trap '' TERM; {WITH_GRANDCHILD}")
    grandchild = harness.wait_for_pid_file(f"{task}.pid")
    worker.kill()
    harness.run_worker("echo second")
    wait_for_exit(grandchild)
    assert harness.get_task(task).result == "second"


def test_command_can_complete_or_fail_its_own_task_and_seat_state_is_reset(harness, tmp_path):
    completes, fails, last = (
        harness.add_task("Completes"),
        harness.add_task("Fails"),
        harness.add_task("Last"),
    )
    (tmp_path / "agent.py").write_text(
        "import os, time, covey\n"
        "task = os.environ['COVEY_TASK_ID']\n"
        "with covey.Agent(role='other', capabilities=['other']) as me:\n"
        "    me.reserve_files('notes.txt')\n"
        "    if task.startswith('fails'):\n"
        "        me.fail(task, 'impossible', requeue=False)\n"
        "    else:\n"
        "        me.complete(task, {'by': me.name})\n"
        "        time.sleep(0.6)\n"
        "        open('ran-on', 'w').close()\n"
    )
    python = shlex.quote(str(Path(COVEY_EXECUTABLE).with_name("python")))
    harness.run_worker(f"[ $COVEY_TASK_ID = {last} ] || {python} agent.py; echo chatter", status=1)

    done, failed = harness.get_task(completes), harness.get_task(fails)
    assert (done.result, done.late_results) == ({"by": harness.capability}, [])
    assert (tmp_path / "ran-on").exists()
    assert (failed.status, failed.attempts, failed.late_results) == ("failed", 1, [])
    assert harness.get_task(last).result == "chatter"
    assert harness.planner.reserve_files("notes.txt")
    harness.planner.release_files()


def test_output_is_saved_when_the_task_gains_a_dependency_as_it_runs(harness):
    task = harness.add_task("Overtaken")
    harness.run_worker(
        f"{shlex.quote(COVEY_EXECUTABLE)} task edit $COVEY_TASK_ID --after unwritten >&2; "
        "echo an hour of work"
    )
    assert (harness.get_task(task).status, harness.get_task(task).attempts) == ("open", 0)
    (output,) = harness.machine.path.glob(f"unreported/{task}.*")
    assert output.read_text() == "an hour of work"


def test_until_empty_waits_for_a_task_that_another_agent_is_doing(harness, node):
    external_task = harness.add_task("Theirs", needs="by-hand")
    own_task = harness.add_task("Ours", deps=external_task)
    with create_agent(node, "other") as other:
        other.claim(external_task)
        worker = harness.start_worker("echo ran", "--until-empty")
        read_log_until(worker, "waiting")
        other.complete(external_task)
    wait_for_log(worker)
    assert harness.get_task(own_task).result == "ran"


def test_command_that_cannot_start_uses_no_attempt(harness, node, tmp_path):
    task = harness.add_task("Untouched")
    assert "no shell" in node.run_expecting_error("work", "--", "claude -p")
    (tmp_path / "script").write_text("#!/no/such/interpreter\n")
    (tmp_path / "script").chmod(0o755)
    done = node.run_command("work", "--can", harness.capability, "./script", cwd=tmp_path, check=False)
    assert (done.returncode, "could not be started" in done.stderr) == (1, True)
    assert (harness.get_task(task).attempts, harness.get_task(task).holder) == (0, "")


def test_dependent_receives_files_written_before_and_after_self_completion(harness, tmp_path):
    repository = create_repository(tmp_path / "early")
    commit_files(repository, {"readme": ""})
    early = harness.add_task("Early")
    later = harness.add_task("Later", deps=early)
    python = shlex.quote(str(Path(COVEY_EXECUTABLE).with_name("python")))
    script = f"""if [ $COVEY_TASK_ID = {later} ]; then cat before after; grep -c 'not committed' || true; else
        echo b > before; {python} -c 'import covey; covey.Agent().complete("{early}")'
        until [ -e {shlex.quote(str(tmp_path))}/go ]; do sleep 0.02; done; echo a > after
    fi"""
    worker = harness.start_worker(script, "--worktree", "--jobs", 2, "--until-empty", cwd=repository)
    read_log_until(worker, f"waits for the work of {early}")
    (tmp_path / "go").touch()
    wait_for_log(worker)
    assert harness.get_task(later).result == "b\na\n0"


def test_task_branch_receives_work_after_command_switches_branch(harness, tmp_path):
    repository = create_repository(tmp_path / "astray")
    commit_files(repository, {"readme": ""})
    run_git(repository, "branch", "owners")
    start = run_git(repository, "rev-parse", "owners")
    for name in ("branched", "detached", "diverged", "renamed"):
        harness.add_task(name, task_id=name)
    script = """save() { echo > saved; git add saved; git -c user.name=a -c user.email=a@b commit -qm saved; }
    case $COVEY_TASK_ID in
        branched) git checkout -qb other; save;;
        detached) git checkout -q --detach; save;;
        diverged) save; git checkout -q owners;;
        renamed) save; git branch -m mine;;
    esac; echo > left"""
    harness.run_worker(script, "--worktree", cwd=repository)

    for name in ("branched", "detached", "diverged", "renamed"):
        task = harness.get_task(name)
        assert (task.branch, task.commit) == (
            f"covey/{name}",
            run_git(repository, "rev-parse", f"covey/{name}"),
        )
        assert {"left", "saved"} <= set(run_git(repository, "ls-tree", "--name-only", task.branch).split())
    assert run_git(repository, "rev-parse", "owners") == start


def test_paused_worker_does_not_restart_a_stopped_node(harness, node):
    harness.add_task("Limited")
    # The pause applies to every worker that runs this command, so the command is unique.
    worker = harness.start_worker("exit 75 # stop", "--until-empty", "--retry-delay", "600")
    read_log_until(worker, "paused until")
    node.stop_node()
    read_log_until(worker, "which was stopped")
    assert node.get_status() is None
    node.start_node()


def test_worker_survives_node_crash_and_does_not_restart_a_stopped_node(harness, node):
    task = harness.add_task("Spans a crash")
    worker = harness.start_worker(f"echo $$ >> runs; {WAIT_FOR_GO_FILE}; echo survived")
    harness.wait_for_pid_file("runs")
    node.kill_node()
    wait_until(lambda: (status := node.get_status()) and harness.capability in status.seats)
    node.kill_node()
    (harness.directory / "go").touch()
    read_log_until(worker, "done in")
    assert (harness.get_task(task).result, harness.get_task(task).attempts) == ("survived", 0)

    read_log_until(worker, "waiting. ")
    node.stop_node()
    read_log_until(worker, "which was stopped")
    assert node.get_status() is None
    node.start_node()
    later = harness.add_task("After the stop")
    wait_until(lambda: harness.get_task(later).status == "done")
    assert len((harness.directory / "runs").read_text().split()) == 2
