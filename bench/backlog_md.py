"""Compares `covey task add` and `task list` with Backlog.md: `python -m bench.backlog_md PROGRAM`.

PROGRAM is the path of Backlog.md's native binary. Both tools run in a git repository with the same number of
open tasks, and take turns. Backlog.md's checks of branches and remotes are off, which is its fastest setting.
"""

import argparse
import functools
import statistics
import subprocess

from bench.node.harness import COVEY, Machine, create_machines, measure_ms, print_table

TARGET_RATIOS = {100: 10, 5_000: 50}
"""By the number of tasks."""


def fill_backlogs(covey: Machine, rival: Machine, task_count: int) -> None:
    subprocess.run(["git", "init", "--quiet"], cwd=covey.home, env=covey.env, check=True)
    titles = {number: f"Step {number} of the plan" for number in range(1, task_count + 1)}
    (covey.home / "plan.md").write_text("".join(f"- [ ] {title}\n" for title in titles.values()))
    covey.run_command("task", "add", "--file", "plan.md")
    options = ["--integration-mode", "none", "--check-branches", "false", "--include-remote", "false"]
    rival.run_command("init", "bench", "--defaults", *options)
    for number, title in titles.items():
        fields = f"id: TASK-{number}\ntitle: {title}\nstatus: To Do\ncreated_date: '2027-01-01 09:00'"
        (rival.home / "backlog" / "tasks" / f"task-{number} - Step.md").write_text(f"---\n{fields}\n---\n")
    assert titles[task_count] in covey.run_command("task", "list")
    assert titles[task_count] in rival.run_command("task", "list", "--plain")


def compare_commands(program: str, task_count: int, run_count: int) -> list[list[object]]:
    with create_machines(COVEY, 1) as (covey,):
        rival = Machine([program], covey.home)
        fill_backlogs(covey, rival, task_count)
        commands = {
            "List": [(covey, "task", "list"), (rival, "task", "list", "--plain")],
            "Add": [(covey, "task", "add", "Sample"), (rival, "task", "create", "Sample")],
        }
        rows: list[list[object]] = []
        for name, pair in commands.items():
            actions = [functools.partial(machine.run_command, *arguments) for machine, *arguments in pair]
            samples = [[measure_ms(action) for action in actions] for _ in range(run_count)]
            own_ms, rival_ms = map(statistics.median, zip(*samples, strict=True))
            ratios = f"{rival_ms / own_ms:.1f}x", f"{TARGET_RATIOS[task_count]}x"
            rows.append([f"{name}, at {task_count:,} tasks", own_ms, rival_ms, *ratios])
        return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument("--runs", type=int, default=7)
    options = parser.parse_args()
    rows = [row for count in TARGET_RATIOS for row in compare_commands(options.program, count, options.runs)]
    print_table(["Milliseconds", "Covey", "Backlog.md", "Better by", "Goal"], rows)


if __name__ == "__main__":
    main()
