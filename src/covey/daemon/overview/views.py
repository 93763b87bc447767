"""Assembles each listing from the backlog's index and the mirror of the hub."""

from msgspec.structs import asdict

from covey.daemon.context import ServiceContext
from covey.daemon.overview import team_list
from covey.daemon.overview.attention import AttentionCollector
from covey.daemon.overview.backlog_items import shorten_note
from covey.daemon.overview.hub_items import count_hub_work, iter_hub_attention, iter_hub_items
from covey.daemon.overview.names import Names
from covey.daemon.overview.report import build_report
from covey.daemon.overview.team_view import OverviewBuilder
from covey.daemon.overview.work_index import WorkIndex
from covey.daemon.overview.work_list import WorkLister
from covey.node.tasks.models import Task
from covey.node.tasks.permissions import get_proxied_step_id
from covey.operations import work
from covey.operations.overview import GetOverview, TeamView
from covey.operations.report import GetReport, Report
from covey.protocol.run_names import shorten_task_id
from covey.tools.pagination import parse_offset

_OPEN_STATES: tuple[work.WorkState, ...] = ("running", "ready", "waiting", "stuck", "paused")


class Views:
    """No method waits, so a listing is of one moment."""

    def __init__(self, context: ServiceContext) -> None:
        self._node, self._admin, self._router = context.node, context.admin, context.operations.task_router
        self._index = WorkIndex(context.node)
        self._attention = AttentionCollector(context.node, self._index)
        self._overview = OverviewBuilder(context, self._index)

    def build_overview(self, call: GetOverview, listing: work.Listing) -> TeamView:
        names, hub_items = self._read_state()
        attention = self._collect_attention(names, hub_items)
        return self._overview.build_view(
            call, listing, names, hub_items, attention, self._list_agents(names, hub_items, attention)
        )

    def build_report(self, call: GetReport, listing: work.Listing, evicted_tasks: list[Task]) -> Report:
        names, hub_items = self._read_state()
        hub_counts = count_hub_work(hub_items)
        return build_report(
            self._node,
            names,
            call,
            listing,
            tasks=[*self._node.tasks.backlog.recent.values(), *evicted_tasks],
            runs=[item for item in hub_items if item.kind == "run"],
            attention=self._collect_attention(names, hub_items),
            open_counts={
                state: self._index.count_tasks(state, only_open=True) + hub_counts[state]
                for state in _OPEN_STATES
            },
        )

    def list_work(self, call: work.ListWork, listing: work.Listing) -> work.WorkList:
        names, hub_items = self._read_state()
        return WorkLister(self._node, self._index, names, hub_items).list_work(call, listing)

    def list_attention(self, call: work.ListAttention, listing: work.Listing) -> work.AttentionList:
        items = self._collect_attention(*self._read_state())
        if call.task_id is not None:
            names = (
                {call.task_id, shorten_task_id(call.task_id)}
                if call.task_id.startswith("task_")
                else {call.task_id}
            )
            items = [item for item in items if item.task_id in names or item.name in names]
        end = (start := parse_offset(call.cursor)) + call.limit
        result = work.AttentionList(**asdict(listing), items=items[start:end], total=len(items))
        result.cursor = str(end) if end < len(items) else None
        return result

    def list_team(self, listing: work.Listing) -> work.TeamList:
        names, hub_items = self._read_state()
        agents = self._list_agents(names, hub_items, self._collect_attention(names, hub_items))
        machines = team_list.list_machines(self._node, names, agents, self._admin.get_status().peers)
        return work.TeamList(**asdict(listing), agents=agents, machines=machines)

    def _list_agents(
        self, names: Names, hub_items: list[work.WorkItem], attention: list[work.AttentionItem]
    ) -> list[work.AgentSummary]:
        requests = [item for item in attention if item.kind == "permission" and item.task_id]
        return team_list.list_agents(self._node, names, hub_items, requests)

    def _read_state(self) -> tuple[Names, list[work.WorkItem]]:
        names, runs, backlog = Names(self._node), self._router.runs, self._node.tasks.backlog
        self._index.apply_changes()
        # An accepted repository run continues as the backlog's task of the same name.
        hub_items = [
            item
            for item in (iter_hub_items(runs, names) if runs else ())
            if not (item.kind == "run" and item.state == "done" and item.name in backlog.recent)
        ]
        self._apply_requests(hub_items)
        return names, hub_items

    def _apply_requests(self, hub_items: list[work.WorkItem]) -> None:
        for item in (item for item in hub_items if item.state == "running"):
            if proxy := self._node.tasks.permissions.find_open_proxy(item.task_id):
                item.state, item.note = "needs_input", shorten_note(f"asks: {proxy.pending_question}")

    def _collect_attention(self, names: Names, hub_items: list[work.WorkItem]) -> list[work.AttentionItem]:
        runs = self._router.runs
        prompts = team_list.iter_client_prompts(
            self._node, team_list.list_agents(self._node, names, hub_items, ())
        )
        items = self._attention.collect_items(
            names, [*prompts, *(iter_hub_attention(runs, names) if runs else ())]
        )
        for request in (item for item in items if item.kind == "permission" and item.task_id):
            proxy = self._node.tasks.backlog.recent[request.task_id]
            if step_id := get_proxied_step_id(proxy):
                request.agent = names.format_actor(proxy.creator)
                if step := next((item for item in hub_items if item.task_id == step_id), None):
                    request.name, request.title, request.project = step.name, step.title, step.project
                    request.command = f"covey task approve {step.name}"
        return items
