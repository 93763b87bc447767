"""Generates an operation's input schema, and parses the arguments that models actually send."""

import difflib
import functools
import json
import re
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import inspect

from covey.errors import CoveyError
from covey.operations.base import Operation

_EXAMPLE_VALUES = {"string": "...", "integer": 1, "number": 1, "boolean": True, "array": ["..."], None: "..."}
_SYNONYMS = {
    "to": ("node_id",),
    "address": ("node_id", "to"),
    "node_id": ("to",),
    "id": ("task_id",),
    "description": ("detail",),
    "depends_on": ("deps",),
    "dependencies": ("deps",),
    "files": ("paths",),
}


class ArgumentSpec(msgspec.Struct, frozen=True):
    """The type, JSON schema and constraints of one argument of an operation."""

    annotation: Any
    schema: dict[str, Any]
    required: bool
    is_listed: bool
    constraint_text: str


@functools.cache
def get_argument_specs(operation: type[Operation[Any]]) -> dict[str, ArgumentSpec]:
    fields = msgspec.structs.fields(operation)
    return {field.name: _build_argument_spec(field) for field in fields}


def build_input_schema(operation: type[Operation[Any]]) -> dict[str, Any]:
    """Return a flat JSON schema for `operation`. Unions, references and boolean schemas each break some
    model's API.
    """
    listed = {
        name: argument for name, argument in get_argument_specs(operation).items() if argument.is_listed
    }
    schema: dict[str, Any] = {"type": "object", "properties": {n: a.schema for n, a in listed.items()}}
    if required := [name for name, argument in listed.items() if argument.required]:
        schema["required"] = required
    return schema


def parse_call[AnyOperation: Operation[Any]](
    operation: type[AnyOperation], raw_arguments: Mapping[str, Any]
) -> AnyOperation:
    """Build `operation` from `raw_arguments`, coercing each value. Raise CoveyError with an example call if
    they are invalid.
    """
    arguments = get_argument_specs(operation)
    # Models fill optional arguments with null. Null is a value only for arguments that accept any JSON.
    present = {
        n: v
        for n, v in raw_arguments.items()
        if v is not None or (n in arguments and not _get_json_type(arguments[n]))
    }
    missing = [name for name, argument in arguments.items() if argument.required and name not in present]
    if unknown := [name for name in present if name not in arguments]:
        unknown_name = unknown[0].lower()
        suggestions = [name for name in _SYNONYMS.get(unknown_name, ()) if name in arguments]
        suggestions = (
            suggestions or difflib.get_close_matches(unknown_name, arguments, n=1, cutoff=0.75) or missing
        )
        hint = f'; use "{suggestions[0]}"' if suggestions else ""
        raise _make_call_error(operation, f'has no argument "{unknown[0][:64]}"{hint}', *suggestions[:1])
    if missing:
        raise _make_call_error(operation, f'needs "{missing[0]}"')
    values = {}
    for name, value in present.items():
        argument = arguments[name]
        try:
            values[name] = msgspec.convert(_coerce_value(argument, value), argument.annotation, strict=False)
        except ValueError, RecursionError, msgspec.ValidationError:
            value_text = json.dumps(value, ensure_ascii=False)[:60]
            raise _make_call_error(
                operation, f'needs "{name}" to be {argument.constraint_text}, not {value_text}'
            ) from None
    return operation(**values)


def _coerce_value(argument: ArgumentSpec, value: Any) -> Any:
    """Coerce `value` to the type of `argument`, because some clients send every argument as JSON text.

    An argument that accepts any JSON is left unchanged.
    """
    match _get_json_type(argument), value:
        case "array", str():
            # Matches a JSON array, but not a path such as [id]/page.tsx.
            if re.match(r"""\s*\[\s*["'\]]""", value):
                return json.loads(value)
            items = [value] if "{" in value else value.split(",")
            return [item.strip() for item in items if item.strip()]
        case "array", list():
            return [str(item) if type(item) is int else item for item in value]
        case "string", str():
            return value.strip().lower() if "enum" in argument.schema else value
        case "string", _:
            return json.dumps(value, ensure_ascii=False)
    return value


def _get_json_type(argument: ArgumentSpec) -> str | None:
    return argument.schema.get("type")


def _make_call_error(operation: type[Operation[Any]], error_message: str, *example_names: str) -> CoveyError:
    listed = {
        name: argument for name, argument in get_argument_specs(operation).items() if argument.is_listed
    }
    example = {
        name: _EXAMPLE_VALUES[_get_json_type(argument)]
        for name, argument in listed.items()
        if argument.required or name in example_names
    }
    optional = ", ".join(name for name in listed if name not in example)
    return CoveyError(
        f"{operation.get_name()} {error_message}.",
        code="invalid_argument",
        hint=f"A valid call: {json.dumps(example)}." + (f" Optional: {optional}." if optional else ""),
    )


def _build_argument_spec(field: msgspec.structs.FieldInfo) -> ArgumentSpec:
    type_info, listed, extra_schema = inspect.type_info(field.type), True, {}
    while isinstance(type_info, inspect.Metadata | inspect.UnionType):
        if isinstance(type_info, inspect.Metadata):
            listed, extra_schema = (
                not (type_info.extra or {}).get("unlisted"),
                type_info.extra_json_schema or {},
            )
        type_info = type_info.type if isinstance(type_info, inspect.Metadata) else type_info.types[0]
    schema, constraint_text = _describe_type(type_info)
    return ArgumentSpec(field.type, schema | extra_schema, field.required, listed, constraint_text)


def _describe_type(type_info: inspect.Type) -> tuple[dict[str, Any], str]:
    match type_info:
        case inspect.StrType(min_length=minimum, max_length=maximum):
            return {"type": "string"}, ("non-empty text" if minimum else "text") + (
                f" of at most {maximum:,} characters" if maximum else ""
            )
        case inspect.IntType(ge=minimum, le=maximum):
            return {"type": "integer"}, "a whole number" + (
                f" from {minimum} to {maximum}" if maximum else ""
            )
        case inspect.FloatType(ge=minimum, le=maximum):
            return {"type": "number"}, "a number" + (f" from {minimum} to {maximum}" if maximum else "")
        case inspect.BoolType():
            return {"type": "boolean"}, "true or false"
        case inspect.LiteralType(values=values):
            return {"type": "string", "enum": list(values)}, f"one of {', '.join(map(str, values))}"
        case inspect.ListType(min_length=minimum):
            return {
                "type": "array",
                "items": {"type": "string"},
            }, f"a {'non-empty ' if minimum else ''}list of texts"
    return {}, "any JSON"
