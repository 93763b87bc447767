"""`covey swarm` in an initialised repository, with real workers, clones and a hub."""

import contextlib
import json
import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from covey.hubclient.files import MAX_FILE_BYTES
from tests.hub.web.seed_data import create_page_client, sign_in
from tests.hub_connector.harness import get_hub_credentials
from tests.hub_connector.repository_harness import RepositoryHarness, format_plan, get_branch
from tests.support.programs import require_program
from tests.support.repositories import commit_files, run_git
from tests.support.waiting import wait_until
from tests.support.workers import read_log_until

pytestmark = pytest.mark.posix

# Scores every change of the task file by whether its diff contains the word "best".
JUDGE_SCRIPT = """python3 -c '
import json, os
changes = json.load(open(os.environ["COVEY_TASK_FILE"]))["changes"]
rows = [dict(task_id=c["task_id"], score=95 if "best" in c["diff"] else 60, feedback="") for c in changes]
print(json.dumps({"scores": rows, "answer": "The best"}))'"""


@pytest.fixture
def swarm(tmp_path, hub_host):
    with contextlib.closing(RepositoryHarness(tmp_path, hub_host)) as harness:
        yield harness


def read_page_diff(swarm, page_path):
    """Return the HTML of one of the hub's pages, and that of the diff which it loads."""
    url, token = get_hub_credentials(swarm.owner)
    with create_page_client(SimpleNamespace(url=url)) as browser:
        sign_in(browser, token)
        page = browser.get(page_path).text
        return page, browser.get(re.search(r'<covey-diff [^>]*src="([^"]+)"', page)[1]).text


def list_diff_paths(swarm, page_path):
    return re.findall(r' data-path="([^"]+)"', read_page_diff(swarm, page_path)[1])


def test_ai_agent_may_wrap_its_json_in_prose_with_brackets(swarm):
    swarm.set_scripts(
        planner=f"echo 'I read items[0].'\n{format_plan('First')}\necho 'Ask about {{anything}}.'",
        builder="touch one; echo COVEY_OUTCOME: done",
        aggregator="echo Summary; echo COVEY_OUTCOME: done",
    )
    swarm.start_worker(agent="claude")
    swarm.run_swarm("Add one", "--yes")
    assert swarm.list_runs() == ["plan", "part-01", "review-part-01", "merge"]


def test_terminal_prompt_ends_when_the_decision_is_made_elsewhere(swarm):
    swarm.set_scripts(planner=format_plan("First"), builder="touch one")
    swarm.start_worker()
    controller_fd, terminal_fd = os.openpty()
    with open(controller_fd, "wb", buffering=0) as controller, open(terminal_fd, "rb") as terminal:
        command = swarm.start_command(swarm.owner, "swarm", "Add one", "--merge", stdin=terminal)
        run_id = next(match[0] for line in command.stderr if (match := re.search(r"task_\w+", line)))
        read_log_until(command, "1. First")
        controller.write(b"later")
        swarm.run_swarm("--resume", run_id, stdin="y\n", status=3)
        read_log_until(command, "That was decided elsewhere.")
        read_log_until(command, "Read the change with")
        controller.write(b"y\n")
        assert command.wait(60) == 0
    assert swarm.list_files() == {"shared", "one"}


@pytest.mark.parametrize("options", [(), ("--merge",)])
def test_node_delivers_a_run_that_was_accepted_while_no_command_followed_it(swarm, options):
    # Only the environment of `covey swarm` has the variable, and the node's lacks it.
    swarm.owner.env["BUILD_PROFILE"] = "debug"
    swarm.owner.run_command("init", "--yes", "--check", 'test "$BUILD_PROFILE" = debug')
    swarm.set_scripts(solver="touch one; echo Done")
    swarm.start_worker()
    run, log = swarm.run_swarm("Add one", "--mode", "single", *options, status=3)
    assert " ".join(["covey swarm --resume", run["task_id"], *options]) in log
    name = get_branch(run).removeprefix("covey/")
    assert "has not been accepted" in swarm.owner.run_expecting_error("merge", name)

    assert "joins the merge queue" in swarm.owner.run_command("task", "approve", run["task_id"]).stdout

    wait_until(lambda: not (swarm.owner.path / "runs" / f"{run['task_id']}.json").exists())
    if not options:
        assert (swarm.list_files(), swarm.list_files(get_branch(run))) == ({"shared"}, {"shared", "one"})
        swarm.owner.run_command("merge", "--squash")
    assert swarm.list_files() == {"shared", "one"}


