"""The board, the list and the dependency graph of the backlog's tasks and the hub's steps."""

from typing import Any
from urllib.parse import urlencode

from msgspec import Struct
from starlette.responses import Response

from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.projects import list_directories
from covey.daemon.ui.routing import Page, register_page, register_resource, use_template
from covey.daemon.ui.templating import render_fragment
from covey.daemon.ui.work_graph import lay_out_work
from covey.errors import CoveyError
from covey.operations.table import ListTasks
from covey.operations.work import ListWork, WorkItem, WorkList, WorkState
from covey.web.states import Tone

_LANE_SIZE, _LIST_PAGE_SIZE, _MAX_GRAPH_ITEMS = 20, 100, 100


class Lane(Struct):
    label: str
    tone: Tone
    states: list[WorkState]


LANES = {
    "attention": Lane("Needs you", "review", ["needs_input", "failed", "stuck"]),
    "todo": Lane("To do", "open", ["ready", "waiting", "paused"]),
    "running": Lane("Running", "working", ["running"]),
    "unmerged": Lane("To merge", "checked", ["unmerged"]),
    "finished": Lane("Finished", "done", ["done", "cancelled"]),
}


@register_page("/board")
async def show_board(context: PageContext) -> Page:
    project = context.params.get("project")
    listings = {
        name: await context.call(ListWork(project=project, states=lane.states, limit=_LANE_SIZE))
        for name, lane in LANES.items()
    }
    return _use_board_template("board", context, listings["todo"], listings=listings)


@register_page("/board/list")
async def show_list(context: PageContext) -> Page:
    lane, cursor = LANES.get(context.params.get("lane", "")), context.params.get("cursor")
    work = await context.call(
        ListWork(
            project=context.params.get("project"),
            states=lane.states if lane else None,
            query=context.params.get("q", ""),
            limit=_LIST_PAGE_SIZE,
            cursor=cursor,
        )
    )
    return _use_board_template("work_list", context, work, lane_name=context.params["lane"] if lane else None)


@register_page("/board/graph")
async def show_graph(context: PageContext) -> Page:
    states = [state for name, lane in LANES.items() if name != "finished" for state in lane.states]
    work = await context.call(
        ListWork(
            project=context.params.get("project"),
            states=states,
            limit=_MAX_GRAPH_ITEMS,
            cursor=context.params.get("cursor"),
        )
    )
    items = {item.task_id: item for item in work.items}
    missing_ids = sorted({each for item in work.items for each in item.deps} - items.keys())
    dependencies = await context.call(ListWork(task_ids=missing_ids, limit=_MAX_GRAPH_ITEMS))
    layouts, independent_items = lay_out_work({item.task_id: item for item in dependencies.items} | items)
    return _use_board_template("graph", context, work, layouts=layouts, independent_items=independent_items)


@register_resource("/dialogs/new-task")
async def get_new_task_dialog(context: PageContext) -> Response:
    return render_fragment("new_task_dialog", directories=await list_directories(context))


@register_resource("/dialogs/edit-task")
async def get_edit_dialog(context: PageContext) -> Response:
    item = await _require_item(context)
    task = (await context.call(ListTasks(task_id=item.task_id))).tasks[0] if item.kind == "task" else None
    return render_fragment("edit_task_dialog", item=item, task=task)


@register_resource("/dialogs/cancel-task")
async def get_cancel_dialog(context: PageContext) -> Response:
    return render_fragment("cancel_task_dialog", item=await _require_item(context))


async def _require_item(context: PageContext) -> WorkItem:
    task_id = context.params.get("task_id", "")
    for item in (await context.call(ListWork(task_ids=[task_id], limit=1000))).items:
        if task_id in (item.task_id, item.name):
            return item
    raise CoveyError(f'"{task_id[:128]}" is no longer on the board.', code="task_not_found")


def _use_board_template(template: str, context: PageContext, work: WorkList, **values: Any) -> Page:
    project_key = context.params.get("project")

    def build_url(path: str, **params: str | None) -> str:
        """Return the URL of `path` with `params`, in the selected project."""
        query = {
            name: value for name, value in {"project": project_key, **params}.items() if value is not None
        }
        return f"{path}?{urlencode(query)}" if query else path

    return use_template(
        template,
        work=work,
        lanes=LANES,
        lane_counts={name: sum(work.counts[state] for state in lane.states) for name, lane in LANES.items()},
        project=next((each for each in work.projects if each.key == project_key), None),
        project_names={each.key: each.name for each in work.projects} if project_key is None else {},
        build_url=build_url,
        query=context.params.get("q", "").strip() or None,
        **values,
    )
