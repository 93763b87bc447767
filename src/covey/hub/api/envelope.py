"""Reads a request's body, flat or in the gep-a2a envelope."""

import codecs
from typing import Any

from msgspec import Struct

from covey.hub.api.limits import check_depth
from covey.hub.conversions import format_time, generate_id
from covey.hub.db.tables import facts
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_validation_error
from covey.protocol.canonical_json import parse_json

PROTOCOL = "gep-a2a"
VERSION = "1.0.0"


class ParsedRequest(Struct):
    """The fields of a request, with the sender and message id from its envelope."""

    fields: dict[str, Any]
    sender: str | None
    message_id: str | None


def parse_request(body: bytes, query: dict[str, str], required_type: str | None) -> ParsedRequest:
    """Merge `query` with the JSON `body`. If `required_type` is set, require an envelope of that message
    type.
    """
    try:
        document = parse_json(body.decode("utf-8-sig")) if body.removeprefix(codecs.BOM_UTF8).strip() else {}
    except ValueError as error:
        raise build_validation_error(f"The body is not UTF-8 JSON: {error}.") from None
    if not isinstance(document, dict):
        raise build_validation_error("The body must be a JSON object.")
    check_depth(document)
    if required_type:
        _validate_envelope(document, required_type)
    has_envelope = "protocol" in document and isinstance(document.get("payload"), dict)
    fields = query | (document["payload"] if has_envelope else document)
    # Evolver's proxy sends env_fingerprint in the envelope rather than in the payload.
    if has_envelope and "env_fingerprint" in document:
        fields.setdefault("env_fingerprint", document["env_fingerprint"])
    sender = (
        document.get("sender_id")
        or document.get("node_id")
        or fields.get("sender_id")
        or fields.get("node_id")
    )
    return ParsedRequest(
        fields,
        validate_short_text("sender_id", sender),
        validate_short_text("message_id", document.get("message_id")),
    )


def validate_short_text(name: str, value: object) -> str | None:
    """Return `value`, or None if it is empty. `name` identifies the field in the validation error."""
    if value is not None and not (isinstance(value, str) and len(value) <= 200):
        raise build_validation_error(f"{name} must be a string of at most 200 characters.")
    return value or None


def get_hub_id(tx: Transaction) -> str:
    return facts.require_row(tx, "hub_id").value


def wrap_payload(tx: Transaction, message_type: str, payload: object) -> dict[str, object]:
    return {
        "protocol": PROTOCOL,
        "protocol_version": VERSION,
        "message_type": message_type,
        "message_id": generate_id("msg"),
        "sender_id": get_hub_id(tx),
        "timestamp": format_time(tx.now),
        "payload": payload,
    }


def _validate_envelope(document: dict[str, Any], message_type: str) -> None:
    field_validity = {
        "protocol": document.get("protocol") == PROTOCOL,
        "protocol_version": str(document.get("protocol_version")).startswith("1."),
        "message_type": "message_type" in document,
        "message_id": bool(document.get("message_id")),
        "timestamp": isinstance(document.get("timestamp"), str),
        "payload": isinstance(document.get("payload"), dict),
    }
    if invalid_fields := [name for name, is_valid in field_validity.items() if not is_valid]:
        hint = (
            f'Send {{"protocol": "{PROTOCOL}", "protocol_version": "{VERSION}", '
            f'"message_type": "{message_type}"}} '
            "with message_id, sender_id, timestamp and payload."
        )
        raise ApiError(
            400,
            "invalid_protocol_message",
            f"These envelope fields are missing or invalid: {', '.join(invalid_fields)}.",
            hint,
        )
    if document["message_type"] != message_type:
        error_message = "message_type does not match this route."
        raise ApiError(400, "message_type_mismatch", error_message, f'Set it to "{message_type}".')
