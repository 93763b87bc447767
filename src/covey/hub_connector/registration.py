"""Registration of a machine and its seats with a hub."""

import msgspec

from covey.errors import CoveyError
from covey.hub_connector.membership import Credential, Membership
from covey.hubclient.accounts import MachineJoin, MachinePass
from covey.hubclient.client import HubClient, HubRefusal
from covey.hubclient.nodes import Hello


async def join_hub(url: str, token: str, label: str) -> Membership:
    """Register this machine with the hub at `url`. A join `token` can expire, so it is exchanged for a seat
    token.
    """
    seat_token = token
    if token.startswith("covey_join_"):
        async with HubClient(url) as client:
            machine_pass = await client.call("POST /a2a/machine/join", MachineJoin(token), MachinePass)
        seat_token = machine_pass.seat_token
    hub_id, operator = await register_node(url, seat_token, Hello(name=label, takes_work=False))
    return Membership(hub_id=hub_id, url=url, token=token, seat_token=seat_token, operator=operator)


async def register_node(url: str, token: str, hello: Hello) -> tuple[str, Credential]:
    """Create a node on the hub at `url`. Return the hub's id and the node's credential."""
    async with HubClient(url) as client:
        try:
            response = await client.hello(msgspec.structs.replace(hello, join_token=token or None))
        except HubRefusal as error:
            if error.code != "join_token_invalid":
                raise
            hint = "Run `covey hub join` with a new one from `covey hub invite`."
            raise HubRefusal(error.status, error.code, error.problem, hint) from None
    if not response.node_secret or response.claim_code:
        raise CoveyError(
            "That hub needs --token.",
            code="token_required",
            hint="Its operator gets one from `covey hub invite`.",
        )
    return response.hub_node_id, Credential(response.your_node_id, response.node_secret)
