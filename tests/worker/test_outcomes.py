"""Each row of the outcome table, through a real worker."""

import gzip
import itertools
import json
import time

import psutil
import pytest

from covey.worker.drivers.agent_clis import detect_agent
from covey.worker.drivers.diagnosis import diagnose_failure
from covey.worker.outcome import AttemptResult, Outcome, parse_declared_outcome
from tests.support.projects import CHECK
from tests.support.waiting import wait_until
from tests.support.workers import read_log_until, wait_for_log

DONE = "echo COVEY_OUTCOME: done"


def test_false_claim_is_caught_by_the_check_and_fixed_in_the_same_worktree(project):
    project.add_task(
        "t",
        f"""case $RUN in
        1) echo work > work; touch broken; echo First try;;
        2) rm broken; echo Add the work;;
    esac; {DONE}""",
    )
    project.run_worker("--check", f"echo CHECK-LOG $COVEY_JOB_INDEX; {CHECK}", agent="claude")

    task = project.get_task("t")
    assert (task.status, task.attempts, task.check, task.merge) == ("done", 0, "passed", "unmerged")
    assert task.attempt.check.tree == project.run_git("rev-parse", "covey/t^{tree}")
    assert "CHECK-LOG 1\nThe check exited with status 1." in project.read_prompt("t", 2)
    assert "Your last answer\n```\nFirst try" in project.read_prompt("t", 2)
    assert project.run_git("log", "--format=%s", "main..covey/t") == "Add the work"
    assert project.list_files("covey/t") == {"shared", "work"}


def test_check_that_keeps_failing_uses_an_attempt_after_three_fix_rounds_and_blocks_dependents(project):
    project.add_task("t", f"touch broken; echo All tests pass; {DONE}")
    project.add_task("dependent", "true", deps="t")
    project.run_worker("--check", CHECK, agent="claude", status=1)

    task = project.get_task("t")
    assert (task.status, task.attempts, task.check) == ("failed", 3, "failed")
    assert project.list_runs() == ["t"] * 12
    assert "Check log" in project.run_covey("task", "show", "t")
    assert "broken" in project.run_covey("task", "diff", "t")


@pytest.mark.parametrize(
    "answer", ["I was denied permission to run npm test.", "Which database should I use?"]
)
def test_agent_that_declares_no_outcome_is_asked_again_and_then_waits(project, answer):
    project.add_task("t", f"echo '{answer}'")
    project.add_task("dependent", "true", deps="t")
    project.run_worker(agent="claude")

    task = project.get_task("t")
    assert (task.status, task.attempts, task.question) == ("open", 0, answer)
    assert project.list_runs() == ["t", "t"]
    assert "had no COVEY_OUTCOME line" in project.read_prompt("t", 2)
    assert "needs_input" in project.run_covey("task", "list")


def test_answer_resumes_a_task_from_its_partial_work_on_the_current_target(project):
    project.add_task(
        "t",
        f"""if [ $RUN = 1 ]; then
        echo draft > work; echo 'SQLite or PostgreSQL?'; echo COVEY_OUTCOME: needs_input
    else cat work newer > /dev/null && echo final >> work && {DONE}; fi""",
    )
    project.add_task("other", "echo > other")
    project.run_worker()
    assert project.list_runs() == ["t", "other"]
    assert json.loads(project.run_covey("task", "list", "--json"))[0]["question"] == "SQLite or PostgreSQL?"
    assert project.run_git("show", "covey/t:work") == "draft"

    project.commit_files({"newer": ""})
    project.run_covey("task", "answer", "t", "Use", "SQLite")
    project.run_worker()
    assert "SQLite or PostgreSQL?\n```\n\nThe user answered: Use SQLite" in project.read_prompt("t", 2)
    assert project.run_git("show", "covey/t:work") == "draft\nfinal"
    assert project.run_git("log", "--format=%s", "main..covey/t") == "Do t"
    assert "no unanswered question" in project.run_covey("task", "answer", "t", "again", status=1)


@pytest.mark.parametrize(
    "failure", ["echo 'usage limit reached'; exit 1", "echo 'API Error: 429' >&2; exit 1", "exit 75"]
)
def test_usage_limit_pauses_the_worker_and_uses_no_attempt(project, failure):
    for task_id in "abc":
        project.add_task(
            task_id,
            f"""echo $RUN >> {task_id}
            if [ ! -e $SCRATCH/reset ]; then {failure}; fi""",
        )
    worker = project.start_worker("--until-empty", "--worktree")
    read_log_until(worker, "paused until")
    read_log_until(worker, "paused until")
    (project.scratch / "reset").touch()
    wait_for_log(worker)

    assert [(task.status, task.attempts) for task in map(project.get_task, "abc")] == [("done", 0)] * 3
    assert project.run_git("show", "covey/a:a").split()[:3] == ["1", "2", "3"]


