"""The sidebar of every page: the user's balance, the tasks that wait for them, and their recent ones."""

from msgspec import Struct

from covey.hub.api import run_views
from covey.hub.api.routes import accounts, chats
from covey.hub.web import waiting
from covey.hub.web.routing import PageContext
from covey.hubclient.accounts import Account
from covey.web.states import StateLabel

_MAX_RECENT_RUNS, _MAX_WAITING_RUNS, _MAX_DRAFTS = 30, 50, 100
_GROUP_BY_TONE = {"review": "Needs you", "open": "Active", "working": "Active"}
_MORE = StateLabel("review", "Waiting")
_NOT_STARTED = StateLabel("waiting", "Not started")


class SidebarEntry(Struct):
    """A link to a run or a draft conversation."""

    title: str
    state: StateLabel
    url: str
    board_url: str | None


class Sidebar(Struct):
    """The user's account, and their entries grouped by heading."""

    account: Account
    groups: list[tuple[str, list[SidebarEntry]]]


def load_sidebar(context: PageContext) -> Sidebar:
    groups: dict[str, list[SidebarEntry]] = {"Needs you": [], "Active": [], "Drafts": [], "Finished": []}
    user_id = context.caller.user.id
    waiting_runs = waiting.list_waiting_runs(context.tx, user_id, _MAX_WAITING_RUNS + 1)
    recent_runs = run_views.list_user_runs(context.tx, user_id, _MAX_RECENT_RUNS)
    for run, root, state in context.join_root_tasks([*recent_runs, *waiting_runs[:_MAX_WAITING_RUNS]]):
        entry = SidebarEntry(root.title, state, f"/swarm/{run.id}", f"/swarm/board/{run.id}")
        groups[_GROUP_BY_TONE.get(state.tone, "Finished")].append(entry)
        if run.status == "running":
            context.watched_streams.add(run.id)
    if len(waiting_runs) > _MAX_WAITING_RUNS:
        groups["Needs you"].append(SidebarEntry("More that need you", _MORE, "/bounties?show=waiting", None))
    for chat in context.call_route(chats.list_conversations, limit=_MAX_DRAFTS).tasks:
        groups["Drafts"].append(SidebarEntry(chat.title, _NOT_STARTED, f"/swarm/chat/{chat.task_id}", None))
    return Sidebar(context.call_route(accounts.get_account), [group for group in groups.items() if group[1]])
