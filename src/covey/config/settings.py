"""Typed settings. Each comes from COVEY_<NAME>, else config.json, else its default.

A group of settings is a frozen `msgspec.Struct` whose fields are annotated with `Meta(description=...)`.
"""

import os
from typing import Any

import msgspec
import msgspec.inspect

from covey.config.config_file import CONFIG_FILE, read_config
from covey.config.state_directory import StateDirectory, get_env
from covey.errors import CoveyError

Setting = msgspec.structs.FieldInfo

_BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}
_SECRET_WORDS = ("topic", "key", "secret", "token", "database", "redis", "notify_url")
_PATH_SCHEMES = {"google_sa_json": "", "hub_files": "", "hub_database": "sqlite:///"}


def load_settings[Group: msgspec.Struct](state_directory: StateDirectory, group: type[Group]) -> Group:
    saved = {normalize_name(name): value for name, value in read_config(state_directory).items()}
    values = {}
    for setting in msgspec.structs.fields(group):
        variable, name = setting.name.upper(), normalize_name(setting.name)
        if (raw_value := get_env(variable)) is not None:
            values[setting.name] = parse_setting(
                setting, raw_value, f"COVEY_{variable}", state_directory.path
            )
        elif saved.get(name) is not None:
            source = f'"{setting.name}" in {state_directory.get_path(CONFIG_FILE)}'
            values[setting.name] = parse_setting(setting, saved[name], source, state_directory.path)
    return group(**values)


def save_setting(config: dict[str, Any], name: str, value: object) -> None:
    """Set `name` to `value` in `config`, replacing any other spelling of `name`. None removes the setting."""
    for spelling in [key for key in config if normalize_name(key) == normalize_name(name) and key != name]:
        del config[spelling]
    if value is None:
        config.pop(name, None)
    else:
        config[name] = value


def normalize_name(name: str) -> str:
    """Map `requireSignatures`, `require-signatures` and `REQUIRE_SIGNATURES` to the same name."""
    return name.strip().lower().replace("-", "").replace("_", "")


def parse_setting(setting: Setting, raw_value: Any, source: str, base_directory: str) -> Any:
    """Convert user input `raw_value` to the type of `setting`.

    Lists may be comma-separated, and keywords are case-insensitive. `source` names the value in errors.
    Relative paths are resolved against `base_directory`.
    """
    type_info = _get_type_info(setting)
    value = raw_value.strip() if isinstance(raw_value, str) else raw_value
    if isinstance(value, str):
        if setting.name in _PATH_SCHEMES:
            value = _resolve_path(value, _PATH_SCHEMES[setting.name], base_directory)
        elif isinstance(type_info, msgspec.inspect.CollectionType):
            value = [item.strip() for item in value.split(",") if item.strip()]
        elif isinstance(type_info, msgspec.inspect.LiteralType):
            value = value.lower()
        elif isinstance(type_info, msgspec.inspect.BoolType):
            value = _BOOLEAN_WORDS.get(value.lower(), value)
    try:
        return msgspec.convert(value, setting.type, strict=False)
    except msgspec.ValidationError as error:
        choices = type_info.values if isinstance(type_info, msgspec.inspect.LiteralType) else ()
        hint = f"Use one of: {', '.join(map(str, choices))}" if choices else _format_validation_error(error)
        description = "that value" if is_secret_setting(setting) else repr(raw_value)
        raise CoveyError(
            f"{source} cannot be {description}.", code="invalid_setting", hint=f"{hint}."
        ) from None


def is_secret_setting(setting: Setting) -> bool:
    is_text = isinstance(_get_type_info(setting), msgspec.inspect.StrType)
    return is_text and any(word in setting.name for word in _SECRET_WORDS)


def get_description(setting: Setting) -> str:
    return str(msgspec.json.schema(setting.type).get("description", ""))


def _format_validation_error(error: msgspec.ValidationError) -> str:
    message = str(error).partition(", got ")[0]
    for type_name, description in (
        ("int", "a whole number"),
        ("float", "a number"),
        ("bool", "true or false"),
        ("str", "text"),
    ):
        message = message.replace(f"`{type_name}`", description)
    return message


def _resolve_path(location: str, scheme: str, base_directory: str) -> str:
    """Make the path in `location` absolute, because the node, the hub and commands have different working
    directories.
    """
    path = location.removeprefix(scheme)
    if not (location.startswith(scheme) and path) or "://" in path:
        return location
    return scheme + os.path.abspath(os.path.join(base_directory, os.path.expanduser(path)))


def _get_type_info(setting: Setting) -> msgspec.inspect.Type:
    type_info = msgspec.inspect.type_info(setting.type)
    return type_info.type if isinstance(type_info, msgspec.inspect.Metadata) else type_info
