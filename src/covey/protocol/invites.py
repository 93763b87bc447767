"""The invite token with which two nodes pair."""

import base64
import hashlib
import re
from typing import Annotated

import msgspec

from covey.errors import CoveyError
from covey.protocol.canonical_json import Json, count_utf16_units, encode_compact, parse_json, truncate_utf16
from covey.protocol.identity import PUBLIC_KEY_PATTERN
from covey.protocol.labels import sanitize_label
from covey.protocol.team import StatementId

MAX_TOKEN_LENGTH = 4096
MAX_TOPIC_LENGTH = 512
MAX_ADDRESSES = 16

_TOKEN_PATTERN = re.compile(r"p2pa1\.([A-Za-z0-9_-]+)\.([A-Za-z0-9_-]{6})")
# Characters that chat tools, shells and line wrapping add. None of them is valid in a token.
_PASTE_ARTIFACTS = re.compile("[\\s\"'`<>\\\\\u00ab\u00bb\u00ad\u200b\u2018\u2019\u201c\u201d\ufeff]")
# Present when the user copied the whole printed command.
_COMMAND_PREFIX = re.compile(r"^\$?(?:covey|p2pa)(?:pair|join)")


class Ticket(
    msgspec.Struct, frozen=True, omit_defaults=True, rename={"secret": "s", "expires_at": "x", "team": "m"}
):
    """The single-use secret that lets one token complete pairing on both sides."""

    secret: Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]{32}\Z")]
    expires_at: Annotated[int, msgspec.Meta(ge=0, le=2**47)]
    team: StatementId | None = None


class Invite(msgspec.Struct, frozen=True):
    """The decoded contents of a token."""

    topic: str
    public_key: str
    label: str
    addresses: tuple[str, ...] | None = None
    """Where the node listens. A P2PA node's token has no such field."""
    ticket: Ticket | None = None


def encode_invite(invite: Invite) -> str:
    fields: dict[str, Json] = {"v": 1, "t": invite.topic, "k": invite.public_key.lower()}
    fields["l"] = sanitize_label(invite.label)
    if invite.addresses is not None:
        fields["a"] = invite.addresses[:MAX_ADDRESSES]
    if invite.ticket is not None:
        fields["j"] = invite.ticket
    payload = _encode_base64url(encode_compact(fields))
    return f"p2pa1.{payload}.{_compute_checksum(payload)}"


def decode_invite(pasted_text: str) -> Invite:
    token = _COMMAND_PREFIX.sub("", _PASTE_ARTIFACTS.sub("", pasted_text))
    match = _TOKEN_PATTERN.fullmatch(token) if len(token) <= MAX_TOKEN_LENGTH else None
    if not token.startswith("p2pa1."):
        raise CoveyError('That is not an invite: one starts with "p2pa1.". `covey invite` prints it.')
    if match is None or _compute_checksum(match[1]) != match[2]:
        raise CoveyError("The invite is cut short or mistyped: its checksum is wrong. Copy it again, whole.")
    try:
        fields = parse_json(base64.urlsafe_b64decode(match[1] + "=="))
    except ValueError:
        fields = None
    match fields:
        case {"v": 1 as version, "t": str(topic), "k": str(key)} if version is not True:
            key = key.strip().lower()
            if 1 <= count_utf16_units(topic) <= MAX_TOPIC_LENGTH and PUBLIC_KEY_PATTERN.fullmatch(key):
                label, addresses = _parse_label(fields.get("l")), _parse_addresses(fields.get("a"))
                return Invite(topic, key, label, addresses, _parse_ticket(fields.get("j")))
    raise CoveyError("The invite holds no valid topic and key. Ask for a new one from `covey pair`.")


def _parse_label(raw_value: Json) -> str:
    return sanitize_label(truncate_utf16(raw_value, 256) if isinstance(raw_value, str) else "")


def _parse_addresses(raw_value: Json) -> tuple[str, ...] | None:
    if not isinstance(raw_value, list):
        return None
    return tuple(item for item in raw_value[:MAX_ADDRESSES] if isinstance(item, str) and item.isascii())


def _parse_ticket(raw_value: Json) -> Ticket | None:
    try:
        return None if raw_value is None else msgspec.convert(raw_value, Ticket)
    except msgspec.ValidationError, UnicodeError:
        raise CoveyError("The invite holds no valid secret. Ask for a new one from `covey invite`.") from None


def _compute_checksum(payload: str) -> str:
    return _encode_base64url(hashlib.sha256(payload.encode()).digest())[:6]


def _encode_base64url(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).decode().rstrip("=")