def test_merge_fetches_an_accepted_run_that_the_node_has_no_record_of(swarm):
    swarm.set_scripts(solver="touch one; echo Done")
    swarm.start_worker()
    run, _ = swarm.run_swarm("Add one", "--mode", "single", status=3)
    (swarm.owner.path / "runs" / f"{run['task_id']}.json").unlink()
    assert "covey swarm --resume" in swarm.owner.run_command("task", "approve", run["task_id"]).stdout
    swarm.owner.run_command("merge", get_branch(run).removeprefix("covey/"))
    assert swarm.list_files() == {"shared", "one"}


@pytest.mark.parametrize("is_accepted", [True, False])
def test_deleting_a_run_erases_it_on_the_hub_and_on_an_unpaired_machine(swarm, is_accepted):
    swarm.set_scripts(
        planner=format_plan("First"),
        builder="echo confidential > leak",
        aggregator="echo Summary" if is_accepted else "exit 1",
    )
    teammate = swarm.add_clone("teammate")
    worker = swarm.start_worker(teammate, "--retry-delay", 0)
    run, _ = swarm.run_swarm("Leak", "--yes", status=0 if is_accepted else 1)
    worker.terminate()
    worker.wait(60)
    assert "leak" in run_git(teammate.cwd, "log", "--all", "--name-only", "--format=")
    assert run["files"]
    assert list(teammate.path.glob("transcripts/*"))

    output = swarm.owner.run_command("task", "delete", get_branch(run).removeprefix("covey/")).stdout

    assert "The hub has deleted the files" in output
    assert ("gc --prune=now" in output) == is_accepted
    wait_until(lambda: not list(teammate.path.glob("transcripts/*")))
    wait_until(lambda: "leak" not in run_git(teammate.cwd, "log", "--all", "--reflog", "--name-only"))
    run, _ = swarm.run_swarm("--resume", run["task_id"], status=0 if is_accepted else 1)
    assert (run["files"], run["commit"], run["can_retry"]) == ([], None, False)
    for clone in (swarm.repository, teammate.cwd):
        assert run_git(clone, "for-each-ref", "--format=%(refname)") == "refs/heads/main"


def test_diff_is_redacted_and_bounded(swarm):
    secret = swarm.owner.env["SERVICE_API_KEY"] = "sk-0123456789abcdefghij"
    commit_files(swarm.repository, {"a-config": f"{secret}\n"})
    swarm.set_scripts(solver="echo none > a-config; seq 300000 > numbers; echo Done")
    swarm.start_worker()
    run, _ = swarm.run_swarm("Count", "--yes", "--mode", "single")
    page, diff = read_page_diff(swarm, f"/swarm/{run['task_id']}")
    assert "Only the first megabyte" in page
    assert ("a-config" in diff, secret in diff) == (True, False)
    assert max(file["size"] for file in run["files"] if file["filename"].endswith(".diff")) < 1_001_000


def test_parts_are_reviewed_by_their_code_and_end_as_a_checked_branch(swarm):
    swarm.set_scripts(
        planner=format_plan(
            {"title": "Add one", "files": ["one"], "criteria": ["It says good"]},
            {"title": "Copy one", "depends_on": [1]},
        ),
        part_01="""[ $RUN = 1 ] && echo poor > one || echo good >> one
            echo Write one; echo COVEY_OUTCOME: done""",
        part_02="cp one two; [ $RUN = 1 ] && touch broken || rm broken",
        review_part_01="""echo stray > note; grep -q good one && S=90 || S=20
            echo "{\\"score\\": $S, \\"feedback\\": \\"Say good.\\"}" """,
    )
    base = swarm.run_git("rev-parse", "main")
    (swarm.repository / "draft").write_text("mine")
    swarm.start_worker(None, "--jobs", 2)
    run, log = swarm.run_swarm("Count to two", "--yes")

    assert "Uncommitted changes are not sent, and no agent sees them: draft\n" in log
    assert swarm.run_git("branch", "--format=%(refname:short)").split() == [get_branch(run), "main"]
    assert swarm.run_git("rev-parse", "main") == base
    assert swarm.list_files(get_branch(run)) == {"shared", "one", "two"}
    assert swarm.run_git("show", f"{get_branch(run)}:two") == "poor\ngood"
    assert "Write one" in swarm.run_git("log", "--format=%s", get_branch(run))
    assert (run["answer"], run["commit"]["git"]["check"]["passed"]) == ("Summary", True)
    assert swarm.list_runs() == [
        "plan",
        *["part-01", "review-part-01"] * 2,
        "part-02",
        "part-02",
        "review-part-02",
        "merge",
    ]
    assert all(text in swarm.read_prompt("review-part-01") for text in ("+poor", "It says good", "passes"))
    assert "Say good." in swarm.read_prompt("part-01", 2)
    assert "+++ b/two" in swarm.read_prompt("merge")
    assert not list(swarm.repository.glob("swarm-*"))
    assert list_diff_paths(swarm, f"/swarm/{run['task_id']}") == ["one", "two"]
    assert list_diff_paths(swarm, f"/swarm/steps/{run['task_id']}-part-02") == ["two"]

    swarm.owner.run_command(*re.search("covey (merge .*)", log)[1].split())
    assert swarm.list_files() == {"shared", "one", "two"}
    assert (swarm.repository / "draft").read_text() == "mine"


