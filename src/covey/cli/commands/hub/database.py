"""Opens a hub's database for a command."""

import contextlib
import importlib.util
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from covey.config.extras import make_missing_extra_error

if TYPE_CHECKING:
    from covey.hub.core.hub import Hub
    from covey.hub.db.engine import OpenMode

_EXTRA_MODULES = (
    "alembic",
    "httptools",
    "jinja2",
    "jsonschema",
    "obstore",
    "prometheus_client",
    "sqlalchemy",
    "starlette",
    "uvicorn",
)


def reject_blank_value(context: click.Context, parameter: click.Parameter, value: str | None) -> str | None:
    """A click callback. An unset shell variable gives a blank value, which must not select the default."""
    if value is not None and not value.strip():
        raise click.BadParameter("The value is empty.")
    return value


database_option = click.option(
    "--database", metavar="URL", callback=reject_blank_value, help="A postgresql:// or sqlite:/// URL."
)


def require_hub_extra() -> None:
    if not all(map(importlib.util.find_spec, _EXTRA_MODULES)):
        raise make_missing_extra_error("The hub", "hub")


@contextlib.contextmanager
def open_hub(database: str | None, mode: OpenMode | None = None, **overrides: object) -> Iterator[Hub]:
    """Open the hub in `database`, or the configured one. `overrides` that are not None replace settings.

    Without `mode`, a missing database is created only if it is the configured one: `database` may be a typo.
    """
    require_hub_extra()
    from msgspec.structs import replace

    from covey.config.hub_settings import HubSettings
    from covey.config.settings import load_settings
    from covey.config.state_directory import StateDirectory
    from covey.hub.server.assembly import create_hub

    state_directory = StateDirectory.from_environment()
    changed_settings = {
        name: value for name, value in {"hub_database": database, **overrides}.items() if value is not None
    }
    settings = replace(load_settings(state_directory, HubSettings), **changed_settings)
    mode = mode or ("write" if database else "create")
    with contextlib.closing(create_hub(state_directory, settings, mode=mode)) as hub:
        yield hub
