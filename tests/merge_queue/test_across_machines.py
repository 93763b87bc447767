"""Workers and merge queues on paired machines that share no git remote and no directory."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.programs import require_program
from tests.support.projects import CHECK
from tests.support.repositories import commit_files, create_repository, run_git
from tests.support.teams import has_commit, wait_for_task
from tests.support.teams import team as team
from tests.support.waiting import wait_until
from tests.support.workers import read_log_until, wait_for_log


@pytest.fixture
def pair(team):
    members = team.add_member("ada"), team.add_member("bob")
    team.connect_members()
    return members


def run_task(member, task_id, script, **options):
    member.add_task(task_id, script, **options)
    member.run_worker("--max-tasks", 1)
    return member.get_task(task_id)


def restart_node(member, peer_count=1):
    member.machine.start_node().wait_for_peers(peer_count)


def test_dependent_waits_for_a_commit_which_a_third_node_passes_on(team):
    ada, bob, eve = (team.add_member(label) for label in ("ada", "bob", "eve"))
    team.connect_members()
    eve.machine.stop_node()
    commit = run_task(ada, "first", "git mv shared renamed; echo one >> renamed").commit
    wait_until(lambda: has_commit(bob, commit))
    ada.machine.stop_node()

    bob.add_task("second", "cat renamed; echo two >> renamed", deps="first")
    config = bob.repository / "covey.toml"
    config.rename(config.with_suffix(".away"))
    restart_node(eve)
    wait_for_task(eve, "second", lambda task: task.awaited_commits)
    assert f"second waits for commit {commit[:12]} of first" in eve.run_worker()
    assert "(ada) is not connected" in eve.run_covey("task", "show", "second")
    assert f"needs commit {commit[:12]}" in eve.run_covey("top", "--once")
    assert "waits for the commit of first" in eve.run_covey("task", "list")
    assert "(ada) is not connected" in eve.run_covey("task", "diff", "first", status=1)
    assert "(ada) is not connected" in eve.run_merge()["unmerged"]["first"]["reason"]

    config.with_suffix(".away").rename(config)
    assert "rename to renamed" in eve.run_covey("task", "diff", "first")
    eve.run_worker()
    assert wait_for_task(bob, "second").result == "start\none"
    assert bob.run_merge()["merged"] == ["first", "second"]
    restart_node(ada, 2)
    wait_for_task(ada, "second", lambda task: task.merge == "merged")
    assert ada.run_merge()["head"] == bob.run_git("rev-parse", "main")
    assert ada.list_branches() == ["main"]
    ada.run_git("reset", "--hard", "main@{1}")
    assert ada.run_merge()["merged"] == []
    wait_for_task(bob, "second", lambda task: task.merge == "removed")
    assert (bob.run_merge()["unmerged"], bob.get_task("second").merge) == ({}, "removed")


def test_commit_of_an_unpaired_node_runs_no_hook_or_check_until_it_is_paired(team):
    ada, bob, eve = (team.add_member(label) for label in ("ada", "bob", "eve"))
    for member in (ada, eve):
        bob.machine.pair_with(member.machine)
    for member in (ada, bob, eve):
        member.machine.start_node()
    run_task(eve, "foreign", "touch foreign")
    wait_for_task(ada, "foreign")
    ada.run_git("fetch", eve.repository, "covey/foreign")
    record_run = "test ! -e foreign || echo {} >> $SCRATCH/executed"
    ada.write_hook("post-checkout", record_run.format("hook"))
    ada.add_task("dependent", "true", deps="foreign")

    ada.run_worker()
    report = ada.run_merge("foreign", check=record_run.format("check"), status=1)
    assert "paired" in report["unmerged"]["foreign"]["reason"]
    assert not (ada.scratch / "executed").exists()

    ada.machine.pair_with(eve.machine)
    assert ada.run_merge("foreign", check=record_run.format("check"))["merged"] == ["foreign"]
    assert set((ada.scratch / "executed").read_text().split()) == {"hook", "check"}


def test_unfinished_work_continues_on_the_other_machine_and_back(pair):
    ada, bob = pair
    (ada.repository / ".env").write_text("TOKEN=a-secret-value\n")
    script = """
        echo $RUN > progress; echo $RUN >> runs
        case $RUN in
            1) exit 75;;
            2) echo Which one?; echo COVEY_OUTCOME: needs_input;;
            3|4) exit 1;;
            5) echo COVEY_OUTCOME: failed;;
        esac
    """
    ada.add_task("t", script)
    limited_worker = ada.start_worker()
    read_log_until(limited_worker, "handed back")
    limited_worker.kill()
    bob.run_worker()
    assert ".env" not in bob.list_files("covey/t")
    wait_for_task(ada, "t", lambda task: task.question)
    assert "+1\n+2" in ada.run_covey("task", "diff", "t")
    ada.run_covey("task", "answer", "t", "That one")
    ada.run_worker(status=1)
    wait_for_task(bob, "t", lambda task: task.status == "failed")
    bob.run_covey("task", "retry", "t")
    bob.set_script("t-retry", "true")
    bob.run_worker("--merge")
    assert bob.run_git("show", "main:runs").split() == ["1", "2", "3", "4", "5"]
    assert bob.run_git("show", "main:progress") == "5"
    assert "Unfinished" not in bob.run_git("log", "main")


def test_dependent_waits_for_the_last_commit_of_a_command_that_completed_its_own_task(pair):
    ada, bob = pair
    script = f"""
        {sys.executable} -c 'import covey; covey.Agent().complete("first")'; echo late > late
        until [ -e $SCRATCH/go ]; do sleep 0.02; done
    """
    ada.add_task("first", script)
    ada.add_task("second", "cat late", deps="first")
    first_worker = ada.start_worker("--max-tasks", 1)
    wait_for_task(bob, "first")
    second_worker = bob.start_worker("--max-tasks", 1)
    read_log_until(second_worker, "is still committing")
    (ada.scratch / "go").touch()
    wait_for_log(first_worker)
    wait_for_log(second_worker)
    assert bob.get_task("second").result == "late"


def test_machines_that_merge_at_once_take_turns_and_one_fix_serves_both(pair):
    ada, bob = pair
    run_task(ada, "left-edit", "echo left > shared")
    run_task(bob, "right-edit", "echo right > shared")
    wait_for_task(ada, "right-edit")
    check = "touch $SCRATCH/checking; until [ -e $SCRATCH/go ]; do sleep 0.02; done"
    options = {"stderr": subprocess.PIPE, "text": True}
    with ada.machine.spawn_command("merge", "left-edit", "--check", check, **options) as first_merge:
        wait_until((ada.scratch / "checking").exists)
        with bob.machine.spawn_command("merge", **options) as second_merge:
            try:
                read_log_until(second_merge, "waiting for the merge")
            finally:
                (ada.scratch / "go").touch()
            wait_for_log(first_merge)
            wait_for_log(second_merge, 1)
    assert bob.run_git("show", "main:shared") == "left"
    bob.set_script("right-edit-fix", "echo both > shared")
    bob.run_worker("--merge")
    wait_for_task(ada, "right-edit-fix", lambda task: task.merge == "merged")
    assert ada.run_merge()["head"] == bob.run_git("rev-parse", "main")
    assert ada.run_git("show", "main:shared") == "both"


@pytest.mark.parametrize("options", [(), ("--squash",)], ids=["merge", "squash"])
def test_conflicting_merges_in_a_partition_converge_with_one_fix_task(pair, options):
    ada, bob = pair
    for member, other, name in ((ada, bob, "one"), (bob, ada, "two")):
        other.machine.stop_node()
        run_task(member, name, f"echo {name} > shared; echo > {name}")
        assert member.run_merge(*options)["merged"] == [name]
    restart_node(ada)
    wait_for_task(ada, "two", lambda task: task.merge == "merged")
    assert ada.run_merge(*options, status=1)["unmerged"]["two"]["fixTaskId"] == "two-fix"
    wait_for_task(bob, "two", lambda task: task.merge == "conflict")
    assert "waits for the fix of two" in bob.run_merge(*options)["unmerged"]["one"]["reason"]

    bob.set_script("two-fix", "grep -c '^<<<<<<<' shared && echo both > shared")
    bob.run_worker("--merge", *options)
    wait_for_task(ada, "two-fix", lambda task: task.merge == "merged")
    for member in (ada, bob):
        assert member.run_merge(*options)["unmerged"] == {}
        assert member.run_git("show", "main:shared") == "both"
        assert {"one", "two"} <= member.list_files()
    assert {task.task_id: task.merge for task in bob.planner.tasks(status="all")} == dict.fromkeys(
        ("one", "two", "two-fix"), "merged"
    )


def test_fix_task_sees_the_other_machines_target_and_each_machine_approves_protected_paths(pair):
    ada, bob = pair
    ada.commit_files({"shared": "by hand\n"})
    run_task(bob, "t", "echo task > shared")
    wait_for_task(ada, "t")
    ada.run_merge(status=1)
    bob.set_script("t-fix", "grep -q 'by hand' shared && echo both > shared; echo > .worktreeinclude")
    wait_for_task(bob, "t-fix", lambda task: True)
    bob.run_worker()
    wait_for_task(ada, "t-fix")
    for member in (ada, bob):
        assert member.run_merge(status=int(member is ada))["unmerged"]["t-fix"]["state"] == "needs_approval"
        member.run_covey("task", "approve", "t-fix")
        member.run_merge()
        assert member.run_git("show", "main:shared") == "both"
        wait_for_task(bob, "t", lambda task: task.merge == "merged")
        assert wait_for_task(bob, "t-fix", lambda task: task.merge == "merged")


def test_lfs_content_travels_with_its_commit(team):
    require_program("git-lfs")
    ada, bob = team.add_member("ada"), team.add_member("bob")
    team.connect_members()
    for member in (ada, bob):
        member.run_git("lfs", "install", "--local")
    run_task(ada, "first", "git lfs track '*.bin'; seq 100000 > data.bin")
    wait_for_task(bob, "first")
    assert run_task(bob, "second", "tail -1 data.bin; echo new > new.bin", deps="first").result == "100000"
    wait_for_task(ada, "second")
    ada.run_merge(check="grep -qx new new.bin")
    assert ada.run_git("show", "main:new.bin").startswith("version https://git-lfs")
    assert (ada.repository / "new.bin").read_text() == "new\n"


def test_submodule_commit_comes_from_the_submodules_own_remote(team, tmp_path):
    library = create_repository(tmp_path / "library", {"version": "1"})
    ada, allow_files = team.add_member("ada"), ("-c", "protocol.file.allow=always")
    ada.run_git(*allow_files, "submodule", "add", library, "library")
    ada.commit_files({})
    bob = team.add_member("bob")
    bob.run_git(*allow_files, "submodule", "update", "--init")
    team.connect_members()
    # It exists only in Ada's checkout of the submodule.
    commit = commit_files(ada.repository / "library", {"version": "2"})
    run_task(
        ada,
        "upgrade",
        f"git -C library fetch -q {ada.repository}/library {commit} && git -C library checkout -q {commit}",
    )
    run_task(ada, "other", "echo > other")
    wait_for_task(bob, "other")
    assert bob.run_merge(status=1)["merged"] == ["other"]
    assert "submodule library is not available" in bob.get_task("upgrade").merge_record.check.log
    run_git(ada.repository / "library", "push", "origin", "HEAD:refs/heads/next")
    assert bob.run_merge("upgrade", check="grep -q 2 library/version")["merged"] == ["upgrade"]


def test_shallow_clone_takes_commits_above_its_boundary_and_names_the_remedy_for_others(team):
    ada, bob = team.add_member("ada"), team.add_member("bob", initialize=False)
    old_commit = run_task(ada, "old", "echo > old").commit
    ada.commit_files({"newer": ""})
    shutil.rmtree(bob.repository)
    run_git(team.root, "clone", "--depth=1", ada.repository.as_uri(), bob.repository)
    # Only the origin's URL shows that a shallow clone is the same repository.
    ada.run_git("remote", "add", "origin", ada.repository.as_uri())
    bob.run_covey("init", "--yes", "--check", CHECK)
    team.connect_members()
    ada.add_task("stale", "git merge -q --no-edit " + old_commit)
    ada.add_task("new", "echo > new")
    ada.run_worker()
    wait_for_task(bob, "new")
    wait_for_task(bob, "stale")
    report = bob.run_merge()
    assert report["merged"] == ["new"]
    assert "git fetch --unshallow" in report["unmerged"]["stale"]["reason"]
    bob.run_git("fetch", "--unshallow")
    assert "stale" in json.loads(bob.run_covey("task", "diff", "stale", "--json"))["taskId"]
    assert "stale" in bob.run_merge()["merged"]


def test_second_clone_on_one_machine_receives_commits_too(team):
    first = team.add_member("ada")
    second = team.add_member("ada")
    run_task(first, "first", "echo one > one")
    assert run_task(second, "second", "cat one", deps="first").result == "one"


def test_secret_in_a_commit_reaches_no_peer(pair):
    ada, bob = pair
    ada.machine.start_node()
    ada.machine.env |= {"DEPLOY_TOKEN": "from-the-environment", "SAMPLE_KEY": "in-the-repository"}
    ada.commit_files({"sample": "in-the-repository\n"})
    script = """cp sample copy; echo fine > work
        [ $RUN = 2 ] || { echo $DEPLOY_TOKEN > work; git add .; git commit -qm Work; }"""
    commit = run_task(ada, "corrected", script).commit
    assert "The value of DEPLOY_TOKEN is in work" in ada.read_prompt("corrected", 2)
    wait_until(lambda: has_commit(bob, commit))

    run_task(ada, "unfinished", "echo $DEPLOY_TOKEN > work; echo Why?; echo COVEY_OUTCOME: needs_input")
    wait_for_task(bob, "unfinished", lambda task: task.question)
    assert "secret" in bob.run_covey("task", "diff", "unfinished", status=1)
    assert "from-the-environment" in ada.run_git("show", "covey/unfinished:work")

    (ada.repository / ".env").write_text("API_KEY=from-the-file\n")
    (ada.repository / ".git/info/exclude").write_text(".env\n")
    ada.add_task("manual", "")
    ada.commit_files({"settings": "from-the-file\n"})
    ada.planner.complete("manual")
    wait_for_task(bob, "manual")
    assert "The value of API_KEY is in settings" in bob.run_covey("task", "diff", "manual", status=1)
    objects = subprocess.check_output(
        ["git", "cat-file", "--batch", "--batch-all-objects"], cwd=bob.repository
    )
    assert b"from-the-" not in objects
