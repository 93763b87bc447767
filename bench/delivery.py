"""Times the merge queue and the worktree pool beside plain git.

Usage: python -m bench.delivery [merge] [task] [setup] [--branches 32] [--check-seconds 2] [--files 20000]

Each Covey figure is taken through the real command, with its node running.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from covey import Agent

COVEY = [sys.executable, "-m", "covey"]
WRITE_FILE = ["sh", "-c", 'echo done > "$COVEY_TASK_ID"']


def run_command(directory, *command, check=True):
    return subprocess.run(list(map(str, command)), cwd=directory, check=check, capture_output=True, text=True)


def measure_seconds(action, *arguments, **options):
    started_at = time.perf_counter()
    action(*arguments, **options)
    return time.perf_counter() - started_at


def count_lines(path):
    return len(path.read_text().splitlines())


@contextlib.contextmanager
def create_project(file_count):
    """Yield a repository of `file_count` files, and a function that adds tasks to its node."""
    with tempfile.TemporaryDirectory(prefix="covey-bench-") as temporary_directory:
        root = Path(temporary_directory)
        os.environ |= {"COVEY_CONFIG_DIR": str(root / "state"), "COVEY_NETWORK": "local"}
        os.environ |= {"GIT_CONFIG_GLOBAL": str(root / "gitconfig")}
        (root / "gitconfig").write_text("[user]\nname = Bench\nemail = bench@example.invalid\n")
        repository = root / "repository"
        for index in range(file_count):
            path = repository / f"package{index // 400}" / f"module{index // 20}" / f"file{index}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"line of file {index}\n" * 40)
        for arguments in (
            ["init", "-b", "main"],
            ["add", "."],
            ["-c", "gc.auto=0", "commit", "-m", "Start"],
            ["gc"],
        ):
            run_command(repository, "git", *arguments)
        try:
            with Agent("planner", cwd=repository) as planner:
                yield (
                    repository,
                    lambda ids: [planner.add_task(f"Write {name}", task_id=name) for name in ids],
                )
        finally:
            run_command(repository, *COVEY, "stop")


def merge_one_at_a_time(repository, branches, check):
    """The baseline: merge each branch, run the check, and undo the merge if it fails."""
    for branch in branches:
        run_command(repository, "git", "merge", "--no-edit", branch)
        if run_command(repository, "sh", "-c", check, check=False).returncode:
            run_command(repository, "git", "reset", "--hard", "ORIG_HEAD")


def compare_merges(branch_count, check_seconds, failing_index):
    task_ids = ["broken" if index == failing_index else f"task{index}" for index in range(branch_count)]
    with create_project(200) as (repository, add_tasks):
        add_tasks(task_ids)
        run_command(repository, *COVEY, "work", "--worktree", "--until-empty", "--", *WRITE_FILE)
        copy, counter = repository.with_name("copy"), repository.with_name("checks")
        shutil.copytree(repository, copy, ignore=shutil.ignore_patterns("worktrees"))
        check = f"echo >> {counter}; sleep {check_seconds}; test ! -e broken"
        loop_seconds = measure_seconds(
            merge_one_at_a_time, copy, [f"covey/{name}" for name in task_ids], check
        )
        loop_runs = count_lines(counter)
        covey_seconds = measure_seconds(
            run_command, repository, *COVEY, "merge", "--check", check, check=False
        )
        trees = {run_command(each, "git", "rev-parse", "main^{tree}").stdout for each in (repository, copy)}
        assert len(trees) == 1, "the queue and the loop must end at the same tree"
        label = "all pass" if failing_index is None else f"branch {failing_index + 1} fails"
        print(
            f"Merging {branch_count} branches, {label}: {count_lines(counter) - loop_runs} check runs in "
            f"{covey_seconds:.1f} s; the loop, {loop_runs} in {loop_seconds:.1f} s "
            f"({loop_seconds / covey_seconds:.1f}x)"
        )


def compare_task_cost(file_count, task_count=20):
    with create_project(file_count) as (repository, add_tasks):
        baseline_seconds = statistics.median(
            measure_seconds(run_command, repository, "git", "worktree", "add", f"../worktree{index}")
            for index in range(5)
        )
        add_tasks([f"task{index}" for index in range(task_count + 1)])
        # The interval between two starts of the command covers every stage of one task.
        starts = repository.with_name("starts")
        command = ["sh", "-c", f'touch {starts}.$COVEY_TASK_ID; echo done > "$COVEY_TASK_ID"']
        run_command(
            repository, *COVEY, "work", "--worktree", "--check", "true", "--until-empty", "--", *command
        )
        times = sorted(path.stat().st_mtime for path in repository.parent.glob("starts.*"))
        assert len(times) == task_count + 1
        task_seconds = (times[-1] - times[0]) / task_count
        print(
            f"A task after the first, at {file_count:,} files: {task_seconds:.2f} s; `git worktree add`, "
            f"{baseline_seconds:.2f} s ({task_seconds / baseline_seconds:.0%} of it)"
        )


def count_setup_runs(task_count=20, job_count=3):
    with create_project(200) as (repository, add_tasks):
        add_tasks([f"task{index}" for index in range(task_count)])
        counter = repository.with_name("setups")
        options = [
            "--worktree",
            "--jobs",
            job_count,
            "--setup",
            f"echo >> {counter}; sleep 1",
            "--check",
            "true",
        ]
        run_command(repository, *COVEY, "work", *options, "--until-empty", "--", *WRITE_FILE)
        print(f"Set-up runs for {task_count} tasks on {job_count} jobs: {count_lines(counter)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["merge", "task", "setup"])
    parser.add_argument("--branches", type=int, default=32)
    parser.add_argument("--check-seconds", type=float, default=2)
    parser.add_argument("--files", type=int, default=20_000)
    options = parser.parse_args()
    parts = options.parts or ["merge", "task", "setup"]
    if "merge" in parts:
        for failing_index in (None, options.branches // 3):
            compare_merges(options.branches, options.check_seconds, failing_index)
    if "task" in parts:
        compare_task_cost(options.files)
    if "setup" in parts:
        count_setup_runs()


if __name__ == "__main__":
    main()
