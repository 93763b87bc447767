"""Loads the task, step or run that a task's pages show."""

from msgspec import Struct

from covey.daemon.overview.names import Names
from covey.daemon.ui.page_context import PageContext
from covey.errors import CoveyError
from covey.node.tasks.permissions import get_proxied_step_id
from covey.operations.results import TaskView
from covey.operations.work import GetWorkDetails, HubState, ListWork, WorkItem, WorkState
from covey.protocol.delivery import CheckReport
from covey.protocol.run_names import get_run_id, shorten_task_id


class TaskDetails(Struct):
    """`directory` is a checkout of its project on this machine, or empty."""

    task: TaskView
    item: WorkItem
    hub: HubState
    directory: str = ""
    is_deleted: bool = False

    @property
    def commit(self) -> str:
        return self.task.commit or (self.task.attempt.commit if self.task.attempt else "")

    @property
    def check(self) -> CheckReport | None:
        record, attempt = self.task.merge_record, self.task.attempt
        return (record.check if record else None) or (attempt.check if attempt else None)


async def load_details(context: PageContext) -> TaskDetails:
    """Load the task that the path parameter `task_id` names."""
    backlog, name = context.node.tasks.backlog, context.params["task_id"].removeprefix("~")
    # A step's permission request is stored as a task of the backlog.
    if (stored := backlog.get_task(name)) and (step_id := get_proxied_step_id(stored)):
        name, stored = step_id, None
    listing = await context.call(ListWork(task_ids=[name]))
    item = next((each for each in listing.items if name in (each.task_id, each.name)), None)
    task = await _fetch_task(context, name, item, listing.hub)
    details = TaskDetails(task, item or _build_unlisted_item(task, is_stored=bool(stored)), listing.hub)
    if stored:
        names = Names(context.node)
        details.item.project, details.is_deleted = (
            names.get_project_key(stored.spec.project),
            stored.is_deleted,
        )
        details.directory = names.directories.get(details.item.project, "")
    elif project := next((each for each in listing.projects if each.key == details.item.project), None):
        details.directory = project.directory
    # An accepted repository run continues as the backlog's task of the same name.
    if details.item.kind == "run" and backlog.get_task(details.item.name):
        task.replaced_by = [details.item.name]
    return details


async def _fetch_task(context: PageContext, name: str, item: WorkItem | None, hub: HubState) -> TaskView:
    """Without the hub, one of its tasks still has its listed state, and its transcript on this machine."""
    fallback = None
    if item and item.kind != "task":
        fallback = TaskView(task_id=item.task_id, title=item.title, status="open", role=item.role)
        fallback.status = "done" if item.state == "done" else "open"
        if hub.status == "unreachable":
            return fallback
    try:
        return (await context.call(GetWorkDetails(task_id=name))).tasks[0]
    except CoveyError as error:
        if error.code == "task_not_found":
            error.hint = "Check the URL. A task from another machine appears once that machine is connected."
        elif fallback:
            hub.status = "unreachable"
            return fallback
        raise


def _build_unlisted_item(task: TaskView, *, is_stored: bool) -> WorkItem:
    """The list of work omits old tasks, and the steps of a finished run."""
    state: WorkState = "waiting" if task.status == "open" else task.status
    item = WorkItem(task_id=task.task_id, name=task.task_id, title=task.title, state=state, created_at=0)
    item.merge, item.role = task.merge, task.role * (task.role != "run")
    if not is_stored:
        run_id, item.name = get_run_id(task.task_id), shorten_task_id(task.task_id)
        item.kind, item.run_id = ("run", "") if run_id == task.task_id else ("step", run_id)
    return item
