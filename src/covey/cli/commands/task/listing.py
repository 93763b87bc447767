"""`covey task list`."""

import gc
import itertools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal

import click

from covey.cli.commands.task.render import format_task_note, format_task_state
from covey.cli.context import pass_session
from covey.cli.invocation import get_invocation
from covey.cli.output import print_json_pages, print_line, print_warning
from covey.client.session import Session
from covey.operations.results import TaskView
from covey.operations.table import ListTasks
from covey.protocol.ops import TaskStatus

if TYPE_CHECKING:
    from covey.operations.work import AttentionItem, WorkItem

_STATUSES = ["open", "done", "failed", "cancelled", "all"]
_PAGE_SIZE = 1000
_MAX_FINISHED_ROWS = 10
"""Of the finished tasks that need a user, in a list of open tasks."""
_HUB_STATE_LABELS = {"running": "held", "waiting": "blocked"}


@click.command("list")
@click.option(
    "--status", type=click.Choice(_STATUSES), default="open", show_default=True, help="Which tasks."
)
@click.option("-a", "--all", "everything", is_flag=True, help="The same as --status all.")
@click.option("--mine", is_flag=True, help="Only those held by, assigned to or done by this seat.")
@pass_session
def list_tasks(
    session: Session,
    status: Literal["open", "done", "failed", "cancelled", "all"],
    everything: bool,
    mine: bool,
    as_json: bool,
) -> None:
    """List tasks and your runs on the hub: what needs you first, and then by priority."""
    # A long list allocates many objects and no garbage, and the process then exits.
    if not get_invocation().forwarded_process:
        gc.disable()
    call = ListTasks(status="all" if everything else status, mine=mine)
    replies = session.iter_pages(call)
    first_reply = next(replies)
    pages = (reply.result.tasks for reply in itertools.chain([first_reply], replies))
    hub_items = {}
    if first_reply.result.has_hub and not mine:
        hub_items = _fetch_hub_items(session, call, lacks_hub_tasks=first_reply.result.lacks_hub_tasks)
    if as_json:
        print_json_pages(_merge_pages(pages, hub_items))
        return
    rows = {item.name: _format_hub_item(item) for item in hub_items.values()}
    has_untrusted_task = False
    for task in itertools.chain.from_iterable(pages):
        if task.task_id not in hub_items:
            priority = str(task.priority) * (task.status == "open" and not task.role)
            rows[task.task_id] = [
                task.task_id,
                format_task_state(task),
                priority,
                task.title,
                format_task_note(task),
            ]
        has_untrusted_task |= bool(task.untrusted)
    _print_rows(session, call, rows, first_reply.text)
    if has_untrusted_task:
        print_warning("Workers skip what an unpaired node signed. `covey task show ID` gives the remedy.")


def print_run_steps(session: Session, run: TaskView) -> None:
    from covey.cli.table import print_fitted_table
    from covey.operations.work import ListWork

    steps = session.call(ListWork(kinds=["step"], task_ids=[run.task_id], limit=_PAGE_SIZE)).items
    if steps:
        print_line("\nSteps:")
        rows = map(_format_hub_item, sorted(steps, key=lambda step: (step.created_at, step.name)))
        print_fitted_table([[name, state, *texts] for name, state, _, *texts in rows], (2, 3), "  ")


def _print_rows(session: Session, call: ListTasks, rows: dict[str, list[str]], empty_text: str) -> None:
    from covey.cli.table import print_fitted_table
    from covey.operations.work import ListAttention

    attention = [item for item in session.call(ListAttention(limit=_PAGE_SIZE)).items if item.task_id]
    # A step's request for permission is held by a task of its own, which the step's row stands for.
    for item in (item for item in attention if item.name != item.task_id and item.name in rows):
        rows.pop(item.task_id, None)
    if call.status == "open" and not call.mine:
        finished_items = [item for item in attention if item.name not in rows]
        rows |= {item.name: _format_finished_item(item) for item in finished_items[:_MAX_FINISHED_ROWS]}
    first_rows = {item.name: rows[item.name] for item in attention if item.name in rows}
    if not rows:
        print_line(empty_text)
        return
    print_fitted_table([["ID", "STATE", "PRI", "TITLE", "NOTE"], *(first_rows | rows).values()], (3, 4))
    if first_rows:
        subject = "The first needs" if len(first_rows) == 1 else f"The first {len(first_rows):,} need"
        print_line(f"{subject} you. `covey task show ID` says why, and what to run.")


def _fetch_hub_items(session: Session, call: ListTasks, *, lacks_hub_tasks: bool) -> dict[str, WorkItem]:
    """Return the runs and steps that match `call`, with each run before its steps."""
    from covey.cli.attention import warn_of_hub_problem
    from covey.operations.work import ListWork

    items = (page := session.call(ListWork(kinds=["run", "step"], limit=_PAGE_SIZE))).items
    while page.cursor:
        page = session.call(ListWork(kinds=["run", "step"], limit=_PAGE_SIZE, cursor=page.cursor))
        items += page.items
    warn_of_hub_problem(page.hub)
    if lacks_hub_tasks and page.hub.status == "connected":
        print_warning("The hub did not answer in time, so other users' open tasks are not listed.")
    items.sort(key=lambda item: (item.run_id or item.task_id, item.kind == "step", item.created_at))
    return {item.task_id: item for item in items if call.status in ("all", _get_status(item))}


def _get_status(item: WorkItem) -> TaskStatus:
    if item.state in ("done", "failed", "cancelled"):
        return item.state
    return "done" if item.state == "unmerged" else "open"


def _merge_pages(pages: Iterable[list[TaskView]], hub_items: dict[str, WorkItem]) -> Iterator[list[TaskView]]:
    """Yield `pages`, and then those of `hub_items` that they lack."""
    for page in pages:
        for task in page if hub_items else ():
            hub_items.pop(task.task_id, None)
        yield page
    yield [
        TaskView(
            task_id=item.task_id,
            title=item.title,
            status=_get_status(item),
            role="run" if item.kind == "run" else item.role,
            blocked_by=item.blocked_by,
            holder=item.holder if _get_status(item) == "open" else "",
            progress=item.note,
        )
        for item in hub_items.values()
    ]


def _format_hub_item(item: WorkItem) -> list[str]:
    state = item.state if item.kind == "run" else _HUB_STATE_LABELS.get(item.state, item.state)
    notes = [
        item.note,
        item.holder and f"by {item.holder}",
        item.role * (item.kind == "step" and item.role != "builder"),
    ]
    return [item.name, state, "", item.title, "; ".join(filter(None, notes))]


def _format_finished_item(item: AttentionItem) -> list[str]:
    state = "failed" if item.kind == "failure" else "needs_input"
    return [item.name, state, "", item.title, item.text[:200]]
