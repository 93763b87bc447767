"""The publisher's client: encrypts and uploads a job, sends its keys to a runner, and verifies results."""

import asyncio
import contextlib
import json
import os
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from nacl.public import PrivateKey

from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.hubclient import sealed as api
from covey.hubclient.client import HubClient, HubRefusal
from covey.sealed import identity, manifest
from covey.sealed.cipher import KEY_BYTES, IntegrityError, JobKeys, encrypt_bytes
from covey.sealed.job_store import Job, JobStore
from covey.sealed.retry import call_with_retry
from covey.sealed.runner import Runner
from covey.sealed.sandbox import Limits, RunReport, Sandbox

NESTING_ERROR_MESSAGE = "The result is nested too deeply."
_MAX_CONCURRENT_UPLOADS = 2
_POLL_TIMEOUT_MS = 1000
_LOCAL_RUNNER_LIMITS = Limits(max_concurrency=min(os.cpu_count() or 1, api.MAX_CONCURRENT_RUNS))


class Outcome(Struct, frozen=True):
    """The `result` or `error` of one file. `log` is what the tool wrote to `console`."""

    file: str
    result: Any = None
    error: str | None = None
    log: str = ""


class EncryptedBlob(Struct, frozen=True):
    """One named, encrypted input."""

    name: str
    ciphertext: bytes
    key: bytes | None = None
    """The blob's own key, or None if it is encrypted with the job's data key."""


class JobObserver:
    """Callbacks for `Publisher.finish`. The defaults do nothing."""

    def on_progress(self, stage: str, done_count: int, total: int) -> None:
        """Report that `done_count` of `total` files have finished `stage`: "uploading" or "running"."""

    def on_outcome(self, outcome: Outcome, ciphertext: bytes) -> None:
        """Receive each file's verified `outcome` and its `ciphertext`, in input order."""


