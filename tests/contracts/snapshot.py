"""Snapshot comparison, and a text format for types that omits Python class names."""

import difflib
import json
import os
from pathlib import Path

import msgspec
import msgspec.inspect
import pytest

SNAPSHOT_DIRECTORY = Path(__file__).with_name("snapshots")
UPDATE_VARIABLE = "UPDATE_SNAPSHOTS"


def assert_matches_snapshot(filename, lines):
    """Compare `lines` with the snapshot `filename`, or overwrite it if UPDATE_SNAPSHOTS is 1."""
    path = SNAPSHOT_DIRECTORY / filename
    actual = "".join(f"{line}\n" for line in lines)
    if os.environ.get(UPDATE_VARIABLE) == "1":
        path.write_text(actual, "utf-8", newline="\n")
    expected = path.read_text("utf-8")
    if actual != expected:
        diff = difflib.unified_diff(
            expected.splitlines(), actual.splitlines(), filename, "actual", lineterm="", n=5
        )
        hint = f"If this contract change is intended, run the test with {UPDATE_VARIABLE}=1."
        pytest.fail("\n".join([*diff, hint]), pytrace=False)


def format_json(value):
    return json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False).splitlines()


def format_value(value):
    return msgspec.json.encode(value, order="deterministic").decode()


def format_types(types_by_label):
    """Yield one line for each serialized field of each type, with its path, type and default.

    A nested struct is expanded in place, unless it has its own label in `types_by_label`.
    """
    labels = {annotation: label for label, annotation in types_by_label.items()}
    for label, annotation in types_by_label.items():
        other_labels = {key: value for key, value in labels.items() if key is not annotation}
        yield from _format_field(label, msgspec.inspect.type_info(annotation), "", other_labels)


def _format_field(path, type_info, suffix, labels):
    structs = []
    yield f"{path}: {_format_type(type_info, labels, structs)}{suffix}"
    for struct in structs:
        prefix = f"{path}({struct.tag})" if len(structs) > 1 else path
        for field in struct.fields:
            yield from _format_field(
                f"{prefix}.{field.encode_name}",
                field.type,
                _format_default(field),
                labels | {struct.cls: prefix},
            )


def _format_default(field):
    if field.required:
        return ""
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    return " (optional)" if default is msgspec.NODEFAULT else f" = {format_value(default)}"


def _format_type(type_info, labels, structs):
    """Return `type_info` as text, and append the structs that need expansion to `structs`."""
    match type_info:
        case msgspec.inspect.Metadata():
            return _format_type(type_info.type, labels, structs)
        case msgspec.inspect.UnionType():
            return " | ".join(_format_type(member, labels, structs) for member in type_info.types)
        case msgspec.inspect.LiteralType():
            return " | ".join(map(format_value, type_info.values))
        case msgspec.inspect.StructType() if type_info.cls in labels:
            return f"<{labels[type_info.cls]}>"
        case msgspec.inspect.StructType():
            structs.append(type_info)
            config = type_info.cls.__struct_config__
            name = "struct"
            arguments = [f"{config.tag_field}={format_value(config.tag)}"] if config.tag else []
            options = ("array_like", "omit_defaults", "forbid_unknown_fields")
            arguments += [option for option in options if getattr(config, option)]
        case _:
            name = type(type_info).__name__.removesuffix("Type").lower()
            arguments = []
            for key, value in msgspec.structs.asdict(type_info).items():
                if key.endswith(("_type", "_types")):
                    members = value if isinstance(value, tuple) else [value]
                    arguments += [_format_type(member, labels, structs) for member in members]
                elif value is not None:
                    arguments.append(f"{key}={format_value(value)}")
    return f"{name}[{', '.join(arguments)}]" if arguments else name