@pytest.mark.parametrize(
    ("builder", "problem"),
    [
        ("echo $KEY > shared", "## Conflicts"),
        ("[ $KEY = part-01 ] && touch left || touch right", "check fails"),
    ],
)
def test_parts_that_clash_are_fixed_and_checked_before_the_merge(swarm, builder, problem):
    swarm.set_scripts(
        planner=format_plan("First", "Second"),
        builder=builder,
        # Its first turn claims success, and fixes nothing.
        aggregator="[ $RUN = 1 ] || { echo both > shared; rm -f right; }; echo Summary",
    )
    swarm.start_worker()
    swarm.run_swarm("Clash", "--yes", "--merge")
    assert problem in swarm.read_prompt("merge")
    assert swarm.run_git("show", "main:shared") == "both"
    assert swarm.run_git("branch", "--format=%(refname:short)") == "main"


def test_sending_back_rebuilds_and_reviews_only_the_part_concerned(swarm):
    triage = """RUN_ID=${COVEY_TASK_ID%%-*}; cat <<END
{"scores": [{"task_id": "$RUN_ID-part-01", "score": 100, "feedback": ""},
{"task_id": "$RUN_ID-part-02", "score": 0, "feedback": "Add a line."}]}
END"""
    swarm.set_scripts(planner=format_plan("First", "Second"), builder="echo $RUN >> $KEY", triage=triage)
    swarm.start_worker()
    run, _ = swarm.run_swarm("Write two files", stdin="y\ns\nThe second is short\ny\n")
    assert swarm.list_runs()[6:] == ["triage", "part-02", "review-part-02", "merge"]
    assert [swarm.run_git("show", f"{get_branch(run)}:part-0{n}") for n in (1, 2)] == ["1", "1\n2"]
    for key in ("part-02", "review-part-02", "merge"):
        assert "The second is short" in swarm.read_prompt(key, 2)

    swarm.owner.run_command("task", "delete", get_branch(run).removeprefix("covey/"))
    assert "part-0" not in swarm.run_git("log", "--all", "--reflog", "--name-only", "--format=")


@pytest.mark.anyio
async def test_paused_step_keeps_its_work_and_the_owners_words_reach_every_later_step(swarm, owner_client):
    swarm.set_scripts(
        planner=format_plan("Lisbon"),
        builder="""echo $RUN >> draft
            case $RUN in 1) exit 75;; 2) echo Which year?; echo COVEY_OUTCOME: needs_input;; esac""",
    )
    swarm.start_worker(None, "--retry-delay", 0)
    run, log = swarm.run_swarm("Plan a trip", stdin="e\n1\nPorto\nGo by rail\ny\n", status=3)
    assert "asks:\n    Which year?" in log
    await owner_client.call(f"POST /task/{run['task_id']}/inject", {"instruction": "No museums"}, dict)
    run, _ = swarm.run_swarm("--resume", run["task_id"], "--merge", stdin="2027\ny\n")

    assert swarm.run_git("show", "main:draft").split() == ["1", "2", "3"]
    assert not any(step["failovers"] for step in run["steps"])
    assert "Unfinished work" not in swarm.run_git("log", "--format=%s")
    for key, run_number in (("part-01", 3), ("review-part-01", 1), ("merge", 1)):
        prompt = swarm.read_prompt(key, run_number)
        instructions = prompt.partition("## The owner's instructions")[2].partition("\n## ")[0]
        assert all(text in instructions for text in ("Porto", "Go by rail", "Which year?", "2027"))
        assert "## An instruction from the owner of this run\nNo museums" in prompt


