"""Durable jobs and timers. A job is inserted in the transaction that causes it."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import sqlalchemy as sa
from msgspec import Struct

from covey.concurrency.backoff import compute_backoff
from covey.hub.conversions import HOUR, generate_id
from covey.hub.db.statements import PreparedQuery
from covey.hub.db.tables import Job, jobs
from covey.hub.db.transaction import Transaction

JobHandler = Callable[[Transaction, Job], None]

TIMER_QUEUE = "timers"
"""The queue of jobs that only use the database. Each kind of network job has its own queue."""
WEBHOOK_QUEUE = "webhooks"
LLM_QUEUE = "thinking"
HOUSEKEEPING_QUEUE = "housekeeping"
BLOB_SWEEP_QUEUE = "file_sweeps"
QUEUES = (TIMER_QUEUE, WEBHOOK_QUEUE, LLM_QUEUE, HOUSEKEEPING_QUEUE, BLOB_SWEEP_QUEUE)

log = logging.getLogger("covey.hub.core.jobs")

_SELECT_DUE = PreparedQuery(
    jobs.table.select()
    .where(jobs.c.queue == sa.bindparam("name"), jobs.c.due_at <= sa.bindparam("now"))
    .order_by(jobs.c.due_at)
    .limit(1)
    .with_for_update(skip_locked=True),
    locks=True,
)
_SELECT_NEXT_DUE_AT = PreparedQuery(
    sa.select(sa.func.min(jobs.c.due_at)).where(jobs.c.queue == sa.bindparam("name"))
)


class TimerTable(Struct, frozen=True):
    """The timers that a hub can run, by kind."""

    handlers: Mapping[str, JobHandler]
    intervals_ms: Mapping[str, int]
    """The period of each kind that recurs."""


def schedule_job(
    tx: Transaction, kind: str, subject: str, due_at: int, detail: Any = None, queue: str = TIMER_QUEUE
) -> None:
    jobs.insert_rows(tx, Job(generate_id("job"), queue, kind, subject, due_at, detail))
    tx.notifications[queue] = min(due_at, tx.notifications.get(queue, due_at))


def cancel_jobs(tx: Transaction, subject: str) -> None:
    """Delete the jobs of `subject`.

    Running jobs are skipped to avoid a deadlock, so a handler must check that its job still applies.
    """
    jobs.delete_unlocked(tx, "subject", subject)


def schedule_recurring_timers(tx: Transaction) -> None:
    for kind, interval_ms in tx.get_service(TimerTable).intervals_ms.items():
        jobs.insert_if_absent(tx, Job(kind, TIMER_QUEUE, kind, kind, tx.now + interval_ms))


def get_next_due_at(tx: Transaction, queue: str) -> int | None:
    due_at: int | None = tx.fetch_rows(_SELECT_NEXT_DUE_AT, name=queue)[0][0]
    return due_at


def lease_job(tx: Transaction, queue: str, lease_ms: int) -> Job | None:
    """Lease one due job of `queue`. It is due again after `lease_ms` unless it is finished first."""
    for job in jobs.select_rows(tx, _SELECT_DUE, {"name": queue, "now": tx.now}):
        jobs.update_row(tx, job, due_at=tx.now + lease_ms, attempts=job.attempts + 1)
        return job
    return None


def postpone_job(tx: Transaction, job: Job, delay_ms: int) -> None:
    jobs.update_row(tx, job, due_at=tx.now + delay_ms)
    tx.notifications[job.queue] = min(job.due_at, tx.notifications.get(job.queue, job.due_at))


def finish_job(tx: Transaction, job: Job) -> None:
    jobs.delete_rows(tx, jobs.c.id == job.id)


def run_next_timer(tx: Transaction) -> bool:
    """Run one due timer, and return False if there is none. A failed timer is retried with backoff and blocks
    no other.
    """
    job = lease_job(tx, TIMER_QUEUE, 0)
    if job is None:
        return False
    timers = tx.get_service(TimerTable)
    try:
        with tx.isolate_errors():
            timers.handlers[job.kind](tx, job)
    except Exception:
        log.exception("The job %s for %s failed", job.kind, job.subject)
        postpone_job(tx, job, round(1000 * compute_backoff(job.attempts + 1, 1, HOUR / 1000)))
    else:
        if job.id in timers.intervals_ms:
            postpone_job(tx, job, timers.intervals_ms[job.id])
        else:
            finish_job(tx, job)
    return True
