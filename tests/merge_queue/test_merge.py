"""`covey merge` and `covey work --merge`, on real repositories."""

import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from covey.merge_queue.bisection import Bisection, bisect_batch
from tests.support.projects import CHECK, write_executable
from tests.support.repositories import commit_files
from tests.support.waiting import wait_until
from tests.support.workers import read_log_until


def complete_tasks(project, **scripts):
    for task_id, script in scripts.items():
        project.add_task(task_id, script)
    project.run_worker()


def get_merge_states(project, *task_ids):
    return [project.get_task(task_id).merge for task_id in task_ids]


def test_passing_tasks_are_merged_with_one_check_and_their_branches_are_deleted(project):
    complete_tasks(project, a="echo > a", b="git mv shared renamed", c="echo > c", unchanged="true")
    assert project.run_merge("--dry-run")["merged"] == ["a", "b", "c"]
    assert project.list_files() == {"shared"}

    report = project.run_merge()
    assert (report["merged"], report["checkRuns"]) == (["a", "b", "c"], 1)
    assert set(os.listdir(project.repository)) == {".git", "a", "c", "renamed"}
    assert (project.list_branches(), project.run_git("status", "--porcelain")) == (["main"], "")
    assert get_merge_states(project, "a", "b", "c") == ["merged"] * 3
    assert "rename from shared" in project.run_covey("task", "diff", "b")
    assert project.run_merge()["merged"] == []


def test_failing_combination_is_bisected_and_its_fix_task_lets_dependents_in(project):
    complete_tasks(project, a="echo > left", b="echo > b", c="echo > right", d="echo > d")
    project.add_task("done-dependent", "echo > e", deps="c")
    project.run_worker()
    project.add_task("open-dependent", "test ! -e right && echo > f", deps="c")

    report = project.run_merge(check=f"echo THE-LOG; {CHECK}", status=1)
    assert report["merged"] == ["a", "b", "d"]
    assert report["unmerged"]["c"]["fixTaskId"] == "c-fix"
    assert get_merge_states(project, "c", "done-dependent") == ["check_failed", "unmerged"]
    assert project.get_task("open-dependent").blocked_by == ["c-fix"]

    project.set_script("c-fix", "test -e left && mv right east")
    project.run_worker("--merge", "--check", CHECK)
    assert re.search("The newer work:.* Do a\n.*THE-LOG", project.read_prompt("c-fix"), re.DOTALL)
    assert "Dependency: c-fix" in project.read_prompt("open-dependent")
    assert project.list_files() == {"shared", "left", "east", *"bdef"}
    assert get_merge_states(project, "c", "c-fix", "done-dependent", "open-dependent") == ["merged"] * 4
    assert project.list_branches() == ["main"]


@pytest.mark.parametrize("options", [[], ["--squash"]], ids=["merge", "squash"])
def test_worker_resolves_a_conflict_through_a_fix_task(project, options):
    barrier = "until grep -qx a $SCRATCH/runs && grep -qx b $SCRATCH/runs; do sleep 0.02; done"
    for name in "ab":
        project.add_task(name, f"{barrier}; echo {name} > shared")
        project.set_script(f"{name}-fix", "git rev-parse -q --verify MERGE_HEAD && echo ab > shared")
    project.add_task("last", "sed s/ab/abc/ shared > new; mv new shared", deps=["a", "b"])
    project.run_worker("--merge", "--check", CHECK, "--jobs", 2, *options)

    assert (project.repository / "shared").read_text() == "abc\n"
    assert len(project.list_runs()) == 4
    assert project.list_branches() == ["main"]
    if options:
        assert sorted(project.run_git("log", "--format=%s").splitlines()) == [
            "Do a",
            "Do b",
            "Do last",
            "Start",
        ]


def test_squash_merges_a_chain_whose_tasks_edit_the_same_line(project):
    project.add_task("a", "echo a > shared")
    project.add_task("b", "echo b > shared", deps="a")
    project.add_task("c", "echo c > shared", deps="b")
    project.run_worker()
    assert project.run_merge("--squash", "b")["merged"] == ["a", "b"]
    assert project.run_merge("--squash")["merged"] == ["c"]
    assert project.run_git("log", "--format=%s").splitlines() == ["Do c", "Do b", "Do a", "Start"]