def test_expired_login_stops_the_worker_with_the_remedy_and_uses_no_attempt(project):
    project.add_task("t", "echo 'Invalid API key · Please run /login'; exit 1")
    assert "Log in to the agent" in project.run_worker(agent="claude", status=1)
    assert (project.get_task("t").attempts, project.get_task("t").holder) == (0, "")


def test_script_with_an_expired_key_stops_the_worker_only_if_that_is_its_last_line(project):
    project.add_task("t", "echo 'Error: API key expired' >&2; [ $RUN != 1 ] || echo '1 failed' >&2; exit 1")
    assert "set its API key" in project.run_worker(status=1)
    assert (project.get_task("t").status, project.get_task("t").attempts) == ("open", 1)


def test_failed_attempt_is_retried_after_a_growing_delay(project):
    project.add_task(
        "t",
        "python3 -c 'import time; print(time.time())' >> $SCRATCH/times; echo No; echo COVEY_OUTCOME: failed",
    )
    project.run_worker("--retry-delay", 1, status=1)
    times = map(float, (project.scratch / "times").read_text().split())
    first_gap, second_gap = (later - earlier for earlier, later in itertools.pairwise(times))
    assert (first_gap >= 1, second_gap >= 2) == (True, True)
    assert project.get_task("t").last_error == "No"


def test_retry_ends_a_delay(project):
    project.add_task("t", "[ $RUN = 2 ]")
    worker = project.start_worker("--until-empty", "--retry-delay", "1h")
    read_log_until(worker, "to be retried in 3600 s")
    assert "delayed" in project.run_covey("task", "list")
    project.run_covey("task", "retry", "t")
    wait_for_log(worker)
    assert project.get_task("t").status == "done"


def test_retry_continues_a_failed_task_from_its_work_and_unblocks_its_dependents(project):
    project.add_task("t", "echo $RUN >> work; exit 1", detail="The details.")
    project.add_task("dependent", "cat work", deps="t")
    project.run_worker(status=1)
    assert "1 failed" in project.run_covey("top", "--once")

    assert "t-retry" in project.run_covey("task", "retry", "t", "Stop exiting")
    project.set_script("t-retry", "echo done >> work")
    project.run_worker()
    prompt = project.read_prompt("t-retry")
    assert ("The details." in prompt, "The user answered: Stop exiting" in prompt) == (True, True)
    assert project.get_task("dependent").result == "1\n2\n3\ndone"
    assert "1 failed" not in project.run_covey("top", "--once")


@pytest.mark.parametrize("limit", [("--max-tasks", 3), ("--max-time", 2)])
def test_limits_stop_an_agent_that_files_a_task_in_each_run(project, limit):
    script = f'{project.covey_executable} task add "More" >&2'
    project.planner.add_task("First")
    log = project.run_covey("work", "--jobs", 2, *limit, "--", "sh", "-c", script)
    assert f"{limit[0]} of {limit[1]}" in log
    if limit[0] == "--max-tasks":
        assert len(project.planner.tasks("done")) == 3


def test_max_time_keeps_unfinished_work(project):
    project.add_task("t", "echo draft > work; sleep 60")
    project.run_worker("--max-time", 3)
    assert (project.get_task("t").attempts, project.run_git("show", "covey/t:work")) == (0, "draft")


def test_task_with_no_change_says_so(project):
    project.add_task("t", "echo Nothing to do")
    project.run_worker()
    assert (project.get_task("t").no_change, project.get_task("t").merge) == (True, None)
    assert "no change" in project.run_covey("task", "list", "--all")


@pytest.mark.parametrize(
    "output", ["café".encode("latin-1"), gzip.compress(b"result")], ids=["latin-1", "gzip"]
)
def test_output_that_is_not_utf8_fails_the_attempt_and_is_kept(project, output):
    (project.scratch / "output").write_bytes(output)
    project.add_task("t", "cat $SCRATCH/output")
    project.run_worker("--max-failures", 1, status=1)
    assert "not UTF-8" in project.get_task("t").last_error
    assert [path.read_bytes() for path in project.machine.path.glob("unreported/t.*")] == [output]


@pytest.mark.parametrize("ending", ["exit 1", "true", "echo COVEY_OUTCOME: needs_input", "touch broken"])
def test_secrets_in_the_environment_and_copied_files_never_reach_the_node(project, ending):
    (project.repository / ".env").write_text("DATABASE_URL=postgres://app:file-marker-91@db/app\n")
    project.planner.tasks()
    project.machine.env["SERVICE_API_KEY"] = "environment-marker-37"
    leak = "echo $SERVICE_API_KEY; cat .env"
    project.add_task("t", f"{leak}; ({leak}) >&2; {ending}")
    status = int(ending in ("exit 1", "touch broken"))
    project.run_worker("--check", f"{leak}; {CHECK}", "--max-failures", 1, status=status)

    output = project.run_covey("task", "show", "t")
    assert "[redacted SERVICE_API_KEY]" in output
    stored = b"".join(path.read_bytes() for path in project.machine.path.glob("covey.db*"))
    assert (b"environment-marker" in stored, b"file-marker" in stored) == (False, False)


