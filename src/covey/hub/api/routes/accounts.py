"""Routes for a user's account and nodes."""

from covey.hub.api.routes.directory import build_node_view
from covey.hub.api.routing import Access, RequestContext, route
from covey.hub.collaboration import offboarding
from covey.hub.conversions import format_time, to_credits
from covey.hub.core import ledger
from covey.hub.db import counters
from covey.hub.db.transaction import Transaction
from covey.hub.identity import registration
from covey.hub.identity.authentication import Caller
from covey.hub.identity.users import issue_seat_token
from covey.hub.runs import worker_pool
from covey.hubclient import accounts as api
from covey.hubclient.fields import Nothing, Page, Status
from covey.hubclient.nodes import AgentId, AgentRef, AgentSettings, Cost, Nodes, NodeView


@route("GET /account", Access.USER, operation_id="account")
def get_account(tx: Transaction, caller: Caller, request: Nothing) -> api.Account:
    """Who you are, and your balance."""
    user = caller.user
    return api.Account(user.id, user.name, user.is_admin, to_credits(ledger.get_balance(tx, user.id)))


@route("GET /account/ledger", Access.USER, operation_id="account_ledger")
def list_ledger_entries(tx: Transaction, caller: Caller, request: Page) -> api.Ledger:
    """Your latest payments, in and out."""
    entries = []
    for line in ledger.list_transfers(tx, caller.user.id, request.limit):
        amount = to_credits(line.cents if line.target == caller.user.id else -line.cents)
        entries.append(
            api.LedgerLine(amount, line.reason, line.run_id, line.node_id, format_time(line.created_at))
        )
    return api.Ledger(entries)


@route("GET /account/agents", Access.USER, operation_id="account_agents")
def list_account_nodes(tx: Transaction, caller: Caller, request: Page) -> Nodes:
    """Your nodes, the most recently seen first."""
    owned_nodes = registration.list_owned_nodes(tx, caller.user.id, "-seen_at", request.limit)
    return Nodes([build_node_view(tx, node) for node in owned_nodes])


@route("POST /account/agents/claim", Access.USER, operation_id="agent_adopt")
def adopt_node(tx: Transaction, caller: Caller, request: api.Adoption) -> NodeView:
    """Adopt a node. It can then spend your credits."""
    return build_node_view(tx, registration.adopt_node(tx, caller.user, request.claim_code))


@route("PUT /account/agents/{agent_id}", Access.USER, operation_id="agent_settings")
def update_node_settings(tx: Transaction, caller: Caller, request: AgentSettings) -> NodeView:
    """Change some settings of one of your nodes, and leave the others."""
    node = registration.get_owned_node(tx, caller, request.agent_id)
    worker_pool.apply_owner_settings(tx, caller, node, request)
    return build_node_view(tx, node)


@route("DELETE /account/agents/{agent_id}", Access.USER, operation_id="agent_remove")
def remove_node(tx: Transaction, caller: Caller, request: AgentId) -> Status:
    """Remove one of your nodes. Its secret stops working, and its tasks go to other nodes."""
    offboarding.remove_node(tx, registration.get_owned_node(tx, caller, request.agent_id))
    return Status("removed")


@route("POST /a2a/machine/join", Access.OPEN, operation_id="machine_join")
def join_machine(tx: Transaction, context: RequestContext, request: api.MachineJoin) -> api.MachinePass:
    """Trade one use of a join token for a token with which a machine's agents can join at any time."""
    return api.MachinePass(issue_seat_token(tx, request.join_token))


@route("GET /account/agents/{agent_id}/cost", Access.MEMBER, operation_id="agent_cost")
def get_node_cost(tx: Transaction, caller: Caller, request: AgentRef) -> Cost:
    """What one of your nodes has earned and spent."""
    node = registration.get_owned_node(tx, caller, request.agent_id)
    today, earned, spent = (
        to_credits(counters.read_counter(tx, name, node.id))
        for name in (ledger.get_daily_spending_counter(tx.now), "earned", "spent")
    )
    return Cost(
        today,
        earned,
        spent,
        to_credits(ledger.get_balance(tx, caller.user.id)),
        None if node.daily_cap is None else to_credits(node.daily_cap),
    )
