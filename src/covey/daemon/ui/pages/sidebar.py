"""The sidebar of every page."""

from msgspec import Struct

from covey.daemon.ui.page_context import PageContext
from covey.operations.work import HubState, ListAttention, ListWork, ProjectSummary

_MAX_PROJECTS = 20


class Sidebar(Struct):
    machine: str
    counts: dict[str, int]
    """By the path of the page that lists them."""
    projects: list[ProjectSummary]
    hub: HubState


async def load_sidebar(context: PageContext) -> Sidebar:
    work, attention = await context.call(ListWork(limit=0)), await context.call(ListAttention(limit=0))
    counts = {"/": attention.total, "/merges": work.counts["unmerged"]}
    return Sidebar(context.node.peers.own_label, counts, work.projects[:_MAX_PROJECTS], work.hub)
