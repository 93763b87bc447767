"""`covey config` and `covey auth`."""

import difflib
import os

import click
import msgspec

from covey.cli.node_control import restart_if_running
from covey.cli.output import print_line, print_table, print_warning
from covey.config.config_file import CONFIG_FILE, edit_config, read_config
from covey.config.hub_settings import HubSettings
from covey.config.node_settings import NodeSettings
from covey.config.settings import (
    Setting,
    get_description,
    is_secret_setting,
    load_settings,
    normalize_name,
    parse_setting,
    save_setting,
)
from covey.config.state_directory import StateDirectory, get_env
from covey.errors import CoveyError

SETTINGS_GROUPS: tuple[type[msgspec.Struct], ...] = (NodeSettings, HubSettings)

_SETTINGS = {
    normalize_name(s.name): (group, s) for group in SETTINGS_GROUPS for s in msgspec.structs.fields(group)
}
_NON_SETTING_KEYS = ("version", "peers", "doc")
_AUTH_MODES = {
    "strict": ("auth", "strict"),
    "open": ("auth", "open"),
    "require-signatures": ("require_signatures", "true"),
    "allow-unsigned": ("require_signatures", "false"),
}


@click.group("config", invoke_without_command=True)
@click.pass_context
def config_group(ctx: click.Context) -> None:
    """Show or change settings. COVEY_<NAME> in the environment overrides each."""
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_settings)


@config_group.command("list")
def list_settings() -> None:
    """Show every setting, with secrets hidden."""
    state_directory = StateDirectory.from_environment()
    rows = [["NAME", "VALUE", "MEANING"]]
    for group in SETTINGS_GROUPS:
        values = load_settings(state_directory, group)
        for setting in msgspec.structs.fields(group):
            value = getattr(values, setting.name)
            is_secret = value and is_secret_setting(setting)
            rows.append(
                [setting.name, "(hidden)" if is_secret else _format_value(value), get_description(setting)]
            )
    print_table(rows)
    for warning in check_unknown_settings(state_directory):
        print_warning(warning)


@config_group.command("get")
@click.argument("name")
def get_setting(name: str) -> None:
    """Print one setting."""
    group, setting = _lookup_setting(name)
    print_line(_format_value(getattr(load_settings(StateDirectory.from_environment(), group), setting.name)))


@config_group.command("set")
@click.argument("name")
@click.argument("value")
def set_setting(name: str, value: str) -> None:
    """Save a setting. A running node restarts to apply it."""
    _apply_setting(name, value)


@config_group.command("unset")
@click.argument("name")
def unset_setting(name: str) -> None:
    """Reset a setting to its default."""
    _apply_setting(name, None)


@click.command("auth")
@click.argument("mode", type=click.Choice(list(_AUTH_MODES), case_sensitive=False))
def set_auth_mode(mode: str) -> None:
    """Set which nodes may connect, and whether P2PA peers must sign their writes."""
    _apply_setting(*_AUTH_MODES[mode])
    if mode == "open":
        print_warning("Anyone who knows the topic can now connect, read and write.")


def check_unknown_settings(state_directory: StateDirectory) -> list[str]:
    """Return a warning for each key in config.json that is not a setting."""
    unknown = [
        name
        for name in read_config(state_directory)
        if normalize_name(name) not in _SETTINGS and name not in _NON_SETTING_KEYS
    ]
    return [
        f'"{name}" in {state_directory.get_path(CONFIG_FILE)} is not a setting, and is ignored. '
        f"{_suggest_setting(name)}"
        for name in unknown
    ]


def _apply_setting(name: str, raw_value: str | None) -> None:
    state_directory, (group, setting) = StateDirectory.from_environment(), _lookup_setting(name)
    value = None if raw_value is None else parse_setting(setting, raw_value, setting.name, os.curdir)
    if setting.name == "notify_url" and value:
        _validate_notify_url(value)
    with edit_config(state_directory) as config:
        save_setting(config, setting.name, msgspec.to_builtins(value))
    restarted = (group is NodeSettings or _is_hosting_hub(state_directory)) and restart_if_running(
        state_directory
    )
    summary = f"{'Reset' if raw_value is None else 'Saved'} {setting.name}"
    print_line(f"{summary}, and restarted the node." if restarted else f"{summary}.")
    if get_env(setting.name.upper()) is not None:
        print_warning(
            f"COVEY_{setting.name.upper()} is set in this environment, and overrides the saved value."
        )


def _validate_notify_url(value: str) -> None:
    from covey.notifications.apprise_client import create_client
    from covey.notifications.targets import parse_url_targets

    for target in parse_url_targets(value):
        create_client(target)


def _is_hosting_hub(state_directory: StateDirectory) -> bool:
    from covey.hub_connector.membership import read_membership

    membership = read_membership(state_directory)
    return membership is not None and membership.hosted


def _lookup_setting(name: str) -> tuple[type[msgspec.Struct], Setting]:
    if normalize_name(name) not in _SETTINGS:
        raise CoveyError(f'There is no setting "{name}". {_suggest_setting(name)}')
    return _SETTINGS[normalize_name(name)]


def _suggest_setting(name: str) -> str:
    close_matches = difflib.get_close_matches(normalize_name(name), _SETTINGS, n=1)
    return (
        f"Did you mean {_SETTINGS[close_matches[0]][1].name}?"
        if close_matches
        else "`covey config` lists them."
    )


def _format_value(value: object) -> str:
    if isinstance(value, tuple | list):
        return ",".join(map(str, value))
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)
