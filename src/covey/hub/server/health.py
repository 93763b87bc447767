"""The /ready and /metrics endpoints. Both respond while the database is down."""

import asyncio
import hmac
import time
from collections.abc import Awaitable, Iterable
from typing import Literal

import prometheus_client as prometheus
import sqlalchemy as sa
from msgspec import Struct
from prometheus_client.core import GaugeMetricFamily, Metric
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from covey.hub.admin.relay import NotificationRelay
from covey.hub.api.errors import with_error_handling
from covey.hub.api.metrics import Metrics
from covey.hub.api.responses import build_json_response
from covey.hub.core.hub import Hub
from covey.hub.core.jobs import QUEUES
from covey.hub.db.errors import SchemaMismatchError, StoreUnavailableError
from covey.hub.db.tables import facts, jobs
from covey.hub.db.transaction import Transaction
from covey.hub.db.write_probe import write_probe
from covey.hub.errors import ApiError
from covey.hub.identity.authentication import Credentials, authenticate_caller
from covey.web.security import DEFAULT_HEADERS

_CHECK_TIMEOUT_SECONDS = 2
# S3 charges for each request.
_BLOB_CHECK_INTERVAL_SECONDS = 10
_WRITE_CHECK_INTERVAL_SECONDS, _WRITE_RETRY_INTERVAL_SECONDS = 10, 1
_PROBE_BYTES = 16
# A failed write can leave disk space for a small one, so recovery is confirmed with a large one.
_RECOVERY_PROBE_BYTES = 2**20


class Readiness(Struct):
    """The response body of /ready."""

    status: Literal["ready", "degraded", "unavailable", "stopping"]
    checks: dict[str, bool]