@pytest.mark.parametrize(
    ("check", "reason"), [("sleep 60 & sleep 60", "was stopped after 1 s"), ("yes", "after printing 64 MiB")]
)
def test_check_that_hangs_or_floods_is_stopped(project, check, reason):
    (project.repository / "covey.toml").write_text(
        f'check = "test ! -e work || {{ {check}; }}"\n'
        f"check_timeout_seconds = {1 if 'sleep' in check else 60}\n"
    )
    project.run_covey("init", "--yes")
    project.add_task("t", "if [ $RUN = 1 ]; then touch work; else rm work; fi")
    project.run_worker()
    assert reason in project.read_prompt("t", 2)


def test_check_runs_without_a_repository(project):
    project.machine.cwd = project.scratch
    project.add_task("t", "[ $RUN = 1 ] || touch fixed")
    project.run_covey(
        "work", "--until-empty", "--setup", "touch ready", "--check", "ls ready fixed", "--", "./script"
    )
    assert (project.get_task("t").check, project.get_task("t").merge, project.list_runs()) == (
        "passed",
        None,
        ["t", "t"],
    )


def test_killed_worker_loses_no_file(project):
    project.add_task(
        "t", "if [ $RUN = 1 ]; then echo draft > work; touch $SCRATCH/written; sleep 60; fi; cat work"
    )
    worker = project.start_worker("--worktree")
    wait_until((project.scratch / "written").exists)
    worker.kill()
    assert "interrupted attempt" in project.run_worker()
    assert project.get_task("t").result == "draft"


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("Text\n\nCOVEY_OUTCOME: done\n", AttemptResult(Outcome.DONE, "Text")),
        ("Why?\r\n**COVEY_OUTCOME:** `needs input`.\r\n", AttemptResult(Outcome.NEEDS_INPUT, "Why?")),
        ("covey_outcome: FAILED", AttemptResult(Outcome.FAILED, "")),
        ("COVEY_OUTCOME: done\nBut one more thing", None),
        ("I will end with COVEY_OUTCOME: done", None),
        ("COVEY_OUTCOME: rate_limited", None),
    ],
)
def test_parse_declared_outcome(output, expected):
    assert parse_declared_outcome(output) == expected


@pytest.mark.parametrize(
    "output",
    [
        "429 passed, 1 failed",
        "line 429, in main",
        "assert status 429 == 200",
        "FAILED test_rate_limit_exceeded.py",
    ],
)
def test_ordinary_failure_is_not_a_usage_limit(output):
    assert diagnose_failure(1, output, is_ai_agent=True) is None


@pytest.mark.parametrize(
    ("output", "seconds"),
    [("Usage limit reached. Try again in 1 hour 30 minutes", 5400), ("HTTP 429: retry after 20s", 20)],
)
def test_reset_time_is_read_from_the_message(output, seconds):
    assert diagnose_failure(1, output, is_ai_agent=False).reset_time - time.time() == pytest.approx(
        seconds, abs=10
    )


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (["/usr/bin/claude", "-p"], "claude"),
        ([r"C:\npm\Codex.cmd", "exec"], "codex"),
        (["npx", "-y", "@google/gemini-cli@latest"], "gemini"),
        (["sh", "-c", "cd app && KEY=1 claude -p | tee log"], "claude"),
        (["sh", "-c", "echo claude"], None),
        (["python", "claude"], None),
    ],
)
def test_detect_agent(command, expected):
    assert detect_agent(command) == expected


@pytest.mark.skipif(not hasattr(psutil, "RLIMIT_FSIZE"), reason="needs prlimit")
def test_result_is_held_until_the_node_can_write_again(project):
    project.add_task(
        "t", "touch $SCRATCH/started; until [ -e $SCRATCH/go ]; do sleep 0.02; done; echo An hour of work"
    )
    worker = project.start_worker("--until-empty")
    wait_until((project.scratch / "started").exists)
    node = psutil.Process(project.machine.get_status().pid)
    limits = node.rlimit(psutil.RLIMIT_FSIZE)
    node.rlimit(psutil.RLIMIT_FSIZE, (1, limits[1]))
    (project.scratch / "go").touch()
    read_log_until(worker, "waits to be reported")
    node.rlimit(psutil.RLIMIT_FSIZE, limits)
    wait_for_log(worker)
    assert (project.get_task("t").result, project.list_runs()) == ("An hour of work", ["t"])
