"""The real `covey merge` under random conflicts, failures, flakes, user commits and SIGKILLs.

MERGE_SEEDS=N runs N seeds instead of the default few.
"""

import collections
import os
import random
import re
import signal

import pytest

from covey.operations.table import CompleteTask
from covey.protocol.delivery import GitState
from tests.support.programs import require_program
from tests.support.projects import CHECK, write_executable
from tests.support.repositories import commit_files, run_git

SEEDS = range(int(os.environ.get("MERGE_SEEDS", "4")))
TASK_COUNT = 6

# Each run consumes a line of `events`, and records the tree if it passes.
CHECK_SCRIPT = f"""#!/bin/sh
event=$(head -n 1 "$SCRATCH/events"); sed -i.bak 1d "$SCRATCH/events"
case $event in
    flake) exit 1;;
    commit) (cd "$REPOSITORY" && echo $$ >> user && git add user && git commit -qm "User commit" user);;
esac
{CHECK} && git rev-parse HEAD^{{tree}} >> "$SCRATCH/passed"
"""
# It kills its parent before or after the git call whose number is in `countdown`.
GIT_WRAPPER = """#!/bin/sh
read remaining crash_point < "$SCRATCH/countdown"
echo $((remaining - 1)) $crash_point > "$SCRATCH/countdown"
case "$*" in *--ff-only*) [ $crash_point = advance ] && remaining=1;; esac
[ $remaining = 1 ] || exec {git} "$@"
[ $crash_point = before ] || {git} "$@"
kill -9 $PPID
"""
FIX_SCRIPT = r"""rm -f broken right
for name in $(git diff --name-only --diff-filter=U); do
    [ ! -e $name ] || { grep -v '^[<=>]\{7\}' $name > resolved; mv resolved $name; }
done"""


class Scenario:
    def __init__(self, project, seed, tmp_path):
        self.project, self.rng = project, random.Random(seed)
        self.options = self.rng.choice([[], ["--squash"]])
        self.commits, self.deleted_files = {}, set()
        self.clone = tmp_path / "agent"
        project.run_git("worktree", "add", "--detach", self.clone)
        self.check = project.scratch / "check"
        write_executable(self.check, CHECK_SCRIPT.replace("git ", f"{require_program('git')} "))
        write_executable(tmp_path / "bin/git", GIT_WRAPPER.format(git=require_program("git")))
        self.crashing_path = f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}"
        project.machine.env["REPOSITORY"] = str(project.repository)
        (project.scratch / "passed").touch()

    def complete_random_task(self):
        task_id, rng, project = f"t{len(self.commits)}", self.rng, self.project
        dependencies = rng.sample(sorted(self.commits), min(len(self.commits), rng.choice([0, 0, 1])))
        base = self.commits[dependencies[0]] if dependencies else project.run_git("rev-parse", "main")
        run_git(self.clone, "checkout", "--detach", base)
        extra_file = rng.choice(["shared", "shared", "broken", "left", "right", task_id, task_id])
        self.commits[task_id] = commit_files(self.clone, {task_id: "", extra_file: f"{task_id}\n"}, task_id)
        project.add_task(task_id, "", deps=dependencies)
        git = GitState(self.commits[task_id], base=base)
        project.planner.call(CompleteTask(task_id=task_id, git=git))

    def run_merge(self, *, may_crash):
        project, rng = self.project, self.rng
        events = rng.choices(["none", "flake", "commit"], [6, 2, 1], k=6) if may_crash else []
        (project.scratch / "events").write_text("".join(f"{event}\n" for event in events))
        crash_point = rng.choice(["before", "after", "advance"])
        (project.scratch / "countdown").write_text(f"{rng.randint(1, 90)} {crash_point}\n")
        project.machine.env["PATH"] = self.crashing_path if may_crash else os.environ["PATH"]
        result = project.machine.run_command("merge", "--check", self.check, *self.options, check=False)
        project.machine.env["PATH"] = os.environ["PATH"]
        assert result.returncode in (0, 1, -signal.SIGKILL)
        assert not re.search("Traceback|covey error", result.stderr), result.stderr
        self.assert_target_only_held_passing_trees()

    def run_fix_tasks(self):
        (self.project.scratch / "events").write_text("")
        for task in self.project.planner.tasks():
            self.project.set_script(task.task_id, FIX_SCRIPT)
        self.project.run_worker()

    def delete_a_merged_file(self):
        """A task that was merged a second time would bring its file back."""
        if names := sorted(self.project.list_files() & self.commits.keys()):
            self.deleted_files.add(name := self.rng.choice(names))
            self.project.run_git("rm", name)
            self.project.run_git("commit", "-m", "User commit")

    def assert_target_only_held_passing_trees(self):
        passed_trees = (self.project.scratch / "passed").read_text().split()
        for entry in self.project.run_git("reflog", "--format=%T %gs", "main").splitlines():
            tree, _, action = entry.partition(" ")
            assert tree in passed_trees or action in ("commit: User commit", "commit (initial): Start"), entry


@pytest.mark.parametrize("seed", SEEDS)
def test_target_only_holds_passing_trees_and_each_task_is_merged_once(project, tmp_path, seed):
    scenario = Scenario(project, seed, tmp_path)
    while len(scenario.commits) < TASK_COUNT:
        for _ in range(scenario.rng.randint(2, 3)):
            scenario.complete_random_task()
        scenario.run_merge(may_crash=True)
        scenario.run_merge(may_crash=True)
        if scenario.rng.random() < 0.5:
            scenario.delete_a_merged_file()
    for _ in range(3 * TASK_COUNT):
        scenario.run_merge(may_crash=False)
        if not project.planner.tasks():
            break
        scenario.run_fix_tasks()

    assert {project.get_task(task_id).merge for task_id in scenario.commits} == {"merged"}
    assert project.list_files() & scenario.commits.keys() == scenario.commits.keys() - scenario.deleted_files
    history = project.run_git("log", "--first-parent", "--format=%P %(trailers:key=Covey-Commit,valueonly)")
    merged_commits = collections.Counter(history.split())
    assert max(merged_commits[commit] for commit in scenario.commits.values()) <= 1
    assert project.run_git("status", "--porcelain") == ""
