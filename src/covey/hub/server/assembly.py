"""Constructs a hub."""

from collections.abc import Callable

from covey.config.hub_settings import HubSettings
from covey.config.state_directory import StateDirectory
from covey.hub.core.hub import Hub, get_time_ms
from covey.hub.db.engine import OpenMode
from covey.hub.identity import users


def create_hub(
    state_directory: StateDirectory,
    settings: HubSettings,
    clock: Callable[[], int] = get_time_ms,
    *,
    mode: OpenMode = "create",
) -> Hub:
    """Open the hub that `settings` describe. `clock` returns epoch milliseconds."""
    return Hub(
        state_directory,
        settings,
        clock,
        load_services=_load_services,
        seed_database=users.create_first_admin,
        mode=mode,
    )


def _load_services() -> list[object]:
    # This imports most of the hub, which commands that only administer the database do not need.
    from covey.hub.server.services import create_services

    return create_services()
