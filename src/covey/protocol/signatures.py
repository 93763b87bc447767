"""Authenticates ops: by the author's signature, or by a vouch for an entry that P2PA merged without one."""

from typing import Literal

import msgspec
from msgspec import UNSET

from covey.protocol.identity import Identity, derive_node_id, verify_signature
from covey.protocol.ops import Entry, Op, Vouch, encode_unsigned_entry

SignatureStatus = Literal["valid", "vouched", "unsigned", "invalid"]


def get_signing_payload(key: str, entry: Entry) -> bytes:
    return b"p2pa-op-v1\n%b\n%b" % (key.encode(), encode_unsigned_entry(entry))


def sign_op(identity: Identity, op: Op) -> Op:
    signature = identity.sign_message(get_signing_payload(op.key, op.entry))
    return Op(op.key, msgspec.structs.replace(op.entry, by=identity.public_key, sig=signature), op.seat)


def vouch_for_op(identity: Identity, op: Op, peer_key: str) -> Op:
    """Return `op` with a vouch by `identity` that the P2PA peer `peer_key` sent it."""
    signature = identity.sign_message(_get_vouch_payload(op, peer_key))
    return Op(op.key, op.entry, vouch=Vouch(identity.public_key, peer_key, signature))


def verify_op(op: Op) -> SignatureStatus:
    by, sig, vouch = op.entry.by, op.entry.sig, op.vouch
    if by is UNSET and sig is UNSET:
        if vouch is UNSET:
            return "unsigned"
        return (
            "vouched"
            if verify_signature(vouch.by, _get_vouch_payload(op, vouch.peer), vouch.sig)
            else "invalid"
        )
    if by is UNSET or sig is UNSET or vouch is not UNSET or derive_node_id(by) != op.entry.hlc.n:
        return "invalid"
    return "valid" if verify_signature(by, get_signing_payload(op.key, op.entry), sig) else "invalid"


def _get_vouch_payload(op: Op, peer_key: str) -> bytes:
    return b"covey-vouch-v1\n%b\n%b\n%b" % (
        peer_key.encode(),
        op.key.encode(),
        encode_unsigned_entry(op.entry),
    )
