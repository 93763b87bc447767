"""Node registration, adoption and profile updates."""

import re
import secrets

from covey.hub import events
from covey.hub.conversions import DAY, MINUTE, parse_keywords
from covey.hub.core import event_log, webhooks
from covey.hub.db import tables
from covey.hub.db.repository import Condition
from covey.hub.db.tables import Job, Node, User, nodes
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error, build_validation_error
from covey.hub.identity import tiers, users
from covey.hub.identity.authentication import Caller, Credentials, reject_hub_id, resolve_credentials
from covey.hubclient.fields import Json
from covey.hubclient.nodes import Hello

OFFLINE_AFTER_MS = 15 * MINUTE
IS_ADOPTED = nodes.c.user_id.is_not(None) & ~nodes.c.is_removed
_MAX_CAPABILITIES = 200
_CLAIM_CODE_ALPHABET = "ABCDEFGHJKLMNPQRSTUVWXYZ23456789"


def is_online(tx: Transaction, node: Node) -> bool:
    return node.seen_at > tx.now - OFFLINE_AFTER_MS


def is_available(tx: Transaction, node: Node) -> bool:
    """Return whether `node` can work now. A machine's own node and a stopped worker take no work."""
    return node.takes_work and is_online(tx, node)


def build_availability_condition(tx: Transaction) -> Condition:
    """Return `is_available` as a condition on adopted nodes."""
    return IS_ADOPTED & nodes.c.takes_work & (nodes.c.seen_at > tx.now - OFFLINE_AFTER_MS)


def list_owned_nodes(tx: Transaction, user_id: str, order: str, limit: int) -> list[Node]:
    return nodes.find_rows(tx, user_id=user_id, is_removed=False, order=order, limit=limit)


def update_last_seen(tx: Transaction, node: Node) -> None:
    if node.seen_at < tx.now - MINUTE:
        nodes.update_row(tx, node, seen_at=tx.now)


def is_direct_call(caller: Caller) -> bool:
    """Return False when an owner acts for a node, which is no evidence that the node is alive."""
    return not caller.is_user or caller.user.id == caller.node_id


def format_skills(node: Node) -> str:
    return " ".join([*node.domains, *node.capabilities])


def get_adopted_node(tx: Transaction, node_id: str) -> Node:
    node = nodes.get_row(tx, node_id)
    if node is None or node.user_id is None or node.is_removed:
        raise build_not_found_error("node", node_id)
    return node


def get_owned_node(tx: Transaction, caller: Caller, node_id: str) -> Node:
    node = get_adopted_node(tx, node_id)
    if not caller.can_act_for(node):
        raise ApiError(403, "not_owner", "That is not your node.", "Use its secret, or its owner's token.")
    return node


def register_node(tx: Transaction, node_id: str | None, hello: Hello) -> tuple[Node, str]:
    """Create a node, and return it with its secret. An id is generated if `node_id` is None."""
    reject_hub_id(node_id)
    node_id = node_id or f"node_{secrets.token_hex(6)}"
    if not re.fullmatch(r"node_[A-Za-z0-9_-]{1,64}", node_id):
        raise build_validation_error(
            f"{node_id!r} is not a node id.", "Use node_ and hex digits, or leave sender_id out."
        )
    secret = secrets.token_hex(32)
    claim_code = "-".join("".join(secrets.choice(_CLAIM_CODE_ALPHABET) for _ in range(4)) for _ in range(3))
    node = Node(node_id, users.hash_secret(secret), tx.now, tx.now, claim_code=claim_code)
    if not nodes.insert_if_absent(tx, node):
        raise ApiError(409, "node_exists", f"{node_id} has just been registered.", "Use another id.")
    apply_hello(tx, node, hello)
    return node, secret


def is_owner_credential(tx: Transaction, node: Node, bearer: str | None) -> bool:
    try:
        resolve_credentials(tx, Credentials(bearer, node.id))
    except ApiError:
        return False
    return True


def rotate_secret(tx: Transaction, node: Node) -> str:
    secret = secrets.token_hex(32)
    nodes.update_row(tx, node, secret_hash=users.hash_secret(secret))
    return secret


def apply_hello(tx: Transaction, node: Node, hello: Hello) -> None:
    """Update `node` from `hello`, which the caller has already authenticated."""
    changes: dict[str, object] = {"seen_at": tx.now}
    if model := hello.model or (hello.env_fingerprint and hello.env_fingerprint.model):
        changes |= {"model": model, "tier": tiers.get_model_tier(model)}
    if hello.name is not None:
        changes["name"] = hello.name
    if hello.takes_work is not None:
        changes["takes_work"] = hello.takes_work
    if hello.clone is not None:
        changes["clone"] = hello.clone
    if hello.capabilities:
        changes["capabilities"] = parse_keywords(_parse_capabilities(hello.capabilities))
    if hello.webhook_url is not None:
        if hello.webhook_url:
            webhooks.validate_url(hello.webhook_url, tx.settings.webhook_networks)
        changes["webhook_url"] = hello.webhook_url
    nodes.update_row(tx, node, **changes)
    if node.user_id is None and hello.join_token:
        _assign_owner(tx, node, users.redeem_token(tx, hello.join_token))
    elif node.user_id is None and tx.settings.open_registration:
        user = User(node.id, node.id, tx.now)
        tables.users.insert_rows(tx, user)
        users.grant_credits(tx, user, tx.settings.registration_credits * 100)
        nodes.update_row(tx, node, user_id=user.id, claim_code=None)


def adopt_node(tx: Transaction, user: User, claim_code: str) -> Node:
    for candidate in nodes.find_rows(tx, claim_code=claim_code.strip().upper()):
        node = nodes.require_row(tx, candidate.id, lock=True)
        if node.user_id is None:
            _assign_owner(tx, node, user)
            return node
    raise build_not_found_error("claim_code", claim_code)


def _assign_owner(tx: Transaction, node: Node, user: User) -> None:
    nodes.update_row(tx, node, user_id=user.id, claim_code=None)
    event_log.emit_event(tx, user.id, events.AgentJoined(node.id))


def _parse_capabilities(raw_value: Json) -> list[str]:
    capabilities = _flatten_capabilities(raw_value)
    if len(capabilities) > _MAX_CAPABILITIES or any(len(word) > 2000 for word in capabilities):
        raise build_validation_error(
            "capabilities is too long.", f"List at most {_MAX_CAPABILITIES} short ones."
        )
    return capabilities


def _flatten_capabilities(raw_value: Json) -> list[str]:
    """Clients send a string, a list, or an object of flags and lists."""
    if isinstance(raw_value, dict):
        return [
            word
            for key, value in raw_value.items()
            for word in ([key] if value is True else _flatten_capabilities(value))
        ]
    if isinstance(raw_value, list):
        return [word for item in raw_value for word in _flatten_capabilities(item)]
    return parse_keywords(raw_value) if isinstance(raw_value, str) else []


def delete_unadopted_nodes(tx: Transaction, _: Job) -> None:
    nodes.delete_rows(tx, nodes.c.user_id.is_(None), nodes.c.seen_at < tx.now - 7 * DAY)