def test_deliberation_reads_the_code_and_changes_nothing(swarm):
    agent = f"""grep -q start shared || exit 1; touch stray
        PYTHONPATH={Path(__file__).parents[2]} {sys.executable} -c '
import json, os
from tests.hub_connector.harness import make_valid_result
print(json.dumps(make_valid_result(json.load(open(os.environ["COVEY_TASK_FILE"]))["result_schema"])))'"""
    swarm.set_scripts(default=agent, aggregator=agent)
    for name in ("alpha", "beta"):
        swarm.start_worker(None, "--as", name, agent=name)
    run, _ = swarm.run_swarm("Is it sound?", "--mode", "deliberation", "--yes", "--merge")
    assert (run["strategy"], run["status"], swarm.list_files()) == ("deliberation", "settled", {"shared"})
    assert swarm.run_git("branch", "--format=%(refname:short)") == "main"


def test_best_of_n_eliminates_by_the_check_and_spreads_over_vendors(swarm):
    swarm.set_scripts(
        solver="""case $(basename $0) in
            alpha) echo plain > result;; beta) echo best > result;; gamma) echo best > broken;; esac""",
        judge=JUDGE_SCRIPT,
    )
    for agent, jobs in (("beta", 1), ("gamma", 1), ("alpha", 3)):
        swarm.start_worker(None, "--as", agent, "--jobs", jobs, agent=agent)
    run, log = swarm.run_swarm("Do it well", "--mode", "diverge", "--yes", "--merge")
    assert sorted(swarm.read_agent_name(f"answer-{n}") for n in (1, 2, 3)) == ["alpha", "beta", "gamma"]
    assert [candidate["score"] for candidate in run["candidates"]] == [95, 60]
    assert "It failed the check." in log
    assert (swarm.list_files(), swarm.run_git("show", "main:result")) == ({"shared", "result"}, "best")


@pytest.mark.parametrize("mode", ["pipeline", "session"])
def test_other_modes_carry_commits(swarm, mode):
    script = "cat *.txt > $KEY.tmp; echo $KEY >> $KEY.tmp; mv $KEY.tmp $KEY.txt; echo Done"
    plan = format_plan("First", {"title": "Second", "depends_on": [1]})
    swarm.set_scripts(planner=plan, step=script, contributor=script)
    swarm.start_worker()
    swarm.run_swarm("Chain", "--mode", mode, "--yes", "--merge")
    prefix = "step" if mode == "pipeline" else "part"
    assert swarm.run_git("show", f"main:{prefix}-02.txt").split() == [f"{prefix}-01", f"{prefix}-02"]


def test_steps_go_only_to_initialised_clones_of_the_owner_which_receive_the_base(swarm):
    token = re.search(r"covey_user_\S+", swarm.owner.run_command("hub", "user", "add", "stranger").stdout)[0]
    stranger, bare = swarm.add_clone("stranger", token=token), swarm.add_clone("bare", is_initialised=False)
    teammate = swarm.add_clone("teammate")
    swarm.start_worker(stranger, agent="stranger")
    swarm.start_worker(bare, "--worktree", agent="bare")
    base = commit_files(swarm.repository, {"unpushed": "local\n"})
    swarm.set_scripts(
        planner=format_plan("Copy"),
        builder="cp unpushed copy; [ $RUN = 2 ] || echo $DEPLOY_TOKEN >> copy",
    )
    command = swarm.start_command(swarm.owner, "swarm", "Copy it", "--yes", "--merge", "--json")
    read_log_until(command, "Waiting for an agent to come online")
    assert not (swarm.scratch / "runs").exists()

    teammate.env["DEPLOY_TOKEN"] = "hunter2-hunter2"
    swarm.start_worker(teammate, agent="teammate")
    run = json.loads(command.communicate(timeout=60)[0])["run"]
    assert {step["holder_name"].partition("/")[0] for step in run["steps"]} == {"teammate"}
    assert swarm.run_git("show", "main:copy") == "local"
    assert "The value of DEPLOY_TOKEN is in copy" in swarm.read_prompt("part-01", 2)
    assert "hunter2" not in swarm.run_git("log", "--all", "--patch")
    for machine in (stranger, bare):
        assert base not in run_git(machine.cwd, "cat-file", "--batch-check", "--batch-all-objects")

    # Nor does the hub's admin run hooks or the check on another user's commit.
    swarm.start_worker(None, agent="admin")
    swarm.set_scripts(builder="touch other")
    result = stranger.run_command("swarm", "Mine", "--yes", "--json")
    steps = json.loads(result.stdout)["run"]["steps"]
    assert {step["holder_name"].partition("/")[0] for step in steps} == {"stranger"}


