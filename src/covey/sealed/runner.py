"""The runner: it fetches triggered blobs from a hub, decrypts them, runs the tool and encrypts the result."""

import asyncio
import logging
import time
from collections.abc import Container

from nacl.public import PrivateKey

from covey.hubclient import sealed as api
from covey.hubclient.client import HubClient, HubRefusal, HubUnreachable, segment
from covey.hubclient.fields import Status
from covey.sealed.cipher import IntegrityError
from covey.sealed.identity import compute_fingerprint
from covey.sealed.manifest import UntrustedJobError, VerifiedJob
from covey.sealed.retry import call_with_retry
from covey.sealed.sandbox import RunReport, Sandbox

log = logging.getLogger("covey.sealed")

_POLL_TIMEOUT_MS = 10_000
_REGISTER_INTERVAL_SECONDS = 45
_RETRY_DELAY_SECONDS = 1
_LINGER_SECONDS = 0.1
# Prefetch before the queue is empty, so that no child process waits for the network.
_LOW_WATERMARK_ORDERS, _LOW_WATERMARK_BYTES = 40, 2**25


class Runner:
    """Runs the jobs of the publishers whose fingerprints are in `allowed_publishers`."""

    def __init__(
        self,
        hub: HubClient,
        key: PrivateKey,
        allowed_publishers: Container[str],
        sandbox: Sandbox,
        *,
        listed: bool,
    ) -> None:
        self.fingerprint = compute_fingerprint(key)
        self._hub, self._key, self._allowed_publishers, self._sandbox = hub, key, allowed_publishers, sandbox
        self._registration = api.RunnerKey(bytes(key.public_key), listed)
        self._jobs: dict[str, VerifiedJob] = {}
        self._orders_by_task: dict[asyncio.Task[None], api.Order] = {}
        # Maps a blob id to its job id and encrypted result.
        self._outbox: dict[str, tuple[str, bytes]] = {}
        self._send_lock = asyncio.Lock()
        self._registered_at = -float("inf")

    async def register_key(self) -> None:
        await call_with_retry(self._hub, "POST runner/register", self._registration, api.RunnerView)
        self._registered_at = time.monotonic()

    async def serve_forever(self) -> None:
        """Process orders until cancelled, or until the hub rejects the runner's credentials."""
        try:
            while True:
                try:
                    await self._poll_orders()
                except HubUnreachable as error:
                    log.warning("%s Retrying.", error)
        finally:
            for task in self._orders_by_task:
                task.cancel()
            await asyncio.gather(*self._orders_by_task, return_exceptions=True)
            self._jobs.clear()

    async def _poll_orders(self) -> None:
        if time.monotonic() > self._registered_at + _REGISTER_INTERVAL_SECONDS:
            await self.register_key()
        deadline = time.monotonic() + _POLL_TIMEOUT_MS / 1000
        while self._is_above_watermark() and (remaining_seconds := deadline - time.monotonic()) > 0:
            await asyncio.wait(
                self._get_unfinished_orders(), timeout=remaining_seconds, return_when=asyncio.FIRST_COMPLETED
            )
        for task in [task for task in self._orders_by_task if task.done()]:
            del self._orders_by_task[task]
            if not task.cancelled():
                task.result()
        busy_blob_ids = [order.blob_id for order in self._orders_by_task.values()]
        capacity = 0 if self._is_above_watermark() else api.MAX_BATCH - len(busy_blob_ids)
        poll = api.RunnerPoll(
            self.fingerprint, busy_blob_ids, list(self._jobs), capacity, _POLL_TIMEOUT_MS if capacity else 0
        )
        reply = await call_with_retry(self._hub, "POST runner/poll", poll, api.Orders)
        for task_id in reply.ended:
            self._discard_job(task_id)
        rejected_job_ids = set()
        for order in reply.orders[:capacity]:
            if job := order.task_id not in rejected_job_ids and await self._load_job(order.task_id):
                self._orders_by_task[asyncio.create_task(self._execute_order(job, order))] = order
            else:
                rejected_job_ids.add(order.task_id)

    def _get_unfinished_orders(self) -> dict[asyncio.Task[None], api.Order]:
        return {task: order for task, order in self._orders_by_task.items() if not task.done()}

    def _is_above_watermark(self) -> bool:
        sizes = [len(order.data_base64) for order in self._get_unfinished_orders().values()]
        exceeds_byte_limit = (
            len(sizes) > self._sandbox.limits.max_concurrency and sum(sizes) > _LOW_WATERMARK_BYTES
        )
        return len(sizes) > _LOW_WATERMARK_ORDERS or exceeds_byte_limit

    def _discard_job(self, task_id: str) -> None:
        if self._jobs.pop(task_id, None):
            log.info("Job %a ended, and its keys were discarded.", task_id)
        for task, order in self._orders_by_task.items():
            if order.task_id == task_id:
                task.cancel()

    async def _load_job(self, task_id: str) -> VerifiedJob | None:
        if task_id not in self._jobs:
            try:
                job_inputs = await call_with_retry(
                    self._hub, f"GET runner/job/{segment(task_id)}", None, api.Consignment
                )
                self._jobs[task_id] = VerifiedJob(self._key, self._allowed_publishers, task_id, job_inputs)
                log.info("Job %a started.", task_id)
            # The job has just ended or been reassigned to another runner.
            except HubRefusal:
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
            except UntrustedJobError as error:
                log.warning("Job %a failed verification. %s", task_id, error)
                await self._send_report("POST runner/refuse", api.JobRefused(task_id, error.objection))
        return self._jobs.get(task_id)

    async def _execute_order(self, job: VerifiedJob, order: api.Order) -> None:
        try:
            report = await self._sandbox.run_tool(
                job.tool, job.decrypt_blob(order.position, order.data_base64)
            )
        except IntegrityError as error:
            report = RunReport(error=f"The runner rejected the blob. {error}")
        self._outbox[order.blob_id] = order.task_id, job.encrypt_result(order.position, report)
        try:
            async with self._send_lock:
                while order.blob_id in self._outbox:
                    await self._send_result_batch(order.task_id)
        finally:
            self._outbox.pop(order.blob_id, None)

    async def _send_result_batch(self, task_id: str) -> None:
        """Send the queued results of `task_id` together, because a request costs more than a short run."""
        if len(self._outbox) < len(self._get_unfinished_orders()):
            await asyncio.sleep(_LINGER_SECONDS)
        batch: dict[str, bytes] = {}
        for blob_id, (job_id, _) in list(self._outbox.items()):
            if job_id == task_id and api.has_batch_capacity(list(batch.values())):
                batch[blob_id] = self._outbox.pop(blob_id)[1]
        results = [api.SealedResult(blob_id, data) for blob_id, data in batch.items()]
        await self._send_report("POST runner/result", api.Delivery(task_id, results))

    async def _send_report(self, route: str, request: api.Delivery | api.JobRefused) -> None:
        """Send `request` and log any failure. The hub reissues an order whose report is lost."""
        try:
            await call_with_retry(self._hub, route, request, Status)
        except (HubRefusal, HubUnreachable) as error:
            log.warning("The hub did not accept a report on job %a: %a", request.task_id, str(error))
            await asyncio.sleep(_RETRY_DELAY_SECONDS)
