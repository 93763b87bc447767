"""Route hints for error responses: a link to the OpenAPI operation and an example request."""

import functools
from typing import Any
from urllib.parse import quote

import msgspec

from covey.hub.api import envelope
from covey.hub.api.routing import Route
from covey.hub.errors import ApiError
from covey.hubclient.fields import Json

Schema = dict[str, Any]

_MALFORMED_STATUSES = (400, 422)


def build_hints(route: Route, api_error: ApiError) -> dict[str, object]:
    pointer = quote(route.paths[0].replace("/", "~1"))
    doc: dict[str, object] = {"doc": f"/openapi.json#/paths/{pointer}/{route.method.lower()}"}
    return doc | {"example": build_example(route)} if api_error.status in _MALFORMED_STATUSES else doc


@functools.cache
def build_example(route: Route) -> dict[str, Json]:
    """Return an example request with the route's required fields and those whose type has `examples`."""
    (schema,), components = msgspec.json.schema_components([route.request_type], ref_template="{name}")
    sample = _build_sample("", schema, components)
    fields = {name: value for name, value in sample.items() if f"{{{name}}}" not in route.paths[0]}
    if not route.envelope:
        return fields
    return {
        "protocol": envelope.PROTOCOL,
        "protocol_version": envelope.VERSION,
        "message_type": route.envelope,
        "message_id": "<new for each request>",
        "timestamp": "2027-01-01T00:00:00Z",
        "payload": fields,
    }


def _build_sample(name: str, schema: Schema, components: dict[str, Schema]) -> Json:
    match schema:
        case {"examples": [first, *_]} | {"enum": [first, *_]}:
            return first
        case {"$ref": subschema}:
            return _build_sample(name, components[subschema], components)
        case {"anyOf": [first, *_]}:
            return _build_sample(name, first, components)
        case {"type": "object"}:
            return {
                field: _build_sample(field, subschema, components)
                for field, subschema in schema.get("properties", {}).items()
                if field in schema["required"] or "examples" in subschema
            }
        case {"type": "array"}:
            return [_build_sample(name, schema.get("items", {}), components)] * schema.get("minItems", 1)
        case {"type": "integer" | "number"}:
            return schema.get("minimum", 1)
        case {"type": "boolean"}:
            return True
        case {"contentEncoding": "base64"}:
            return "A" * schema.get("minLength", 8)
    return f"<{name}>"