def test_large_commit_and_lfs_content_travel_in_both_directions(swarm):
    require_program("git-lfs")
    teammate = swarm.add_clone("teammate")
    for clone in (swarm.repository, teammate.cwd):
        run_git(clone, "lfs", "install", "--local")
    swarm.run_git("lfs", "track", "*.bin")
    # More than one file of a run can hold.
    (swarm.repository / "input.bin").write_bytes(content := os.urandom(MAX_FILE_BYTES + 1))
    swarm.run_git("add", ".gitattributes", "input.bin")
    swarm.run_git("commit", "-m", "Add the input")
    swarm.set_scripts(solver="cat input.bin shared > output.bin")
    swarm.start_worker(teammate)
    swarm.run_swarm("Extend it", "--mode", "single", "--yes", "--merge")
    assert (swarm.repository / "output.bin").read_bytes() == content + (
        swarm.repository / "shared"
    ).read_bytes()


def test_run_that_continued_without_a_step_is_complete_and_resume_repeats_no_failure(swarm):
    swarm.set_scripts(planner=format_plan("First"), builder="touch one", reviewer="exit 1")
    worker = swarm.start_worker(None, "--retry-delay", 0)
    run, log = swarm.run_swarm("Add one", "--yes", status=3)
    assert "an attempt failed" in log
    run, log = swarm.run_swarm("--resume", run["task_id"], stdin="y\n")
    assert "an attempt failed" not in log
    assert run["step_progress"] == {"completed": 3, "total": 3}

    step_name = get_branch(run).removeprefix("covey/") + "-part-01"
    read_log_until(worker, f"{step_name}  done")
    usage = swarm.owner.run_command("usage", "--by", "task").stdout
    assert (step_name in usage, run["task_id"] in usage) == (True, False)


def test_retry_keeps_the_accepted_part(swarm):
    swarm.set_scripts(
        planner=format_plan("First", {"title": "Second", "depends_on": [1]}),
        builder="touch $KEY",
        part_02="exit 1",
    )
    swarm.start_worker(None, "--retry-delay", 0)
    run_id = re.search(
        r"--retry (\S+)", swarm.owner.run_command("swarm", "Two", "--yes", check=False).stderr
    )[1]
    swarm.set_scripts(part_02="cp part-01 part-02")
    swarm.run_swarm("--retry", run_id, "--yes", "--merge")
    assert (swarm.list_files(), swarm.list_runs().count("part-01")) == ({"shared", "part-01", "part-02"}, 1)


def test_merge_stops_at_a_protected_path_and_at_a_base_outside_the_target(swarm):
    swarm.set_scripts(planner=format_plan("Edit CI"), builder="touch Jenkinsfile")
    swarm.start_worker()
    run, log = swarm.run_swarm("Edit CI", "--yes", "--merge", status=3)
    assert swarm.list_files() == {"shared"}
    swarm.owner.run_command(*re.search(r"`covey (task approve \S+)`", log)[1].split())
    swarm.run_swarm("--resume", run["task_id"], "--merge")
    assert swarm.list_files() == {"shared", "Jenkinsfile"}

    swarm.run_git("switch", "-c", "feature")
    swarm.run_git("commit", "--allow-empty", "-m", "Unfinished")
    assert "has commits that main lacks" in swarm.owner.run_expecting_error("swarm", "More", "--merge")
    assert "covey init" in swarm.owner.run_expecting_error("swarm", "More", "--merge", cwd=swarm.scratch)


def test_worktree_changes_reach_the_owner_of_a_goal_outside_the_repository(swarm):
    swarm.set_scripts(solver="echo more >> shared; echo Done")
    swarm.start_worker(None, "--worktree")
    swarm.owner.run_command(
        "swarm", "Extend it", "--mode", "single", "--yes", "--out", ".", cwd=swarm.scratch
    )
    swarm.run_git("apply", swarm.scratch / "answer.patch")
    assert (swarm.repository / "shared").read_text().endswith("more\n")