def test_fix_tasks_are_bounded_and_retry_adds_another(project):
    complete_tasks(project, a="echo > broken")
    for name in ("a-fix", "a-fix2", "a-fix3"):
        project.set_script(name, f"echo > {name}")
    # The check passes in a job's worktree, and fails only in the merge queue's.
    check = f'[ "$COVEY_JOB_INDEX" != 0 ] || {{ {CHECK}; }}'
    assert "covey task retry a-fix3" in project.run_worker("--merge", "--check", check, status=1)
    assert (project.list_files(), project.planner.tasks()) == ({"shared"}, [])

    assert "a-fix4" in project.run_covey("task", "retry", "a")
    project.set_script("a-fix4", "rm broken")
    project.run_worker("--merge", "--check", check)
    assert get_merge_states(project, "a", "a-fix", "a-fix4") == ["merged"] * 3


def test_flaky_check_blames_no_task(project):
    complete_tasks(project, a="echo > a", b="echo > b")
    report = project.run_merge(check="test -e $SCRATCH/failed || { touch $SCRATCH/failed; false; }")
    assert (report["merged"], project.planner.tasks()) == (["a", "b"], [])


def test_failing_target_blames_no_task_and_takes_the_one_that_repairs_it(project):
    head = project.commit_files({"broken": ""})
    complete_tasks(project, a="echo > a", bad="touch left right")
    report = project.run_merge(status=1)
    assert (report["head"], bool(report["targetFailure"]), project.planner.tasks()) == (head, True, [])

    complete_tasks(project, repair="rm broken")
    assert project.run_merge(status=1)["merged"] == ["repair", "a"]
    assert get_merge_states(project, "bad") == ["check_failed"]


def test_broken_environment_blames_no_task_although_the_target_passed_before(project):
    check = "test ! -e $SCRATCH/database-down"
    complete_tasks(project, a="echo > a")
    project.run_merge(check=check)
    complete_tasks(project, b="echo > b")
    (project.scratch / "database-down").touch()
    assert project.run_merge(check=check, status=1)["targetFailure"]
    assert project.planner.tasks() == []


def test_task_that_passes_only_with_its_ignored_files_is_not_merged(project):
    project.commit_files({".gitignore": "node_modules\n"})
    project.add_task("t", "mkdir node_modules; touch node_modules/package user")
    check = "test ! -e user || test -e node_modules/package"
    project.run_worker("--check", check)
    assert project.run_merge(check=check, status=1)["merged"] == []


def test_stale_bytecode_cannot_hide_a_change_of_the_same_size(project):
    project.commit_files({"value.py": "VALUE = 1\n"})
    complete_tasks(project, a="echo > a")
    project.machine.env.pop("PYTHONDONTWRITEBYTECODE", None)
    # The fixed time stands in for two checkouts within one second.
    check = "touch -t 202001010000 value.py; python3 -c 'import value; assert value.VALUE == 1'"
    project.run_merge(check=check)
    complete_tasks(project, b="echo VALUE = 2 > value.py")
    assert project.run_merge(check=check, status=1)["merged"] == []


def test_protected_change_waits_for_a_user(project):
    complete_tasks(project, ci="mkdir -p .github/workflows; echo > .github/workflows/ci.yml", a="echo > a")
    project.add_task("dependent", f"{project.covey_executable} task approve ci; echo > b", deps="ci")
    project.run_worker()
    assert project.run_merge()["merged"] == ["a"]
    assert ".github/workflows/ci.yml" in project.run_covey("task", "show", "ci")
    assert get_merge_states(project, "ci", "dependent") == ["needs_approval", "unmerged"]

    project.run_covey("task", "approve", "ci", "--deny")
    assert project.run_merge("ci", status=1)["unmerged"]["ci"]["state"] == "rejected"
    project.run_covey("task", "approve", "ci")
    assert project.run_merge()["merged"] == ["ci", "dependent"]


