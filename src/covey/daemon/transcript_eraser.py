"""Erases the transcripts of deleted tasks from this machine."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from covey.daemon.context import ServiceContext
from covey.daemon.deletion_follower import DeletionFollower
from covey.protocol.run_names import find_run_name
from covey.protocol.usage import USAGE_PREFIX


def start_transcript_eraser(context: ServiceContext) -> Coroutine[Any, Any, None]:
    async def erase_transcripts(task_ids: set[str]) -> bool:
        from covey.worker.transcript.store import TranscriptStore

        # A transcript's name is a hash, so the ids of a run's steps come from their usage records.
        keys = context.node.state.replica.list_keys(USAGE_PREFIX + "task_")
        step_ids = (key.removeprefix(USAGE_PREFIX).partition("/")[0] for key in keys)
        task_ids = task_ids | {step_id for step_id in step_ids if find_run_name(step_id) in task_ids}
        # Finding the prompts that quote a task reads every transcript.
        await asyncio.to_thread(TranscriptStore(context.state_directory).erase_tasks, task_ids)
        return True

    return DeletionFollower(context.node, "transcripts", erase_transcripts).run()
