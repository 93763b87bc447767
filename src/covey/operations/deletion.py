"""The operation behind `covey task delete`. It is not an MCP tool."""

from typing import Annotated

from msgspec import Meta

from covey.operations.base import Operation
from covey.operations.results import Result
from covey.protocol.deletion import KeptWork, UnreachableWork


class TasksDeleted(Result, kw_only=True):
    """The ids of the deleted tasks, and of the tasks that this affects."""

    deleted: list[str]
    copies: list[str] = []
    """The retries, replacements and fix tasks that still repeat a deleted title or detail."""
    stranded: list[str] = []
    """The open tasks that depend on one that was deleted before it was done."""
    kept: list[KeptWork] = []
    """The commits, branches and files of the deleted tasks that remain on this machine."""
    unreachable: list[UnreachableWork] = []
    """The repositories on this machine in which only git's garbage collection can remove the commits."""
    hub_runs: list[str] = []
    """The runs whose files their hub has deleted."""
    pending_hub_runs: list[str] = []
    """The runs whose files their hub will delete once it is reachable."""


class DeleteTasks(Operation[TasksDeleted], kw_only=True):
    """Erase the text, results and records of tasks on every node. If one id is unknown, none is deleted."""

    operation_name = "delete_tasks"
    repeatable = True
    task_ids: Annotated[list[str], Meta(min_length=1)]