class HealthEndpoints:
    """Serves readiness checks and Prometheus scrapes."""

    def __init__(self, hub: Hub, relay: NotificationRelay, metrics: Metrics) -> None:
        self._hub, self._relay, self._metrics = hub, relay, metrics
        self._database_check: asyncio.Task[bool] | None = None
        self._blob_check: asyncio.Task[bool] | None = None
        self._write_check: asyncio.Task[bool] | None = None
        self._blobs_checked_at = self._writes_checked_at = 0.0

    def build_routes(self) -> list[Route]:
        return [
            Route("/ready", self._handle_ready),
            Route("/metrics", with_error_handling(self._handle_metrics)),
        ]

    async def _handle_ready(self, _: Request) -> Response:
        """Only the database determines readiness: without the other services most routes work, on all
        processes alike.
        """
        checks = await self._run_checks()
        if self._hub.is_stopping or not (checks["database"] and checks["database_writes"]):
            return build_json_response(
                Readiness("stopping" if self._hub.is_stopping else "unavailable", checks), 503
            )
        return build_json_response(Readiness("ready" if all(checks.values()) else "degraded", checks))

    async def _run_checks(self) -> dict[str, bool]:
        """The endpoint is unauthenticated, so concurrent requests share one check."""
        hub = self._hub
        if self._database_check is None or self._database_check.done():
            self._database_check = asyncio.create_task(_is_reachable(self._probe_reads()))
        write_interval = (
            _WRITE_RETRY_INTERVAL_SECONDS if hub.database.has_write_failed else _WRITE_CHECK_INTERVAL_SECONDS
        )
        if self._write_check is None or (
            self._write_check.done() and time.monotonic() > self._writes_checked_at + write_interval
        ):
            self._write_check = asyncio.create_task(_is_reachable(self._probe_writes()))
            self._writes_checked_at = time.monotonic()
        is_stale = (
            hub.blob_store.is_failing
            or time.monotonic() > self._blobs_checked_at + _BLOB_CHECK_INTERVAL_SECONDS
        )
        if self._blob_check is None or (self._blob_check.done() and is_stale):
            self._blob_check = asyncio.create_task(
                _is_reachable(asyncio.to_thread(hub.blob_store.check_writable))
            )
            self._blobs_checked_at = time.monotonic()
        database_check, blob_check = self._database_check, self._blob_check
        await asyncio.wait([database_check], timeout=_CHECK_TIMEOUT_SECONDS)
        await asyncio.wait([blob_check, self._write_check], timeout=_CHECK_TIMEOUT_SECONDS / 10)
        return {
            "database": database_check.done() and database_check.result(),
            "database_writes": not hub.database.has_write_failed,
            "database_integrity": hub.database.integrity_error is None,
            "files": not hub.blob_store.is_failing,
            **self._relay.get_channel_status(),
        }

    async def _probe_reads(self) -> None:
        database = self._hub.database
        await self._hub.run_transaction_async(lambda tx: facts.require_row(tx, "hub_id"), write=False)
        if isinstance(database.integrity_error, SchemaMismatchError) and (
            mismatch := await asyncio.to_thread(database.check_schema)
        ):
            raise mismatch

    async def _probe_writes(self) -> None:
        """A failure is recorded in `has_write_failed`, as it is for any other write."""
        hub = self._hub
        if hub.database.has_write_failed:
            await hub.run_transaction_async(lambda tx: write_probe(tx, _RECOVERY_PROBE_BYTES))
            hub.database.has_write_failed = False
        await hub.run_transaction_async(lambda tx: write_probe(tx, _PROBE_BYTES))

    async def _handle_metrics(self, request: Request) -> Response:
        await self._authorize_scrape(request.headers.get("authorization", "").partition(" ")[2].strip())
        checks = await self._run_checks()
        try:
            queues = (
                await self._hub.run_transaction_async(_read_queue_backlogs, write=False)
                if checks["database"]
                else []
            )
        except StoreUnavailableError:
            queues = []
        collector = _StaticCollector(
            _build_gauge(
                "covey_up", "Whether this process can reach the service.", "service", checks.items()
            ),
            _build_gauge(
                "covey_jobs_due",
                "The number of jobs that are due.",
                "queue",
                [(name, count) for name, count, _ in queues],
            ),
            _build_gauge(
                "covey_jobs_late_seconds",
                "How long the oldest due job has waited.",
                "queue",
                [(name, seconds) for name, _, seconds in queues],
            ),
            GaugeMetricFamily(
                "covey_peers", "The number of other live hub processes.", len(self._relay.get_peer_ids())
            ),
            GaugeMetricFamily(
                "covey_waiters",
                "Open streams, polls and job queues.",
                sum(map(len, self._hub.notifier.waiters.values())),
            ),
        )
        text = prometheus.generate_latest(self._metrics.registry) + prometheus.generate_latest(collector)
        return Response(text, headers=DEFAULT_HEADERS | {"content-type": prometheus.CONTENT_TYPE_PLAIN_0_0_4})

    async def _authorize_scrape(self, bearer: str) -> None:
        metrics_token = self._hub.settings.hub_metrics_token
        if metrics_token and hmac.compare_digest(metrics_token.encode(), bearer.encode()):
            return
        if not (
            await self._hub.run_transaction_async(
                lambda tx: authenticate_caller(tx, Credentials(bearer)), write=False
            )
        ).is_admin:
            hint = "Send the hub_metrics_token setting, or an admin's token."
            raise ApiError(
                403, "admin_required", "/metrics requires the metrics token or an admin's token.", hint
            )


async def _is_reachable(probe: Awaitable[object]) -> bool:
    try:
        await probe
    except StoreUnavailableError:
        return False
    return True


class _StaticCollector:
    def __init__(self, *metrics: Metric) -> None:
        self._metrics = metrics

    def collect(self) -> Iterable[Metric]:
        return self._metrics


def _build_gauge(name: str, description: str, label: str, values: Iterable[tuple[str, float]]) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=[label])
    for key, value in values:
        gauge.add_metric([key], float(value))
    return gauge


def _read_queue_backlogs(tx: Transaction) -> list[tuple[str, int, float]]:
    """Return each queue's name, its number of due jobs, and the seconds by which the oldest is overdue."""
    backlogs = []
    for queue in QUEUES:
        count, oldest_due_at = tx.connection.execute(
            sa.select(sa.func.count(), sa.func.min(jobs.c.due_at)).where(
                jobs.c.queue == queue, jobs.c.due_at <= tx.now
            )
        ).one()
        backlogs.append((queue, count, (tx.now - (oldest_due_at or tx.now)) / 1000))
    return backlogs
