"""Runs `covey merge` for the pages, once at a time in each clone, and keeps its last report."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from covey.errors import CoveyError
from covey.merge_queue.report import MergeReport

if TYPE_CHECKING:
    from covey.daemon.ui.page_context import PageContext

MERGE_OPTIONS = {"merge": [], "squash": ["--squash"], "pull_request": ["--pr"]}


class MergeJob(msgspec.Struct):
    """It is running until it has a `finished_at`, and then has a `report` or an `error_message`."""

    started_at: int
    task_ids: Sequence[str]
    finished_at: int = 0
    report: MergeReport | None = None
    error_message: str = ""


class MergeJobs:
    """A check can take minutes, so a job outlives the request that started it."""

    def __init__(self) -> None:
        self.latest: dict[str, MergeJob] = {}
        """By the clone's directory."""
        self._tasks: set[asyncio.Task[None]] = set()

    def start_job(
        self, context: PageContext, directory: str, task_ids: Sequence[str] = (), options: Sequence[str] = ()
    ) -> None:
        if directory in self.latest and not self.latest[directory].finished_at:
            hint = "Wait for it to end."
            raise CoveyError("A merge is running in that repository.", code="merge_running", hint=hint)
        self.latest[directory] = job = MergeJob(context.node.now(), task_ids)
        self._tasks.add(task := asyncio.create_task(_run_job(context, directory, job, options)))
        task.add_done_callback(self._tasks.discard)
        context.changes.notify_all()


async def _run_job(context: PageContext, directory: str, job: MergeJob, options: Sequence[str]) -> None:
    try:
        output = await context.run_command(directory, "merge", "--json", *options, "--", *job.task_ids)
        job.report = msgspec.json.decode(output, type=MergeReport)
    except (CoveyError, msgspec.DecodeError) as error:
        job.error_message = str(error)
    finally:
        job.finished_at = context.node.now()
        context.changes.notify_all()
