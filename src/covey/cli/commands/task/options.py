"""Parameter types and completers that the `covey task` commands share."""

import click

from covey.cli.context import create_completer
from covey.operations.table import ListTasks

complete_any_task = create_completer(
    ListTasks(status="all"), lambda listing: (task.task_id for task in listing.tasks)
)
complete_open_task = create_completer(ListTasks(), lambda listing: (task.task_id for task in listing.tasks))
PRIORITY_RANGE = click.IntRange(0, 9)