@pytest.mark.parametrize("name", ["shared", "new", "ignored"])
def test_uncommitted_files_in_the_way_are_untouched_and_the_check_is_not_repeated(project, name):
    (project.repository / ".git/info/exclude").write_text("ignored\n")
    complete_tasks(project, t=f"echo agent > {name}; git add -f {name}")
    (project.repository / name).write_text("mine")
    assert "refs/covey/candidate" in project.run_covey("merge", "--check", CHECK, status=1)
    assert (project.repository / name).read_text() == "mine"
    assert project.run_git("show", f"refs/covey/candidate:{name}") == "agent"

    project.run_git("stash", "--all")
    (project.repository / "unrelated").write_text("mine")
    report = project.run_merge()
    assert (report["merged"], report["checkRuns"]) == (["t"], 0)


def test_merge_waits_for_a_git_command_of_the_user(project):
    complete_tasks(project, t="echo > t")
    lock_file = project.repository / ".git/index.lock"

    def end_git_command():
        wait_until(lock_file.exists)
        time.sleep(1)
        lock_file.unlink()

    with ThreadPoolExecutor() as executor:
        executor.submit(end_git_command)
        assert project.run_merge(check=f"touch {lock_file}")["merged"] == ["t"]


def test_commit_that_the_user_makes_during_the_check_is_kept_and_checked(project):
    complete_tasks(project, t="echo > t")
    commit = (
        f"test -e user || (cd {project.repository} && echo > user && git add user && git commit -qm User)"
    )
    assert project.run_merge(check=commit)["checkRuns"] == 2
    assert project.list_files() == {"shared", "t", "user"}


def test_target_that_is_not_checked_out_moves_alone(project):
    project.run_covey("init", "--yes", "--check", CHECK)
    project.run_git("checkout", "-b", "feature")
    project.add_task("t", "echo > t")
    project.run_worker("--merge")
    assert (project.list_files("main"), project.list_files("HEAD")) == ({"shared", "t"}, {"shared"})


def test_commits_of_agents_outside_a_worker_are_checked_and_merged(project, tmp_path):
    for name, files in {"good": {"good": ""}, "bad": {"broken": ""}, "dirty": {"half": ""}}.items():
        project.add_task(name, "")
        project.run_git("worktree", "add", "-b", f"own-{name}", tmp_path / name)
        commit_files(tmp_path / name, files)
        if name == "dirty":
            (tmp_path / name / "rest").touch()
        with project.open_agent(name, cwd=tmp_path / name) as agent:
            agent.complete(name, "Done")

    report = project.run_merge(status=1)
    assert (report["merged"], report["unmerged"]["bad"]["state"]) == (["good"], "check_failed")
    assert "uncommitted changes" in report["unmerged"]["dirty"]["reason"]
    assert (project.get_task("good").check, "own-good" in project.list_branches()) == ("passed", True)
    assert "good" in project.run_covey("task", "diff", "good")


def test_denied_commit_is_not_merged_under_a_later_task_of_the_same_checkout(project, tmp_path):
    project.run_git("worktree", "add", "-b", "own", tmp_path / "own")
    with project.open_agent("agent", cwd=tmp_path / "own") as agent:
        for name in ("first", "second"):
            project.add_task(name, "")
            commit_files(tmp_path / "own", {name: ""})
            agent.complete(name)
    project.run_covey("task", "approve", "first", "--deny")
    assert project.run_merge()["merged"] == []
    assert project.run_merge("second", status=1)["merged"] == []


def test_fix_task_of_a_denied_task_is_not_merged(project):
    complete_tasks(project, t="echo > broken; echo > work")
    project.run_merge(status=1)
    project.set_script("t-fix", "rm broken")
    project.run_worker()
    project.run_covey("task", "approve", "t", "--deny")
    assert project.run_merge()["merged"] == []
    project.run_covey("task", "approve", "t")
    project.run_merge(status=0)
    assert project.list_files() == {"shared", "work"}


