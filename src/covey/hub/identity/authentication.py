"""Resolves a node secret, a user token or a browser's session key to a caller."""

import hmac
from collections.abc import Sequence

from msgspec import Struct

from covey.hub.db.prefetch_query import Lookup, PrefetchQuery
from covey.hub.db.tables import HUB_WIDE, Node, User, memberships, nodes, tokens, users
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity.users import find_user_by_token, hash_secret
from covey.hubclient.nodes import NODE_REMOVED

_USER_TOKEN_PREFIX = "covey_"
BROWSER_KEY_PREFIX = "covey_browser_"

_NODE_SECRETS_QUERY, _TOKENS_QUERY = (
    PrefetchQuery(
        lookup,
        Lookup(users, "id", lookup.repository.c.user_id),
        Lookup(memberships, "user_id", lookup.repository.c.user_id),
    )
    for lookup in (Lookup(nodes, "secret_hash", "hashes"), Lookup(tokens, "hash", "hashes"))
)


class Caller(Struct):
    """A user, one of a user's nodes, or a user acting through a node of theirs."""

    user: User
    acting_node: Node | None
    is_user: bool
    """False for a node's own secret: an agent does not get its owner's rights."""
    roles: dict[str, str]
    """The user's role in each organisation, in the order of joining."""

    @property
    def node(self) -> Node:
        if self.acting_node is None:
            hint = "Use a node's secret, or name one of your nodes in node_id."
            raise ApiError(400, "node_id_required", "Only a node can do this.", hint)
        return self.acting_node

    @property
    def node_id(self) -> str | None:
        return self.acting_node.id if self.acting_node else None

    @property
    def is_admin(self) -> bool:
        return self.is_user and self.user.is_admin

    @property
    def scopes(self) -> list[str]:
        """The `org_id` of everything that the caller may read."""
        return [HUB_WIDE, *self.roles]

    @property
    def memory_scopes(self) -> list[str]:
        """`scopes`, and the scope of the memories that only this user may read."""
        return [*self.scopes, self.user.id]

    def can_act_for(self, node: Node) -> bool:
        return node.id == self.node_id or (self.is_user and node.user_id == self.user.id)


class Credentials(Struct, frozen=True):
    """The unverified credentials of a request."""

    bearer: str | None
    node_id: str | None = None


def build_session_token_key(session_key: str) -> str:
    """Return the stored form of a browser's `session_key`."""
    return build_token_key("browser", hash_secret(session_key))


def build_token_key(kind: str, secret: str) -> str:
    """Return the stored form of `secret`. The `kind` prefix prevents its use as another kind of token."""
    return f"{kind}:{hash_secret(secret)}"


def get_node_caller(tx: Transaction, node: Node) -> Caller:
    if node.user_id is None:
        hint = "Call POST /a2a/hello with a join_token, or have a user adopt its claim code."
        raise ApiError(403, "node_not_adopted", "This node belongs to no user yet.", hint)
    return _build_caller(tx, users.require_row(tx, node.user_id), node, is_user=node.user_id == node.id)


def resolve_credentials(tx: Transaction, credentials: Credentials) -> Caller | Node:
    """Return the caller, or the Node if `credentials` belong to an unadopted node."""
    if tx.driver.has_round_trips:
        prefetch_credentials(tx, [credentials])
    principal = _resolve_principal(tx, credentials)
    if isinstance(principal, Caller) and principal.acting_node and principal.acting_node.is_removed:
        hint = (
            "Restart its worker to register a new one. For a machine, run `covey hub leave` and join again."
        )
        raise ApiError(403, NODE_REMOVED, "This node's owner removed it from the hub.", hint)
    return principal


def _resolve_principal(tx: Transaction, credentials: Credentials) -> Caller | Node:
    bearer, node_id = credentials.bearer, credentials.node_id
    reject_hub_id(node_id)
    if bearer and bearer.startswith(BROWSER_KEY_PREFIX):
        return _authenticate_browser(tx, bearer, node_id)
    if not bearer:
        hint = (
            "Send `Authorization: Bearer` with the node secret from hello, or a token from `covey hub token`."
        )
        raise ApiError(401, "node_secret_required", "The request has no credentials.", hint)
    node = nodes.get_row(tx, node_id) if node_id else None
    if bearer.startswith(_USER_TOKEN_PREFIX):
        user = find_user_by_token(tx, bearer)
        if user and (not node_id or (node and node.user_id == user.id)):
            return _build_caller(tx, user, node, is_user=True)
    else:
        if not node_id:
            node = next(iter(nodes.find_rows(tx, secret_hash=hash_secret(bearer))), None)
        elif node is None:
            raise ApiError(
                401,
                "node_secret_not_set",
                f"The hub does not know {node_id!r}.",
                "Call POST /a2a/hello first.",
            )
        if node and hmac.compare_digest(node.secret_hash, hash_secret(bearer)):
            return get_node_caller(tx, node) if node.user_id else node
    error_message = "The secret or token is wrong, or is not that of the node named."
    hint = "A node uses the secret that its first hello returned, and a user a token from `covey hub token`."
    raise ApiError(403, "node_secret_invalid", error_message, hint)


def authenticate_caller(tx: Transaction, credentials: Credentials) -> Caller:
    principal = resolve_credentials(tx, credentials)
    return principal if isinstance(principal, Caller) else get_node_caller(tx, principal)


def prefetch_credentials(tx: Transaction, batch: Sequence[Credentials]) -> None:
    """Prefetch the rows needed to resolve each item of `batch`, unless they are cached."""
    secret_hashes, token_hashes = [], []
    for bearer in {credentials.bearer for credentials in batch if credentials.bearer}:
        if bearer.startswith(BROWSER_KEY_PREFIX):
            token_hashes.append(build_session_token_key(bearer))
        elif bearer.startswith(_USER_TOKEN_PREFIX):
            token_hashes.append(hash_secret(bearer))
        else:
            secret_hashes.append(hash_secret(bearer))
    if not all(nodes.is_cached(tx, "secret_hash", value) for value in secret_hashes):
        _NODE_SECRETS_QUERY.prefetch_rows(tx, hashes=secret_hashes)
    if not all(tokens.is_cached(tx, "hash", value) for value in token_hashes):
        _TOKENS_QUERY.prefetch_rows(tx, hashes=token_hashes)


def reject_hub_id(node_id: str | None) -> None:
    if node_id and node_id.startswith("hub_"):
        raise ApiError(403, "hub_node_id_reserved", "That id is the hub's.", "Send your own node_ id.")


def _authenticate_browser(tx: Transaction, session_key: str, node_id: str | None) -> Caller:
    token = tokens.get_row(tx, build_session_token_key(session_key))
    if token is None or (token.expires_at or 0) <= tx.now:
        raise ApiError(401, "signed_out", "This browser is signed out.", "Sign in again.")
    node = nodes.get_row(tx, node_id) if node_id else None
    if node_id and not (node and node.user_id == token.user_id):
        raise ApiError(403, "not_owner", "That is not your node.", "Choose one that you have adopted.")
    return _build_caller(tx, users.require_row(tx, token.user_id), node, is_user=True)


def _build_caller(tx: Transaction, user: User, node: Node | None, *, is_user: bool) -> Caller:
    user_memberships = memberships.find_rows(tx, user_id=user.id, order="created_at org_id")
    return Caller(
        user, node, is_user, {membership.org_id: membership.role for membership in user_memberships}
    )
