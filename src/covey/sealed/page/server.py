"""Serves the page on loopback, and submits the jobs that it encrypts to the hub."""

import asyncio
import contextlib
import hmac
import secrets
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import resources
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.hubclient.client import HubClient
from covey.sealed.cipher import KEY_BYTES
from covey.sealed.client import EncryptedBlob, JobFailedError, JobObserver, Outcome, Publisher
from covey.sealed.job_store import Job

MAX_REQUEST_BYTES = 2**28
_MAX_KEPT_JOBS = 5
_UNKNOWN_JOB_MESSAGE = (
    "That job cannot be resumed here. Choose the files again, or look for it with `covey sealed jobs`."
)
_STATIC_FILES = {
    "/": ("index.html", "text/html"),
    "/page.css": ("page.css", "text/css"),
    "/page.js": ("page.js", "text/javascript"),
    "/cipher.js": ("cipher.js", "text/javascript"),
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; img-src data:; frame-ancestors 'none'; form-action 'none'; base-uri 'none'"
)


class _ResumeRequest(Struct):
    run_id: Annotated[str, Meta(max_length=100)]
    """Chosen by the page, so that it can resume a job whose id it has not received."""


class _RunRequest(_ResumeRequest):
    master_key: Annotated[bytes, Meta(min_length=KEY_BYTES, max_length=KEY_BYTES)]
    """Never sent to the hub. This process encrypts the derived keys to the runner."""
    tool: bytes
    blobs: list[EncryptedBlob]


class _PageJob:
    """A job that a page started. It keeps the outcomes, since a finished job is deleted from the store."""

    def __init__(self, master_key: bytes) -> None:
        self.master_key = master_key
        self.job: Job | None = None
        self.outcome_events: list[dict[str, object]] = []
        self.final_event: dict[str, object] | None = None
        self.lock = threading.Lock()
        """Held by the connection that runs the job, until its next write fails."""


class PageServer(ThreadingHTTPServer):
    """The page's HTTP server. `url` contains a secret, because requests spend the publisher's credits."""

    def __init__(
        self,
        connect: Callable[[], HubClient],
        state_directory: StateDirectory,
        runner: str | None,
        port: int = 0,
    ) -> None:
        super().__init__(("127.0.0.1", port), _PageHandler)
        self.connect, self.state_directory, self.runner = connect, state_directory, runner
        self.host, self.secret = f"127.0.0.1:{self.server_port}", secrets.token_urlsafe(32)
        self.url = f"http://{self.host}/#{self.secret}"
        self.jobs: dict[str, _PageJob] = {}
        """The latest jobs by `run_id`, oldest first."""


class _PageHandler(BaseHTTPRequestHandler, JobObserver):
    server: PageServer
    _page_job: _PageJob

    def do_GET(self) -> None:
        if self.headers["host"] != self.server.host or self.path not in _STATIC_FILES:
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        name, media_type = _STATIC_FILES[self.path]
        self._send_headers(media_type)
        self.wfile.write(resources.files("covey.sealed.page").joinpath(name).read_bytes())

    def do_POST(self) -> None:
        authorization, length = self.headers.get("authorization", ""), self.headers.get("content-length", "")
        if not hmac.compare_digest(authorization.encode(), f"Bearer {self.server.secret}".encode()):
            self.send_error(HTTPStatus.FORBIDDEN)
        elif not length.isdecimal() or int(length) > MAX_REQUEST_BYTES:
            self.send_error(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        else:
            body = self.rfile.read(int(length))
            self._send_headers("application/jsonl")
            # The browser closed the page.
            with contextlib.suppress(ConnectionError):
                self._serve_job(body)

    def on_progress(self, stage: str, done_count: int, total: int) -> None:
        self._write_event(stage=stage, done=done_count, total=total)

    def on_outcome(self, outcome: Outcome, ciphertext: bytes) -> None:
        self._page_job.outcome_events.append({"file": outcome.file, "ciphertext": ciphertext})
        self._write_event(**self._page_job.outcome_events[-1])

    def log_message(self, *_: object) -> None:
        pass

    def _serve_job(self, body: bytes) -> None:
        """Start the job in `body` or, at /resume, report an earlier one from its beginning."""
        jobs = self.server.jobs
        try:
            request = msgspec.json.decode(
                body, type=_ResumeRequest if self.path == "/resume" else _RunRequest
            )
        except msgspec.DecodeError as error:
            self._write_event(failure=str(error), ended=True)
            return
        if isinstance(request, _RunRequest):
            jobs[request.run_id] = _PageJob(request.master_key)
            for run_id in list(jobs)[:-_MAX_KEPT_JOBS]:
                jobs.pop(run_id, None)
        self._page_job = page_job = jobs.get(request.run_id) or _PageJob(b"")
        with page_job.lock:
            if not (page_job.job or isinstance(request, _RunRequest)):
                self._write_event(failure=_UNKNOWN_JOB_MESSAGE, ended=True)
                return
            if page_job.job:
                self._write_event(job=page_job.job.task_id, master_key=page_job.master_key)
            for event in page_job.outcome_events if page_job.final_event else ():
                self._write_event(**event)
            self._write_event(**page_job.final_event or asyncio.run(self._run_job(page_job, request)))

    async def _run_job(self, page_job: _PageJob, request: _ResumeRequest) -> dict[str, object]:
        """Return the event that ends the response."""
        try:
            async with self.server.connect() as hub:
                publisher = Publisher(hub, self.server.state_directory)
                if isinstance(request, _RunRequest):
                    page_job.job = await publisher.submit_encrypted(
                        request.master_key, request.tool, request.blobs, self.server.runner
                    )
                    self._write_event(job=page_job.job.task_id)
                assert page_job.job
                page_job.outcome_events = []
                await publisher.finish(page_job.job, self)
        except JobFailedError as error:
            page_job.final_event = {"failure": str(error), "ended": True}
        except CoveyError as error:
            return {"failure": str(error), "ended": False}
        else:
            page_job.final_event = {"finished": True}
        return page_job.final_event

    def _send_headers(self, media_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("content-type", f"{media_type}; charset=utf-8")
        self.send_header("content-security-policy", _CONTENT_SECURITY_POLICY)
        self.send_header("x-content-type-options", "nosniff")
        self.send_header("cache-control", "no-store")
        self.end_headers()

    def _write_event(self, **fields: object) -> None:
        self.wfile.write(msgspec.json.encode(fields) + b"\n")
