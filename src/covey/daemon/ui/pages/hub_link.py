"""Signs the browser in to the joined hub's pages, as the user whose token the node has."""

from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.routing import register_action
from covey.operations.hub import ShowHub


@register_action("/hub-link")
async def create_hub_link(context: PageContext) -> dict[str, str]:
    """Return the secret of a one-time link, or none if the node joined with an invitation."""
    # Imported lazily: most nodes join no hub.
    from covey.hub_connector.membership import read_membership
    from covey.hubclient.client import HubClient

    membership = read_membership(context.state_directory)
    if not (membership and membership.token.startswith("covey_user_")):
        return {}
    # The saved URL of a tunnel may name a port that another program has taken since.
    async with HubClient((await context.call(ShowHub())).url, membership.token, timeout=3) as hub:
        return await hub.call("POST /web/link", {}, dict[str, str])
