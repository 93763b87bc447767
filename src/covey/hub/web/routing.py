"""The page registry, and the context and result types of page handlers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from msgspec import Struct
from msgspec.structs import replace

from covey.hub.api import run_views
from covey.hub.api.routing import (
    Access,
    DeferredResponse,
    RequestContext,
    get_route,
    invoke_route,
    serve_request,
)
from covey.hub.db.tables import HUB_NODE_ID, Run, Task, nodes, runs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_validation_error
from covey.hub.identity.authentication import Caller
from covey.hub.runs import permissions
from covey.hub.web import waiting
from covey.hub.web.labels import get_run_state
from covey.web.states import StateLabel

PAGE_SIZE = 50
"""The number of rows on one page of a list."""
MAX_LIST_SIZE = 500


@dataclass
class PageContext:
    """The context of one page render for one browser, within a read-only transaction."""

    tx: Transaction
    request_context: RequestContext
    optional_caller: Caller | None
    params: Mapping[str, str]
    watched_streams: set[str] = field(default_factory=set)
    """The streams whose events can change what was read."""
    _node_names: dict[str, str] = field(default_factory=lambda: {HUB_NODE_ID: "The hub's model"})

    @property
    def caller(self) -> Caller:
        if self.optional_caller is None:
            raise ApiError(401, "signed_out", "This browser is signed out.", "Sign in again.")
        return self.optional_caller

    def call_route[Reply](self, handler: Callable[[Transaction, Any, Any], Reply], **fields: object) -> Reply:
        """Call the API route of `handler` with `fields`, including its authorization and validation."""
        api_route = get_route(handler)
        if api_route.access is Access.PROFILE:
            return cast(Reply, serve_request(self.tx, self.request_context, api_route, fields))
        return cast(Reply, invoke_route(self.tx, self.request_context, self.caller, api_route, fields, None))

    def get_choice_param(self, name: str, choices: Iterable[str]) -> str:
        """Return the query parameter `name` if it is in `choices`, and otherwise the first choice."""
        default, *others = choices
        return self.params[name] if self.params.get(name) in others else default

    def get_int_param(self, name: str, default: int) -> int:
        raw_value = self.params.get(name, str(default))
        if not (raw_value.isascii() and raw_value.isdigit() and len(raw_value) < 16):
            raise build_validation_error(f"The `{name}` parameter is not an integer.", "Check the URL.")
        return int(raw_value)

    def get_node_name(self, node_id: str) -> str:
        if node_id not in self._node_names:
            node = nodes.get_row(self.tx, node_id)
            self._node_names[node_id] = (node and node.name.strip()) or node_id
        return self._node_names[node_id]

    def has_profile(self, node_id: str) -> bool:
        """Return False for the hub's model and for a removed node."""
        node = nodes.get_row(self.tx, node_id)
        return node is not None and not node.is_removed

    def find_visible_tasks(self, task_ids: Iterable[str]) -> dict[str, Task]:
        """Return the tasks among `task_ids` that the caller can see, directly or through the node that a task
        is reserved for.
        """
        task_rows = tasks.get_rows_by_id(self.tx, task_ids).values()
        runs_by_id = runs.get_rows_by_id(self.tx, (task.run_id for task in task_rows))
        return {
            task.id: task
            for task in task_rows
            if permissions.can_see_task(self.tx, self._resolve_caller(task), runs_by_id[task.run_id], task)
        }

    def join_root_tasks(self, run_rows: Iterable[Run]) -> list[tuple[Run, Task, StateLabel]]:
        """Return each run in `run_rows` that the caller can see, with its root task and state."""
        runs_by_id = {run.id: run for run in run_rows}
        root_tasks = tasks.get_rows_by_id(self.tx, runs_by_id)
        question_ids = waiting.list_question_run_ids(self.tx)
        return [
            (
                run,
                root_tasks[run_id],
                get_run_state(
                    run.status,
                    run_views.build_run_summary(run, root_tasks[run_id]).phase,
                    has_question=run_id in question_ids,
                    is_over_budget=run.spending.is_exhausted,
                ),
            )
            for run_id, run in runs_by_id.items()
            if permissions.can_see_task(self.tx, self.caller, run, root_tasks[run_id])
        ]

    def _resolve_caller(self, task: Task) -> Caller:
        node = nodes.get_row(self.tx, task.reserved_for) if task.reserved_for else None
        return (
            replace(self.caller, acting_node=node) if node and self.caller.can_act_for(node) else self.caller
        )


class TemplateResult(Struct):
    """A page handler's result: render `template` with `values`."""

    template: str
    values: dict[str, object]


class DownloadResult(Struct):
    """A page handler's result: send `content` as an attachment."""

    filename: str
    content: bytes


class RedirectResult(Struct):
    """A page handler's result: redirect to `path`."""

    path: str


PageHandler = Callable[[PageContext], TemplateResult | DownloadResult | RedirectResult | DeferredResponse]

PAGES: dict[str, PageHandler] = {}


def register_page[Registered: PageHandler](path: str) -> Callable[[Registered], Registered]:
    """Return a decorator that registers a page handler for `path`."""

    def register(handler: Registered) -> Registered:
        PAGES[path] = handler
        return handler

    return register


def use_template(template: str, **values: object) -> TemplateResult:
    return TemplateResult(f"{template}.html", values)
