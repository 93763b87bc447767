"""Routes through which an admin manages the hub's users."""

from covey.hub.api.routing import Access, route
from covey.hub.conversions import to_cents, to_credits
from covey.hub.db import counters, tables
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity import users
from covey.hub.identity.authentication import Caller
from covey.hubclient import accounts as api
from covey.hubclient.fields import Page


@route("GET /admin/users", Access.USER, operation_id="user_list")
def list_users(tx: Transaction, caller: Caller, request: Page) -> api.Accounts:
    """The hub's users, newest first. For admins only."""
    _require_admin(caller)
    rows = tables.users.find_rows(tx, order="-created_at", limit=request.limit)
    balances = counters.read_counters(tx, ["balance"], [row.id for row in rows])
    return api.Accounts(
        [api.Account(row.id, row.name, row.is_admin, to_credits(balances["balance", row.id])) for row in rows]
    )


@route("POST /admin/users", Access.USER, operation_id="user_create", returns_secret=True)
def create_user(tx: Transaction, caller: Caller, request: api.NewUser) -> api.UserCreated:
    """Add a user, with `credits` to start with. For admins only."""
    _require_admin(caller)
    user = users.create_user(tx, request.name, is_admin=request.is_admin)
    users.grant_credits(tx, user, to_cents(request.credits))
    return api.UserCreated(user.id, user.name, users.issue_token(tx, user, "user"))


def _require_admin(caller: Caller) -> None:
    if not caller.is_admin:
        raise ApiError(
            403, "admin_required", "Only an admin can manage users.", "Ask one of the hub's admins."
        )