def test_fix_task_that_lacks_the_commit_does_not_count_as_merging_it(project):
    complete_tasks(project, t="echo > broken; echo > work")
    project.run_merge(status=1)
    project.planner.complete("t-fix", "Nothing to do")
    assert "t" not in project.run_merge(status=1)["merged"]
    assert (get_merge_states(project, "t"), "work" in project.list_files("covey/t")) == (
        ["check_failed"],
        True,
    )

    project.run_covey("task", "retry", "t")
    project.set_script("t-fix-retry", "rm broken")
    project.run_worker("--merge", "--check", CHECK)
    assert project.list_files() == {"shared", "work"}


@pytest.mark.parametrize("untracked_file", ["covey.toml", "notes.txt"])
def test_task_completed_in_the_users_checkout_does_not_hold_back_its_dependents(project, untracked_file):
    (project.repository / untracked_file).touch()
    project.add_task("research", "")
    project.add_task("t", "echo > work", deps="research")
    project.planner.complete("research", "Use SQLite")
    project.run_worker("--merge", "--check", CHECK)
    expected_state = "merged" if untracked_file == "covey.toml" else "unmerged"
    assert get_merge_states(project, "research", "t") == [expected_state, "merged"]


@pytest.mark.parametrize("options", [(), ("--squash",)])
def test_tasks_that_a_reset_removed_are_not_merged_and_their_dependents_keep_them(project, options):
    project.add_task("kept", "echo draft > kept")
    project.run_worker()
    project.run_merge(*options)
    (project.repository / "kept").write_text("final\n")
    project.run_git("commit", "--all", "--amend", "--no-edit")
    base = project.run_git("rev-parse", "main")
    project.add_task("first", "echo 1 > first")
    project.add_task("second", "echo 2 > second", deps="first")
    project.run_worker()
    project.run_merge(*options)
    project.run_git("reset", "--hard", base)

    project.add_task("third", "cat first second > third", deps=["second", "kept"])
    project.run_worker()
    unmerged = project.run_merge(*options)["unmerged"]
    assert "`covey merge first` merges it again" in unmerged["first"]["reason"]
    assert unmerged["third"]["reason"] == "it waits for second"
    states = [project.get_task(name).merge for name in ("kept", "first", "second", "third")]
    assert states == ["merged", "removed", "removed", "unmerged"]
    assert (project.run_git("rev-parse", "main"), "covey/first" in project.list_branches()) == (base, True)

    assert project.run_merge("third", *options)["merged"] == ["first", "second", "third"]
    assert project.list_files() == {"shared", "kept", "first", "second", "third"}
    assert project.run_git("show", "main:kept", "main:third") == "final\n1\n2"
    assert project.run_merge()["unmerged"] == {}
    assert project.get_task("first").merge == "merged"


@pytest.mark.parametrize("rewrite", ["amend", "reset"])
@pytest.mark.parametrize("situation", ["finished", "conflicting", "unfinished"])
def test_commit_that_the_user_removed_from_the_target_does_not_return(project, rewrite, situation):
    removed_commit = project.commit_files({"secret": "", "kept": ""})
    ending = "[ $RUN != 1 ] || echo COVEY_OUTCOME: needs_input" if situation == "unfinished" else ""
    project.add_task("t", f"echo task > shared; {ending}")
    project.add_task("dependent", "echo > dependent", deps="t")
    project.set_script("t-fix", "echo resolved > shared")
    project.run_worker()
    if rewrite == "amend":
        project.run_git("rm", "secret")
        project.run_git("commit", "--amend", "-m", "Amended")
    else:
        project.run_git("reset", "--hard", "HEAD^")
    if situation == "conflicting":
        project.commit_files({"shared": "user\n"})
    if situation == "unfinished":
        project.run_covey("task", "answer", "t", "Go on")
    project.run_worker("--merge", "--check", CHECK)

    assert project.list_files() == {"shared", "dependent", *["kept"] * (rewrite == "amend")}
    assert project.run_git("show", "main:shared") == ("resolved" if situation == "conflicting" else "task")
    assert removed_commit not in project.run_git("rev-list", "main")
    assert get_merge_states(project, "t", "dependent") == ["merged"] * 2