class Publisher:
    """Submits sealed jobs to a hub and collects their results."""

    def __init__(
        self,
        hub: HubClient,
        state_directory: StateDirectory | None = None,
        limits: Limits = _LOCAL_RUNNER_LIMITS,
        worker_timeout: float = 3,
    ) -> None:
        """Create a publisher that keeps its key and unfinished jobs in `state_directory`.

        `limits` apply to the local runner, which is used when a job names no runner. After `worker_timeout`
        seconds without a result, the publisher triggers the remaining blobs itself.
        """
        state_directory = state_directory or StateDirectory.from_environment()
        self._hub, self._limits, self._worker_timeout = hub, limits, worker_timeout
        self._sealed_directory, self._signing_key = (
            identity.ensure_sealed_directory(state_directory),
            identity.load_publisher_key(state_directory),
        )
        self.job_store = JobStore(state_directory)

    async def run(
        self, tool: str, inputs: Mapping[str, bytes | Path], runner: str | None = None
    ) -> list[Outcome]:
        """Run `tool`, JavaScript that defines `run(input)`, on each of `inputs`.

        `runner` is a runner's fingerprint, or None to run the tool locally.
        """
        job, collector = await self.submit(tool, list(inputs.items()), runner), _OutcomeCollector()
        await self.finish(job, collector)
        return collector.outcomes

    async def submit(
        self, tool: str, inputs: Sequence[tuple[str, bytes | Path]], runner: str | None = None
    ) -> Job:
        """Encrypt `tool` and `inputs`, and create a job for `finish`. Nothing is uploaded or charged yet."""
        _validate_file_count(len(inputs))
        for name, source in inputs:
            _validate_file_size(name, source.stat().st_size if isinstance(source, Path) else len(source))
        keys = JobKeys.from_master_key(master_key := os.urandom(KEY_BYTES))
        blobs = (
            EncryptedBlob(
                name, encrypt_bytes(keys.data, source.read_bytes() if isinstance(source, Path) else source)
            )
            for name, source in inputs
        )
        return await self.submit_encrypted(
            master_key, encrypt_bytes(keys.logic, tool.encode()), blobs, runner
        )

    async def submit_encrypted(
        self,
        master_key: bytes,
        tool: bytes,
        blobs: Iterable[EncryptedBlob],
        runner: str | None = None,
        task_id: str | None = None,
    ) -> Job:
        """Create a job from a `tool` and `blobs` that another program encrypted.

        `task_id` identifies a job that the program has already created at the hub.
        """
        if len(tool) > api.MAX_TOOL_BYTES + api.CIPHER_OVERHEAD_BYTES:
            raise CoveyError("The tool is larger than 1 MiB.", code="tool_too_large")
        runner = None if runner is None else identity.parse_fingerprint(runner)
        if runner:
            await self._find_runner(runner)
        with self.job_store.create_draft() as draft:
            names, hashes = [], []
            blob_keys: dict[str, bytes] = {}
            for blob in blobs:
                _validate_file_size(blob.name, len(blob.ciphertext) - api.CIPHER_OVERHEAD_BYTES)
                names.append(blob.name)
                hashes.append(draft.add_ciphertext(blob.ciphertext))
                blob_keys |= {hashes[-1]: blob.key} if blob.key else {}
            _validate_file_count(len(names))
            if task_id is None:
                request = api.NewJob("Sealed job")
                task_id = (await self._hub.call("POST /a2a/privacy/submit", request, api.JobCreated)).task_id
            job_manifest = api.Manifest(task_id, draft.add_ciphertext(tool), hashes)
            job = Job(self._hub.url, job_manifest, names, master_key, blob_keys, runner)
            self.job_store.save_job(job, draft)
        return job

    async def finish(self, job: Job, observer: JobObserver) -> None:
        """Resume `job`, report every outcome to `observer`, and then delete the job's key."""
        with self.job_store.lock_job(job.task_id):
            status = await call_with_retry(self._hub, f"GET status/{job.task_id}", None, api.JobStatus)
            if status.status == "created":
                await self._upload_job(job, observer)
            if status.status in ("completed", "failed"):
                failure = await self._collect_results(job, observer, worker_timeout=None)
            else:
                async with self._acquire_runner(job) as runner:
                    worker_count = await self._send_keys(job, runner)
                    failure = await self._collect_results(
                        job, observer, self._worker_timeout if worker_count else 0
                    )
        self.job_store.delete_job(job.task_id)
        if failure:
            raise JobFailedError(f"The job failed. {failure}")

    async def cancel_job(self, job: Job) -> None:
        """Cancel `job`, which refunds the unspent part of its price, and delete its key."""
        with self.job_store.lock_job(job.task_id):
            try:
                await self._hub.cancel(job.task_id)
            except HubRefusal as error:
                # That code means that the job has already ended.
                if error.code != "wrong_bounty_state":
                    raise
        self.job_store.delete_job(job.task_id)

    async def _find_runner(self, fingerprint: str) -> api.RunnerView:
        """Return the online runner whose key hashes to `fingerprint`. The listed one is not trusted."""
        online_runners = (await call_with_retry(self._hub, "GET runners", None, api.Runners)).runners
        for runner in online_runners:
            if api.compute_sha256(runner.public_key) == fingerprint:
                return runner
        if any(runner.fingerprint == fingerprint for runner in online_runners):
            raise IntegrityError(
                "The hub offered another key under that runner's fingerprint. No key was sent."
            )
        raise CoveyError(
            f"No runner {fingerprint} is online at this hub.",
            code="runner_offline",
            hint="Start `covey sealed runner` there.",
        )

    @contextlib.asynccontextmanager
    async def _acquire_runner(self, job: Job) -> AsyncIterator[api.RunnerView]:
        if job.runner:
            yield await self._find_runner(job.runner)
            return
        key = PrivateKey.generate()
        async with Sandbox(self._sealed_directory, self._limits) as sandbox:
            runner = Runner(
                self._hub, key, [identity.compute_fingerprint(self._signing_key)], sandbox, listed=False
            )
            await runner.register_key()
            async with _run_in_background(runner.serve_forever):
                yield api.RunnerView(runner.fingerprint, bytes(key.public_key), runner.fingerprint)

    async def _upload_job(self, job: Job, observer: JobObserver) -> None:
        spool, total = self.job_store.get_spool(job.task_id), len(job.names)
        uploaded_hashes = {
            blob.hash
            for blob in (await call_with_retry(self._hub, f"GET blobs/{job.task_id}", None, api.Blobs)).blobs
        }
        missing_hashes = [digest for digest in job.manifest.blob_hashes if digest not in uploaded_hashes]
        done_count = total - len(missing_hashes)

        async def send_blobs() -> None:
            nonlocal done_count
            while missing_hashes:
                batch: list[bytes] = []
                while missing_hashes and api.has_batch_capacity(batch):
                    batch.append(spool.read_ciphertext(missing_hashes.pop()))
                await call_with_retry(self._hub, "POST blobs", api.BatchUpload(job.task_id, batch), api.Blobs)
                observer.on_progress("uploading", done_count := done_count + len(batch), total)

        logic_key = api.compute_sha256(JobKeys.from_master_key(job.master_key).logic)
        tool = api.ToolUpload(job.task_id, spool.read_ciphertext(job.manifest.tool_hash), logic_key)
        await call_with_retry(self._hub, "POST tool/register", tool, api.ToolRegistered)
        async with _unwrap_exception_group(), asyncio.TaskGroup() as group:
            for _ in range(_MAX_CONCURRENT_UPLOADS):
                group.create_task(send_blobs())

    async def _send_keys(self, job: Job, runner: api.RunnerView) -> int:
        manifest_bytes, keys = msgspec.json.encode(job.manifest), JobKeys.from_master_key(job.master_key)
        sealed_keys = manifest.seal_keys(
            self._signing_key, runner.public_key, manifest_bytes, keys, job.blob_keys
        )
        request = api.HandOver(job.task_id, runner.runner_id, sealed_keys, manifest_bytes)
        return (await call_with_retry(self._hub, "POST keys", request, api.Dispatched)).workers

    async def _collect_results(
        self, job: Job, observer: JobObserver, worker_timeout: float | None
    ) -> str | None:
        """Report each result to `observer`. Return the failure reason, or None on success.

        Trigger the remaining blobs after `worker_timeout` seconds without a result.
        """
        keys, manifest_hash = (
            JobKeys.from_master_key(job.master_key),
            api.compute_sha256(msgspec.json.encode(job.manifest)),
        )
        position, total, done_count, last_progress_at = 0, len(job.names), 0, time.monotonic()
        while position < total:
            if worker_timeout is not None and time.monotonic() >= last_progress_at + worker_timeout:
                worker_timeout = None
                # A rejection means that the job has failed. The next reply gives the reason.
                with contextlib.suppress(HubRefusal):
                    await call_with_retry(
                        self._hub, "POST subtask/execute", api.ExecuteAll(job.task_id, 0), api.Triggered
                    )
            request = api.ResultsWanted(job.task_id, position, _POLL_TIMEOUT_MS)
            reply = await call_with_retry(self._hub, f"GET chunks/{job.task_id}", request, api.Results)
            for ciphertext in reply.results_base64[: total - position]:
                name = job.names[position]
                try:
                    report = manifest.decrypt_result(keys, manifest_hash, position, ciphertext)
                except IntegrityError as error:
                    raise IntegrityError(f"The hub's result for {name} was rejected. {error}") from None
                observer.on_outcome(_build_outcome(name, report), ciphertext)
                position += 1
            if not reply.results_base64 and reply.job.status == "failed":
                return reply.job.reason or "The hub gave no reason."
            if not reply.results_base64 and reply.job.status == "completed":
                raise IntegrityError(
                    f"The hub reports the job as completed, but has no result for {job.names[position]}."
                )
            if reply.job.done > done_count:
                done_count, last_progress_at = reply.job.done, time.monotonic()
            observer.on_progress("running", done_count, total)
        return None


