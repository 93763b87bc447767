"""Runs jobs when they are due."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NoReturn

from covey.config.node_settings import NodeSettings
from covey.config.settings import load_settings
from covey.hub.admin import retention, run_deletion
from covey.hub.conversions import MINUTE
from covey.hub.core import embeddings, jobs, webhooks
from covey.hub.core.hub import Hub
from covey.hub.db.errors import StoreUnavailableError
from covey.hub.db.tables import Job
from covey.hub.llm.executor import LEASE_MS, LlmExecutor

log = logging.getLogger("covey.hub.core.jobs")


# Maximum start delay of a job that sends no notification, such as one scheduled by a CLI command.
_MAX_SLEEP_SECONDS = 5
_WEBHOOK_CONCURRENCY = 10
_LLM_CONCURRENCY = 5


async def run_jobs(hub: Hub) -> None:
    embeddings.load_in_background(
        hub.settings.hub_embeddings,
        Path(hub.state_directory.get_path("hub", "models")),
        allow_download=load_settings(hub.state_directory, NodeSettings).network == "internet",
    )
    async with (
        webhooks.WebhookSender(hub) as sender,
        LlmExecutor(hub) as executor,
        asyncio.TaskGroup() as group,
    ):
        group.create_task(
            _poll_queue(hub, jobs.TIMER_QUEUE, lambda: hub.run_transaction_async(jobs.run_next_timer))
        )
        group.create_task(
            run_network_queue(
                hub,
                jobs.WEBHOOK_QUEUE,
                sender.deliver_event,
                _WEBHOOK_CONCURRENCY,
                MINUTE,
                webhooks.TIMEOUT_SECONDS + 1,
            )
        )
        group.create_task(
            run_network_queue(
                hub,
                jobs.BLOB_SWEEP_QUEUE,
                lambda job: (
                    run_deletion.erase_blobs(hub, job)
                    if job.kind == run_deletion.JOB_KIND
                    else retention.sweep_blobs(hub)
                ),
                1,
                retention.SWEEP_INTERVAL_MS,
            )
        )
        for queue, concurrency in (
            (jobs.LLM_QUEUE, _LLM_CONCURRENCY),
            (jobs.HOUSEKEEPING_QUEUE, 1),
        ):
            group.create_task(run_network_queue(hub, queue, executor.run_job, concurrency, LEASE_MS))


async def run_network_queue(
    hub: Hub,
    queue: str,
    handler: Callable[[Job], Awaitable[None]],
    concurrency: int,
    lease_ms: int,
    grace_seconds: float = 0,
) -> None:
    """Run the jobs of `queue`, which do network I/O, outside any transaction.

    `handler` finishes or postpones its job. If it raises or the process dies, the job is due again after
    `lease_ms`. At shutdown, running jobs get `grace_seconds` to finish.
    """
    semaphore, running_tasks = asyncio.Semaphore(concurrency), set[asyncio.Task[None]]()

    async def handle_job(job: Job) -> None:
        try:
            await handler(job)
        except Exception:
            log.exception("The job %s for %s failed", job.kind, job.subject, extra={"action": "job_failed"})
        finally:
            semaphore.release()

    async def start_next_job() -> bool:
        async with semaphore:
            job = await hub.run_transaction_async(lambda tx: jobs.lease_job(tx, queue, lease_ms))
        if job:
            await semaphore.acquire()
            running_tasks.add(task := asyncio.create_task(handle_job(job)))
            task.add_done_callback(running_tasks.discard)
        return job is not None

    try:
        await _poll_queue(hub, queue, start_next_job)
    finally:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*running_tasks, return_exceptions=True), grace_seconds)


async def _poll_queue(hub: Hub, queue: str, start_next_job: Callable[[], Awaitable[bool]]) -> NoReturn:
    with hub.notifier.subscribe_topic(queue) as waiter:
        while True:
            waiter.deadline_ms = math.inf
            try:
                due_at = await hub.run_transaction_async(
                    lambda tx: jobs.get_next_due_at(tx, queue), write=False
                )
                if due_at is not None and due_at <= hub.clock() and await start_next_job():
                    continue
            except StoreUnavailableError as outage:
                log.error("%s", outage, extra={"action": "outage", "store": outage.store})
                due_at = None
            except Exception:
                log.exception("Cannot read the %s queue", queue)
                due_at = None
            delay_seconds = min(
                _MAX_SLEEP_SECONDS, math.inf if due_at is None else (due_at - hub.clock()) / 1000
            )
            waiter.deadline_ms = hub.clock() + delay_seconds * 1000
            await waiter.wait(max(delay_seconds, 0.01))
