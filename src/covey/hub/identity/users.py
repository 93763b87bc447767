"""Users and their tokens. Only a token's SHA-256 is stored."""

import hashlib
import re
import secrets
from typing import Literal

from covey.hub.conversions import generate_id
from covey.hub.core import ledger
from covey.hub.db.tables import Fact, Token, User, facts, tokens, users
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_field_error, build_not_found_error

ADMIN_NAME = "admin"
ADMIN_INITIAL_CENTS = 10_000_00
TokenKind = Literal["user", "join", "seat"]
SEATS_PER_MACHINE = 1000


def hash_secret(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def create_user(tx: Transaction, name: str, *, is_admin: bool = False) -> User:
    name = name.strip().lower()
    if not re.fullmatch(r"\w[\w.@+-]{0,99}", name) or name.startswith(("node_", "user_")):
        hint = "Use up to 100 letters, digits and . @ + - _, not starting with node_ or user_."
        raise build_field_error("name", f"{name!r} cannot name a user.", hint)
    user = User(generate_id("user"), name, tx.now, is_admin)
    if not facts.insert_if_absent(tx, Fact(f"user:{name}", user.id)):
        raise ApiError(409, "user_exists", f"There is already a user {name!r}.", "Choose another name.")
    users.insert_rows(tx, user)
    return user


def create_first_admin(tx: Transaction) -> None:
    grant_credits(tx, create_user(tx, ADMIN_NAME, is_admin=True), ADMIN_INITIAL_CENTS)


def get_user(tx: Transaction, name_or_id: str) -> User:
    user = users.get_row(tx, name_or_id) or next(
        iter(users.find_rows(tx, name=name_or_id.strip().lower())), None
    )
    if user is None:
        raise build_not_found_error("user", name_or_id)
    return user


def grant_credits(tx: Transaction, user: User, cents: int) -> None:
    """Mint `cents` for `user`, or remove credits if `cents` is negative."""
    source, target = (ledger.MINT, user.id) if cents >= 0 else (user.id, ledger.MINT)
    ledger.transfer_credits(tx, source, target, abs(cents), "grant")


def issue_token(
    tx: Transaction, user: User, kind: TokenKind, expires_at: int | None = None, uses: int | None = None
) -> str:
    token = f"covey_{kind}_{secrets.token_hex(24)}"
    tokens.insert_rows(tx, Token(hash_secret(token), kind, user.id, expires_at, uses))
    return token


def revoke_tokens(tx: Transaction, user: User, kind: TokenKind) -> int:
    """Delete the user's tokens of `kind` and return the count. `join` also covers seat tokens."""
    kinds = ["join", "seat"] if kind == "join" else [kind]
    return tokens.delete_rows(tx, tokens.c.user_id == user.id, tokens.c.kind.in_(kinds))


def find_user_by_token(tx: Transaction, secret: str) -> User | None:
    token = tokens.get_row(tx, hash_secret(secret))
    return users.require_row(tx, token.user_id) if token and token.kind == "user" else None


def issue_seat_token(tx: Transaction, secret: str) -> str:
    """Exchange one use of the join token `secret` for a long-lived seat token for a machine's agents."""
    return issue_token(tx, redeem_token(tx, secret, ("join",)), "seat", uses=SEATS_PER_MACHINE)


def redeem_token(
    tx: Transaction, secret: str, kinds: tuple[TokenKind, ...] = ("user", "join", "seat")
) -> User:
    """Consume one use of the token `secret`, which must be one of `kinds`, and return its user."""
    token = tokens.get_row(tx, hash_secret(secret.strip()), lock=True)
    has_expired = token and token.expires_at is not None and token.expires_at <= tx.now
    if token is None or token.kind not in kinds or token.uses_left == 0 or has_expired:
        error_message = "The join token is unknown, used up or expired."
        raise ApiError(403, "join_token_invalid", error_message, "Get a new one with `covey hub invite`.")
    if token.uses_left is not None:
        tokens.update_row(tx, token, uses_left=token.uses_left - 1)
    return users.require_row(tx, token.user_id)
