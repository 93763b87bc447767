"""Reports a damaged database and a full disk in the node's status."""

import asyncio
import logging
import shutil
from collections.abc import Coroutine
from typing import Any

from covey.config.endpoint import DATABASE_FILE
from covey.config.state_directory import StateDirectory
from covey.daemon.context import ServiceContext
from covey.errors import CoveyError
from covey.node.storage.integrity import DamagedDatabaseError, check_database

_MIN_FREE_BYTES = 5_000_000

log = logging.getLogger(__name__)


def start_storage_health_service(context: ServiceContext) -> Coroutine[Any, Any, None]:
    context.admin.problem_sources.append(
        lambda: [context.node.store.damage_message, _check_free_space(context.state_directory)]
    )
    return _check_database_in_background(context)


async def _check_database_in_background(context: ServiceContext) -> None:
    """The check reads the whole file, so the node serves its clients meanwhile."""
    try:
        await asyncio.to_thread(check_database, context.state_directory.get_path(DATABASE_FILE))
    except CoveyError as error:
        log.error("%s", error, extra={"action": "check_database"})
        if isinstance(error, DamagedDatabaseError):
            context.node.store.damage_message = str(error)


def _check_free_space(state_directory: StateDirectory) -> str:
    try:
        free_bytes = shutil.disk_usage(state_directory.path).free
    except OSError as error:
        return f"The state directory cannot be read: {error}."
    if free_bytes >= _MIN_FREE_BYTES:
        return ""
    return (
        f"The disk that holds {state_directory.path} is full: {free_bytes:,} bytes are free. Free some space."
    )
