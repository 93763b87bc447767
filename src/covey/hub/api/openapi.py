"""Generates the OpenAPI document from the route table."""

import re
import typing
from collections.abc import Iterable
from typing import Any

import msgspec

from covey import __version__
from covey.hub.api import envelope
from covey.hub.api.routing import Access, Route
from covey.hubclient.fields import ErrorBody

Schema = dict[str, Any]


def build_document(routes: Iterable[Route]) -> Schema:
    routes = list(routes)
    schema_types = [
        ErrorBody,
        *(schema_type for route in routes for schema_type in (route.request_type, route.response_type)),
    ]
    (error, *schemas), components = msgspec.json.schema_components(
        schema_types, ref_template="#/components/schemas/{name}"
    )
    paths: dict[str, Schema] = {}
    for route, request, reply in zip(routes, schemas[::2], schemas[1::2], strict=True):
        request = _resolve_reference(request, components)
        if typing.get_origin(route.request_type) is dict:
            request = _build_patch_schema(_resolve_reference(reply, components))
        for index, path in enumerate(route.paths):
            paths.setdefault(path, {})[route.method.lower()] = {
                "operationId": f"{route.name}_{index}" if index else route.name,
                "description": route.handler.__doc__ or "",
                "security": [{}, {"bearer": []}] if route.access is Access.OPEN else [{"bearer": []}],
                **_describe_inputs(route, path, request),
                "responses": {
                    "200": {"description": "Done", "content": _describe_content(route, reply)},
                    "default": {"description": "Refused", "content": {"application/json": {"schema": error}}},
                },
            }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Covey hub", "version": __version__},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    }


def _resolve_reference(schema: Schema, components: dict[str, Schema]) -> Schema:
    return components.get(schema.get("$ref", "").rpartition("/")[2], schema)


def _build_patch_schema(full_schema: Schema) -> Schema:
    """Return the request schema of a partial update: any field of `full_schema`, where null unsets it."""
    return {
        "properties": {
            name: {"anyOf": [schema, {"type": "null"}]} for name, schema in full_schema["properties"].items()
        }
    }


def _describe_inputs(route: Route, path: str, request: Schema) -> Schema:
    path_parameters = re.findall(r"{(\w+)}", path)
    fields = {
        name: schema for name, schema in request.get("properties", {}).items() if name not in path_parameters
    }
    required = [name for name in request.get("required", []) if name not in path_parameters]
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in path_parameters
    ]
    if route.method in ("GET", "DELETE"):
        query = [
            {"name": name, "in": "query", "required": name in required, "schema": schema}
            for name, schema in fields.items()
        ]
        return {"parameters": parameters + query}
    body = {"type": "object", "properties": fields, "required": required}
    return {"parameters": parameters, "requestBody": {"content": _describe_content(route, body)}}


def _describe_content(route: Route, schema: Schema) -> Schema:
    if route.response_type is str and schema == {"type": "string"}:
        return {"text/event-stream": {"schema": schema}}
    if route.response_type is bytes and schema.get("type") == "string":
        return {"application/octet-stream": {}}
    if route.envelope:
        fields = {
            "protocol": {"const": envelope.PROTOCOL},
            "protocol_version": {"const": envelope.VERSION},
            "message_type": {"const": route.envelope},
            "message_id": {"type": "string", "minLength": 1},
            "timestamp": {"type": "string", "format": "date-time"},
            "payload": schema,
        }
        schema = {
            "type": "object",
            "properties": fields | {"sender_id": {"type": "string"}},
            "required": list(fields),
        }
    return {"application/json": {"schema": schema}}
