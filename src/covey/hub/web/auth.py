"""One-time sign-in links and browser sessions. Both are in the database, so all processes share them."""

import re
import secrets
from urllib.parse import urlsplit, urlunsplit

from covey.hub.conversions import DAY, MINUTE
from covey.hub.db import tables
from covey.hub.db.tables import Fact, Token, User, facts, tokens
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_validation_error
from covey.hub.identity import users
from covey.hub.identity.authentication import BROWSER_KEY_PREFIX, build_session_token_key, build_token_key

LINK_TTL_MINUTES = 15
SESSION_TTL_DAYS = 30

_LOOPBACK_SESSION_KIND = "loopback_browser"
_TOKEN_KINDS = ("link", "browser", _LOOPBACK_SESSION_KIND)
_LOOPBACK_ORIGIN = re.compile(r"http://(([^/:]+\.)?localhost|127\.[\d.]+|\[::1\])(:\d+)?")
_BASE_URL_FACT = "web_address"
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}


def save_base_url(tx: Transaction, url: str) -> None:
    if not facts.insert_if_absent(tx, fact := Fact(_BASE_URL_FACT, url)):
        facts.update_row(tx, fact, value=url)


def create_sign_in_link(tx: Transaction, user_name: str, url: str | None = None) -> str:
    """Return a one-time sign-in link for `user_name`, at `url` or else the saved base URL.

    The secret is in the URL fragment, so it is not logged and a link preview does not consume it.
    """
    stored_url = facts.get_row(tx, _BASE_URL_FACT)
    origin = _parse_origin(
        url or (stored_url.value if stored_url else f"http://127.0.0.1:{tx.settings.hub_port}")
    )
    secret = f"covey_link_{secrets.token_hex(24)}"
    expires_at = tx.now + LINK_TTL_MINUTES * MINUTE
    tokens.insert_rows(
        tx, Token(build_token_key("link", secret), "link", users.get_user(tx, user_name).id, expires_at)
    )
    return f"{origin}/sign-in#{secret}"


def create_session(tx: Transaction, credential: str, origin: str) -> str:
    """Exchange `credential` (a link, its secret or a user token) for a session key for `origin`."""
    secret = credential.rpartition("#")[2].strip()
    user = _redeem_link(tx, secret) or users.find_user_by_token(tx, secret)
    if user is None:
        error_message = "That link or token is unknown, used or expired."
        raise ApiError(403, "sign_in_invalid", error_message, "Run `covey hub link` for a new link.")
    tokens.delete_rows(
        tx, tokens.c.user_id == user.id, tokens.c.kind.in_(_TOKEN_KINDS), tokens.c.expires_at <= tx.now
    )
    key = BROWSER_KEY_PREFIX + secrets.token_hex(24)
    expires_at = tx.now + SESSION_TTL_DAYS * DAY
    kind = _LOOPBACK_SESSION_KIND if _LOOPBACK_ORIGIN.fullmatch(origin) else "browser"
    tokens.insert_rows(tx, Token(build_session_token_key(key), kind, user.id, expires_at))
    return key


def delete_session(tx: Transaction, session_key: str) -> None:
    tokens.delete_rows(tx, tokens.c.hash == build_session_token_key(session_key))


def delete_loopback_sessions(tx: Transaction) -> None:
    """Run at each start: a program on the stopped hub's port could have received these keys."""
    tokens.delete_rows(tx, tokens.c.kind == _LOOPBACK_SESSION_KIND)


def delete_user_sessions(tx: Transaction, user: User) -> None:
    """Delete all browser sessions and sign-in links of `user`."""
    tokens.delete_rows(tx, tokens.c.user_id == user.id, tokens.c.kind.in_(_TOKEN_KINDS))


def _redeem_link(tx: Transaction, secret: str) -> User | None:
    link = tokens.get_row(tx, build_token_key("link", secret), lock=True)
    if link is None or (link.expires_at or 0) <= tx.now:
        return None
    tokens.delete_rows(tx, tokens.c.hash == link.hash)
    return tables.users.require_row(tx, link.user_id)


def _parse_origin(url: str) -> str:
    try:
        parts = urlsplit(url)
        port = f":{parts.port}" if parts.port else ""
    except ValueError as error:
        raise build_validation_error(
            f"{url!r} is not a valid URL: {error}.", "Use the form http://HOST:PORT."
        ) from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise build_validation_error(f"{url!r} is not a valid URL.", "Use the form http://HOST:PORT.")
    loopback = _LOOPBACK_BY_WILDCARD.get(parts.hostname)
    return urlunsplit((parts.scheme, loopback + port if loopback else parts.netloc, "", "", ""))