class JobFailedError(CoveyError):
    """The job failed at the hub and cannot be resumed."""

    code = "job_failed"


class _OutcomeCollector(JobObserver):
    def __init__(self) -> None:
        self.outcomes: list[Outcome] = []

    def on_outcome(self, outcome: Outcome, ciphertext: bytes) -> None:
        self.outcomes.append(outcome)


def _build_outcome(name: str, report: RunReport) -> Outcome:
    if report.error or not report.result:
        return Outcome(name, error=report.error or "The tool failed, and gave no reason.", log=report.log)
    try:
        return Outcome(name, json.loads(report.result), log=report.log)
    except RecursionError:
        return Outcome(name, error=NESTING_ERROR_MESSAGE, log=report.log)


def _validate_file_count(count: int) -> None:
    if not 1 <= count <= api.MAX_BLOBS:
        raise CoveyError(
            f"A job takes from 1 to {api.MAX_BLOBS:,} files, not {count:,}.", code="invalid_file_count"
        )


def _validate_file_size(name: str, size: int) -> None:
    if size > api.MAX_BLOB_BYTES:
        raise CoveyError(f"{name} is larger than 16 MiB.", code="file_too_large", hint="Split it.")


@contextlib.asynccontextmanager
async def _unwrap_exception_group() -> AsyncIterator[None]:
    try:
        yield
    except ExceptionGroup as exception_group:
        raise exception_group.exceptions[0] from None


@contextlib.asynccontextmanager
async def _run_in_background(
    coroutine_function: Callable[[], Coroutine[None, None, None]],
) -> AsyncIterator[None]:
    """Run `coroutine_function` for the duration of the block. Its exception also fails the block."""
    async with _unwrap_exception_group(), asyncio.TaskGroup() as group:
        background_task = group.create_task(coroutine_function())
        yield
        background_task.cancel()
