"""Passes the deletion of a run in both directions between this node and its hub."""

import contextlib
from collections.abc import Coroutine
from typing import Any

from covey.daemon.context import ServiceContext
from covey.daemon.deletion_follower import DeletionFollower
from covey.errors import CoveyError
from covey.operations.table import USER_SEAT
from covey.protocol.ops import Actor
from covey.protocol.run_names import find_run_name, is_run_name


def start_run_eraser(context: ServiceContext) -> Coroutine[Any, Any, None]:
    node, router = context.node, context.operations.task_router

    def list_hub_deletions() -> set[str]:
        return set(filter(None, map(find_run_name, router.runs.deleted_run_ids if router.runs else ())))

    def apply_hub_deletions() -> None:
        for name in sorted(list_hub_deletions() - node.tasks.backlog.deleted_ids):
            # The disk is full. The next change repeats it.
            with contextlib.suppress(CoveyError):
                node.tasks.deleter.delete_run(Actor(node.id, USER_SEAT), name)

    async def delete_on_hub(task_ids: set[str]) -> bool:
        for name in sorted(set(filter(is_run_name, task_ids)) - list_hub_deletions()):
            from covey.hubclient.client import HubRefusal

            # A refusal means that the run is another user's, or another hub's.
            with contextlib.suppress(HubRefusal):
                if router.runs:
                    await router.runs.delete_run(name)
        return True

    router.on_hub_change.append(apply_hub_deletions)
    return DeletionFollower(node, "runs", delete_on_hub).run()