def test_fast_forward_finishes_although_the_queue_is_killed_during_it(project):
    project.commit_files({".gitattributes": "*.slow filter=slow\n"})
    complete_tasks(project, t="echo > a.slow; echo > b.slow")
    wait = "touch $SCRATCH/filtering; until [ -e $SCRATCH/go ]; do sleep 0.02; done; echo progress >&2"
    project.run_git(
        "config", "filter.slow.smudge", f'[ "$PWD" != {project.repository} ] || {{ {wait}; }}; cat'
    )
    project.run_git("config", "filter.slow.clean", "cat")
    project.run_git("config", "filter.slow.required", "true")
    with project.machine.spawn_command("merge", "--check", "true") as merge:
        wait_until((project.scratch / "filtering").exists)
        merge.kill()
    (project.scratch / "go").touch()
    wait_until(lambda: "b.slow" in project.list_files())
    assert project.run_merge(check="true")["merged"] == ["t"]


def test_pull_request_leaves_the_target_alone(project, tmp_path):
    subprocess.run(["git", "init", "-q", "--bare", tmp_path / "remote"], check=True)
    project.run_git("remote", "add", "origin", tmp_path / "remote")
    gh = '#!/bin/sh\necho "$@" > $SCRATCH/gh; cat >> $SCRATCH/gh; echo https://example.invalid/pull/1\n'
    write_executable(tmp_path / "bin/gh", gh)
    project.machine.env["PATH"] = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
    complete_tasks(project, a="echo a > shared", b="echo > b", clash="echo c > shared")

    report = project.run_merge("--pr", status=1)
    assert (report["merged"], report["pullRequest"]) == (["a", "b"], "https://example.invalid/pull/1")
    commit, ref = project.run_git("ls-remote", "origin").split()
    assert (project.list_files(commit), project.list_files()) == ({"b", "shared"}, {"shared"})
    assert (
        f"pr create --base=main --head={ref.removeprefix('refs/heads/')}"
        in (project.scratch / "gh").read_text()
    )
    assert project.run_merge("--pr", status=1)["merged"] == []

    project.set_script("clash-fix", "grep -q '<<<<<<<' shared && echo ac > shared")
    project.run_worker()
    assert project.run_merge("--pr")["merged"] == ["clash", "clash-fix"]


def test_killed_queue_leaves_the_target_alone_and_the_next_run_finishes(project):
    complete_tasks(project, a="echo > a")
    check = "test -e $SCRATCH/checking || { touch stray $SCRATCH/checking; sleep 60; }; test ! -e stray"
    with project.machine.spawn_command("merge", "--check", check) as merge:
        wait_until((project.scratch / "checking").exists)
        merge.kill()
    assert project.list_files() == {"shared"}
    assert project.run_merge(check=check)["merged"] == ["a"]


def test_running_worker_merges_a_task_once_it_is_approved(project):
    project.add_task("t", "echo > Jenkinsfile")
    worker = project.start_worker("--merge", "--check", CHECK)
    read_log_until(worker, "covey task approve t")
    project.run_covey("task", "approve", "t")
    wait_until((project.repository / "Jenkinsfile").exists)


def test_bad_input_names_its_cause_and_changes_nothing(project):
    complete_tasks(project, t="echo > t")
    assert "covey init" in project.run_covey("merge", status=1)
    assert "no-such-program was not found" in project.run_covey(
        "merge", "--check", "no-such-program -q", status=1
    )
    assert 'No task "typo"' in project.run_covey("merge", "--check", "true", "typo", status=1)
    project.commit_files({"user": ""})
    project.run_git("-c", "sequence.editor=sed -i.bak s/pick/edit/", "rebase", "--interactive", "HEAD^")
    for command in (
        ["merge", "--check", "true"],
        ["work", "--merge", "--check", "true", "true"],
        ["init", "--check", "true"],
    ):
        assert "A rebase is in progress" in project.run_covey(*command, status=1)
    assert (project.list_files(), project.planner.tasks()) == ({"shared", "user"}, [])


@pytest.mark.parametrize("culprit", range(32))
def test_bisection_of_32_commits_takes_six_checks(culprit):
    counts = []
    assert bisect_batch(32, lambda count: counts.append(count) or count <= culprit) == Bisection(
        culprit, False
    )
    assert len(counts) == 6
