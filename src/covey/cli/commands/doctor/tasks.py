"""Reports open tasks that workers skip because an unpaired node signed them or their inputs."""

import contextlib
from collections.abc import Iterator

from covey.cli.commands.doctor.models import Finding
from covey.client.session import Session
from covey.config.state_directory import StateDirectory
from covey.operations.results import TaskView
from covey.operations.table import USER_SEAT, ListTasks

_MAX_DISPLAYED_TASKS = 5


def check_tasks(state_directory: StateDirectory) -> Iterator[Finding]:
    with contextlib.closing(Session(state_directory, USER_SEAT)) as session:
        skipped = [task for task in session.call(ListTasks()).tasks if task.untrusted]
    yield from map(explain_untrusted_task, skipped[:_MAX_DISPLAYED_TASKS])
    if rest := skipped[_MAX_DISPLAYED_TASKS:]:
        yield Finding("note", "tasks", f"Workers skip {len(rest):,} more, which `covey task list` marks.")


def explain_untrusted_task(task: TaskView) -> Finding:
    task_id = task.task_id
    causes = [
        f"{'it' if source == task_id else source} was signed by {', '.join(nodes)}"
        for source, nodes in task.untrusted.items()
    ]
    message = f"Workers skip it, since they trust only paired nodes and {'; '.join(causes)}."
    if task_id in task.untrusted:
        alternative = f"read it, add it as a new task and run `covey task cancel {task_id}`"
    else:
        alternative = f"leave out {', '.join(task.untrusted)} with `covey task edit {task_id} --after IDS`"
        alternative += ' ("" for none), or with a new task that replaces nothing'
    fixes = (
        "If you trust that node, pair with it: `covey pair`.",
        f"If not, {alternative}.",
        "An agent that you attend can take it as it is.",
    )
    return Finding("note", f"task {task_id}", message, fixes)
