"""The listeners and interfaces through which the hub's lower packages call higher ones."""

from covey.hub.api.routing import Access
from covey.hub.assets.publishing import AssetListeners
from covey.hub.collaboration import workspace
from covey.hub.collaboration.listener import CollaborationListener
from covey.hub.hooks import BlockableTools
from covey.hub.llm import complexity
from covey.hub.memory import knowledge, learning
from covey.hub.memory.listener import MemoryListener
from covey.hub.runs.extensions import RunExtensions
from covey.hub.server.routes import ROUTES
from covey.hub.server.timers import TIMERS


def create_services() -> list[object]:
    """Return the objects that `Transaction.get_service` finds by type."""
    run_extensions = RunExtensions(
        listeners=[MemoryListener(), CollaborationListener()],
        workspace=workspace,
        build_recall_text=knowledge.build_recall_text,
        list_similar_runs=learning.list_similar_runs,
        schedule_estimate=complexity.schedule_estimate,
    )
    tool_names = sorted(
        name
        for name, route in ROUTES.items()
        if route.writes and route.access in (Access.MEMBER, Access.NODE)
    )
    return [
        TIMERS,
        run_extensions,
        BlockableTools(tool_names),
        AssetListeners(on_revoked=[knowledge.delete_asset_knowledge]),
    ]
