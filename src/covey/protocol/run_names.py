"""The short names of a hub's runs and steps. A step's id is that of its run, a hyphen and a key."""

import re

from covey.protocol.repository_runs import RUN_NAME_PREFIX, get_run_name

_RUN_NAME = re.compile(RUN_NAME_PREFIX + "[0-9a-f]{8}")
_HUB_TASK_ID = re.compile("task_[0-9a-f]{8,}(-.*)?")


def is_run_name(name: str) -> bool:
    return _RUN_NAME.fullmatch(name) is not None


def find_run_name(task_id: str) -> str | None:
    """Return the short name of the run of `task_id`, or None if that is not the id of a run or a step."""
    return get_run_name(get_run_id(task_id)) if _HUB_TASK_ID.fullmatch(task_id) else None


def get_run_id(task_id: str) -> str:
    return task_id.partition("-")[0]


def shorten_task_id(task_id: str) -> str:
    run_id, separator, key = task_id.partition("-")
    return f"{get_run_name(run_id)}{separator}{key}"


def format_task_id(task_id: str) -> str:
    """Return the short name of a hub's run or step, and any other `task_id` unchanged."""
    return shorten_task_id(task_id) if find_run_name(task_id) else task_id
