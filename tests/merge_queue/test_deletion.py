"""`covey task delete` removes a task's unmerged work from every clone, and reports what it keeps."""

import json
import re
import shlex

from tests.support.repositories import run_git
from tests.support.teams import has_commit, wait_for_task
from tests.support.teams import team as team
from tests.support.waiting import wait_until


def list_remains(member, text):
    """Return the objects that survive `git gc`, and the worktrees' files, that contain `text`."""
    member.run_git("gc", "--quiet", "--prune=now")
    objects = member.run_git("cat-file", "--batch-all-objects", "--batch-check=%(objecttype) %(objectname)")
    blobs = [line.split()[1] for line in objects.splitlines() if line.startswith("blob")]
    files = [path for root in member.list_worktrees() for path in root.iterdir() if path.is_file()]
    return [
        *(blob for blob in blobs if text in member.run_git("cat-file", "blob", blob)),
        *(path for path in files if text in path.read_text()),
    ]


def test_every_attempt_is_erased_from_each_clone_even_one_that_was_offline(team):
    ada, bob, eve = members = [team.add_member(label) for label in ("ada", "bob", "eve")]
    team.connect_members()
    ada.add_task("other", "echo public > other")
    ada.run_worker()
    script = (
        "echo confidential $RUN > leak; [ $RUN != 1 ] || { echo Which?; echo COVEY_OUTCOME: needs_input; }"
    )
    ada.add_task("leak", script)
    ada.run_worker()
    snapshot = ada.run_git("rev-parse", "covey/leak")
    wait_until(lambda: has_commit(bob, snapshot) and has_commit(eve, snapshot))
    bob.run_covey("task", "answer", "leak", "That one")
    bob.run_worker()
    commit = wait_for_task(ada, "leak").commit
    wait_until(lambda: has_commit(ada, commit) and has_commit(eve, commit))
    assert all(list_remains(member, "confidential") for member in members)
    assert list(bob.machine.path.glob("transfers/outgoing/leak.*"))
    eve.machine.stop_node()

    assert "kept" not in bob.run_covey("task", "delete", "leak")
    assert (list_remains(bob, "confidential"), list(bob.machine.path.glob("transfers/*/leak.*"))) == ([], [])
    eve.machine.start_node()
    for member in (ada, eve):
        wait_until(lambda member=member: "leak" not in member.run_git("for-each-ref"))
    # Unlike the erasure that the deletion started, a repeated one ends before the command does.
    ada.run_covey("task", "delete", "leak")
    assert list_remains(ada, "confidential") == list_remains(eve, "confidential") == []
    assert ada.list_branches() == ["covey/other", "main"]
    assert bob.run_merge()["merged"] == ["other"]


def test_work_that_a_user_or_another_task_has_is_kept_and_reported(project):
    names = ["squashed", "extended", "open", "dependency", "candidate"]
    for name in names:
        project.add_task(name, f"echo work of {name} > {name}")
    project.add_task("dependent", "touch dependent", deps="dependency")
    project.run_worker()
    project.run_merge("squashed", "--squash")
    project.run_git("switch", "covey/extended")
    users_commit = project.commit_files({"mine": "mine\n"})
    project.run_git("switch", "main")
    project.run_git("worktree", "add", checkout := project.scratch / "checkout", "covey/open")
    (project.repository / "candidate").write_text("in the way")
    assert "refs/covey/candidate" in project.run_covey("merge", "candidate", "--check", "true", status=1)

    kept = json.loads(project.machine.run_command("task", "delete", *names, "--json").stdout)["kept"]
    assert {each["taskId"]: (each["directory"], each["reason"]) for each in kept} == {
        "squashed": (str(project.repository), "its commits are in main"),
        "extended": (
            str(project.repository),
            "the branch covey/extended ends with a commit that no worker of this node made",
        ),
        "open": (str(checkout), "the branch covey/open is checked out"),
        "dependency": (str(project.repository), "its commits are in covey/dependent"),
    }
    assert project.run_git("rev-parse", "covey/extended") == users_commit
    assert list_remains(project, "work of candidate") == []
    run_git(checkout, "switch", "--detach")
    assert "Work of extended is kept in" in project.run_covey("task", "delete", "open", "extended")
    assert project.list_branches() == ["covey/dependent", "covey/extended", "main"]


def test_stray_work_and_saved_files_go_and_the_printed_command_prunes_the_objects(project):
    project.commit_files({".gitignore": "notes\n"})
    project.add_task(
        "leak",
        """echo confidential > notes
        if [ $RUN = 1 ]; then
            git switch -q --detach; echo confidential > stray; git add stray
            git commit -qm Stray; git switch -q -
        fi
        echo confidential $RUN > leak""",
    )
    project.run_worker()
    (unreported_directory := project.machine.path / "unreported").mkdir(exist_ok=True)
    for name in ("leak.a1.txt", "leak.other.a1.txt"):
        (unreported_directory / name).touch()
    assert "refs/covey/saved/" in project.run_git("for-each-ref")
    assert list(project.machine.path.glob("preserved/*/leak.*"))
    commit = project.run_git("rev-parse", "covey/leak")
    project.run_git("switch", "--detach", commit)
    project.run_git("switch", "main")
    (project.scratch / "mine").write_text("the user's own unreachable work")
    users_object = project.run_git("hash-object", "-w", project.scratch / "mine")

    output = project.run_covey("task", "delete", "leak")

    assert project.run_git("for-each-ref", "--format=%(refname)") == "refs/heads/main"
    assert not list(project.machine.path.glob("preserved/*/leak.*"))
    assert [path.name for path in unreported_directory.iterdir()] == ["leak.other.a1.txt"]
    list_objects = "cat-file", "--batch-all-objects", "--batch-check=%(objectname)"
    assert {commit, users_object} <= set(project.run_git(*list_objects).split())
    project.run_git(*shlex.split(re.search(r"too: git (.*)", output)[1]))
    assert commit not in project.run_git(*list_objects)
    assert list_remains(project, "confidential") == []


def test_running_attempt_is_erased_once_it_has_stopped(project):
    project.add_task("leak", "echo confidential > leak; touch $SCRATCH/started; sleep 60")
    project.start_worker("--worktree")
    wait_until((project.scratch / "started").exists)
    project.run_covey("task", "delete", "leak")
    (worktree,) = project.list_worktrees()
    wait_until(lambda: not (worktree / "leak").exists())
    assert project.list_branches() == ["main"]
