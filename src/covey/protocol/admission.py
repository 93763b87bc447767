"""The admission handshake that precedes a connection's frames: one request line and one response line."""

import hashlib
import hmac
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from covey.protocol.team import MAX_STATEMENTS, Statement

MAX_ADMISSION_REQUEST_BYTES = 128 * 1024
MAX_ADMISSION_RESPONSE_BYTES = 4 * 1024 * 1024

Statements = Annotated[tuple[Statement, ...], Meta(max_length=MAX_STATEMENTS)]


class InviteRedemption(msgspec.Struct, frozen=True):
    """The secret of an invite, with the label and addresses of the node that redeems it."""

    secret: Annotated[str, Meta(max_length=64)]
    label: Annotated[str, Meta(max_length=256)]
    addresses: Annotated[tuple[Annotated[str, Meta(max_length=64)], ...], Meta(max_length=16)]


class AdmissionRequest(msgspec.Struct, frozen=True, omit_defaults=True, tag="knock"):
    """The first line that the dialing node sends."""

    proof: str = ""
    invite: InviteRedemption | None = None
    statements: Statements = ()
    """The admissions that make the dialer a member, for a node that has not received them yet."""


class AdmissionAccepted(msgspec.Struct, frozen=True, omit_defaults=True, tag="welcome"):
    """The response that admits the dialing node."""

    proof: str = ""
    statements: Statements = ()


class AdmissionRejected(msgspec.Struct, frozen=True, omit_defaults=True, tag="refusal"):
    """Sent only to a dialer that holds an invite or was a member. An unknown peer gets no response."""

    reason: Literal["used", "expired", "revoked", "removed", "no-team"]
    statements: Statements = ()


def compute_topic_proof(topic: str, prover_key: str, verifier_key: str) -> str:
    """Return a proof of knowing `topic`. It is bound to both keys in order, so it cannot be replayed or
    reflected.
    """
    return _compute_hmac(topic, f"covey-topic-v1\n{prover_key}\n{verifier_key}")


def verify_topic_proof(proof: str, topic: str, prover_key: str, verifier_key: str) -> bool:
    return proof.isascii() and hmac.compare_digest(
        proof, compute_topic_proof(topic, prover_key, verifier_key)
    )


def compute_mdns_name(topic: str, key: str) -> str:
    """Return the node's name on the LAN, which reveals neither `topic` nor `key`."""
    return _compute_hmac(topic, f"covey-lan-v1\n{key}")[:32]


def _compute_hmac(topic: str, text: str) -> str:
    return hmac.new(topic.encode(errors="replace"), text.encode(), hashlib.sha256).hexdigest()
