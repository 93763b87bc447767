"""A typed client for the hub's HTTP API."""

import contextlib
import functools
import hashlib
import json
import secrets
import ssl
from collections.abc import AsyncGenerator, Sequence
from datetime import UTC, datetime
from typing import Any, Self
from urllib.parse import quote

import httpx2
import msgspec
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.hubclient import accounts, events, files, memory, nodes, runs, tasks, teamwork
from covey.hubclient.fields import ErrorBody, Json, Page
from covey.protocol.canonical_json import encode_compact
from covey.protocol.delivery import GitState

EventStream = AsyncGenerator[events.EventView]

_CONNECT_TIMEOUT_SECONDS = 10
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_TRANSIENT_STATUSES = (408, 429)
_KEEP_ALIVE_MS = 30_000
_UPLOAD_WAIT_MS = 90_000
"""The hub syncs each uploaded file to its disk before it responds."""
_MAX_SINGLE_DOWNLOADS = 20
_IDLE_PHASES = (
    "confirming",
    "needs_input",
    "awaiting_acceptance",
    "settled",
    "failed",
    "cancelled",
    "expired",
)


class HubRefusal(CoveyError):
    """The hub rejected the request and changed nothing.

    `status` is the HTTP status, `code` the error code and `problem` the error message.
    """

    def __init__(self, status: int, code: str, problem: str, fix: str = "") -> None:
        super().__init__(f"{problem} {fix}".strip())
        self.status, self.code, self.problem = status, code, problem


class HubUnreachable(CoveyError):
    """No valid response arrived, so the request may or may not have taken effect. A retry may succeed."""


class _Envelope[Reply](msgspec.Struct):
    payload: Reply


class HubClient:
    """Asynchronous client for the hub at `url`.

    `token` is a user token or a node secret. `timeout` is the limit, in seconds, for each read from the hub.
    """

    def __init__(self, url: str, token: str = "", *, timeout: float = 30) -> None:
        self.url = validate_url(url)
        self._token = validate_token(token)
        self._timeout = timeout
        is_local = httpx2.URL(self.url).host in _LOOPBACK_HOSTS
        # Skip loading CA certificates for plain HTTP. Ignore proxy variables for a local hub, so that a proxy
        # never receives its secrets.
        verify = self.url.startswith("https") or _create_empty_tls_context()
        self._http = httpx2.AsyncClient(
            verify=verify, trust_env=not is_local, limits=httpx2.Limits(keepalive_expiry=60)
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def call[Reply](
        self, route: str, request: object, reply: type[Reply], *, once: str = "", wait_ms: int = 0
    ) -> Reply:
        """Send `request` to `route`, such as "POST /a2a/task/cancel", and decode the response as `reply`.

        `once` is an idempotency key. `wait_ms` extends the timeout for a long poll.
        """
        body = await self._send_request(route, request, once, wait_ms)
        try:
            # Use the standard JSON parser, which preserves the lone surrogates that results may contain.
            return msgspec.convert(body.json(), reply)
        except ValueError as error:
            raise HubUnreachable(f"{self.url} does not answer as a Covey hub does: {error}.") from None

    # Nodes

    async def hello(self, hello: nodes.Hello, node_id: str | None = None) -> nodes.Welcome:
        """Register a node or, given `node_id` and its secret as the token, update its description."""
        envelope = {
            "protocol": "gep-a2a",
            "protocol_version": "1.0.0",
            "message_type": "hello",
            "message_id": secrets.token_hex(12),
            "sender_id": node_id,
            "timestamp": datetime.now(UTC).isoformat(),
            "payload": hello,
        }
        return (await self.call("POST /a2a/hello", envelope, _Envelope[nodes.Welcome])).payload

    async def heartbeat(self, beat: nodes.Heartbeat | None = None) -> nodes.Pulse:
        return await self.call("POST /a2a/heartbeat", beat, nodes.Pulse)

    def news(self, node_id: str, *, after: int = 0) -> EventStream:
        """Stream the events of `node_id` whose `seq` is greater than `after`."""
        return self._stream_events(f"GET /events/agent/{segment(node_id)}", after)

    async def account(self) -> accounts.Account:
        return await self.call("GET /account", None, accounts.Account)

    # Workers

    async def register_worker(self, registration: nodes.WorkerRegistration) -> nodes.Worker:
        return await self.call("POST /a2a/worker/register", registration, nodes.Worker)

    async def open_tasks(self, limit: int = 50) -> list[tasks.TaskView]:
        return (await self.call("GET /a2a/task/list", Page(limit=limit), tasks.Tasks)).tasks

    async def available_work(self, limit: int = 20) -> list[tasks.TaskView]:
        """Return up to `limit` tasks that this worker has capacity for, best match first."""
        return (await self.call("GET /a2a/work/available", Page(limit=limit), tasks.Tasks)).tasks

    async def assignments(self, limit: int = 50) -> list[tasks.AssignmentView]:
        return (await self.call("GET /a2a/work/my", Page(limit=limit), tasks.Assignments)).assignments

    async def task(self, task_id: str) -> tasks.TaskView:
        return await self.call(f"GET /a2a/task/{segment(task_id)}", None, tasks.TaskView)

    async def claim(self, task_id: str) -> tasks.AssignmentView:
        return await self.call("POST /a2a/work/claim", tasks.TaskRef(task_id), tasks.AssignmentView)

    async def complete(
        self,
        assignment_id: str,
        result: Json,
        attachments: list[files.Attachment] | None = None,
        *,
        git: GitState | None = None,
    ) -> tasks.Receipt:
        """Submit `result` for `assignment_id`. Idempotent.

        A result that does not match its schema gets the status `revision_needed`.
        """
        attachments = await self._stage_if_large(attachments or [])
        outcome = tasks.AssignmentOutcome(assignment_id, result=result, attachments=attachments, git=git)
        return await self.call(
            "POST /a2a/work/complete", outcome, tasks.Receipt, wait_ms=_UPLOAD_WAIT_MS * bool(attachments)
        )

    async def fail(self, assignment_id: str, reason: str, *, is_final: bool = False) -> tasks.AssignmentView:
        request = tasks.Failure(assignment_id, reason, is_final)
        return await self.call("POST /a2a/work/fail", request, tasks.AssignmentView)

    async def release(self, assignment_id: str, reason: str = "") -> tasks.AssignmentView:
        """Release `assignment_id` without counting a failover. The run's owner is shown `reason`."""
        request = tasks.AssignmentRef(assignment_id, reason)
        return await self.call("POST /a2a/work/release", request, tasks.AssignmentView)

    async def ask_owner(self, assignment_id: str, question: str) -> tasks.AssignmentView:
        """Release `assignment_id`, and suspend its task until the goal's owner answers `question`."""
        request = tasks.WorkQuestion(assignment_id, question)
        return await self.call("POST /a2a/work/ask", request, tasks.AssignmentView)

    async def download(self, artifact_id: str) -> bytes:
        return (
            await self._send_request(f"GET /a2a/workspace/artifact/{segment(artifact_id)}/download")
        ).content

    async def list_files(self, task_id: str) -> list[files.ArtifactView]:
        """Return every version of the files of the run that has the task `task_id`."""
        request = files.WorkspaceRef(task_id=task_id)
        return (await self.call("GET /a2a/workspace/list", request, files.Artifacts)).artifacts

    async def download_files(self, task_id: str, batch: Sequence[files.ArtifactView]) -> list[bytes]:
        """Return the content of each file in `batch`, which is from `files.iter_download_batches`."""
        if len(batch) <= _MAX_SINGLE_DOWNLOADS:
            return [await self.download(file.artifact_id) for file in batch]
        request = files.Downloads(task_id, [file.artifact_id for file in batch])
        return (await self.call("POST /a2a/workspace/download", request, files.Contents)).contents_base64

    async def _stage_if_large(self, attachments: list[files.Attachment]) -> list[files.Attachment]:
        """If `attachments` do not fit in one request, upload their bytes, and return references to them."""
        contents = [attachment.content_base64 for attachment in attachments if attachment.content_base64]
        if sum(map(len, contents)) <= files.MAX_FILE_BYTES:
            return attachments
        for batch in files.iter_batches(dict.fromkeys(contents), len):
            await self._send_request(
                "POST /a2a/workspace/stage", files.Contents(batch), wait_ms=_UPLOAD_WAIT_MS
            )
        return [
            replace(each, content_base64=None, staged_sha256=hashlib.sha256(each.content_base64).hexdigest())
            if each.content_base64
            else each
            for each in attachments
        ]

    # Batches, each of at most `tasks.MAX_BATCH`

    async def post_many(self, bounties: list[tasks.NewBounty], *, once: str = "") -> list[str]:
        """Post `bounties` atomically and return their task ids. `once` is an idempotency key."""
        request = tasks.NewBounties(bounties)
        reply = await self.call("POST /bounty/create-batch", request, tasks.BountiesCreated, once=once)
        return [created.task_id for created in reply.bounties]

    async def claim_many(self, task_ids: list[str]) -> tasks.Claimed:
        """Claim each of `task_ids` independently. Idempotent."""
        return await self.call("POST /a2a/task/claim-batch", tasks.Claims(task_ids), tasks.Claimed)

    async def claim_next(self, limit: int, *, once: str = "") -> tasks.Claimed:
        """Claim the oldest `limit` tasks that are open to this node.

        A repeated call claims more tasks, unless it has the same idempotency key `once`.
        """
        return await self.call(
            "POST /a2a/task/claim-batch", tasks.Claims(limit=limit), tasks.Claimed, once=once
        )

    async def complete_many(self, results: list[tasks.TaskOutcome]) -> tasks.Completed:
        """Submit each of `results` independently. Idempotent."""
        return await self.call("POST /a2a/task/complete-batch", tasks.TaskOutcomes(results), tasks.Completed)

    # Goals

    async def submit(self, goal: runs.NewGoal, *, once: str = "") -> runs.Submitted:
        goal = replace(goal, attachments=await self._stage_if_large(goal.attachments))
        wait_ms = _UPLOAD_WAIT_MS * bool(goal.attachments)
        return await self.call(
            "POST /a2a/task/swarm-submit", goal, runs.Submitted, once=once, wait_ms=wait_ms
        )

    async def add_base_sources(self, upload: runs.BaseUpload) -> None:
        """Send a repository run's base commit for the clones that `upload.sources` describes."""
        upload = replace(upload, attachments=await self._stage_if_large(upload.attachments))
        route = f"POST /a2a/task/{segment(upload.task_id)}/base"
        await self._send_request(route, upload, wait_ms=_UPLOAD_WAIT_MS)

    async def my_runs(self, limit: int = 50) -> list[runs.RunSummary]:
        return (await self.call("GET /a2a/task/my-swarm", Page(limit=limit), runs.Runs)).tasks

    async def run(self, task_id: str, *, after: int = 0, wait_ms: int = 0) -> runs.RunView:
        """Return the run of `task_id`.

        With `wait_ms`, wait that long for an event later than `after`, which is an earlier view's `last_seq`.
        """
        query = {"after": after, "wait_ms": wait_ms}
        return await self.call(f"GET /a2a/task/{segment(task_id)}/run", query, runs.RunView, wait_ms=wait_ms)

    async def outcome(self, task_id: str) -> runs.RunView:
        """Wait until the run of `task_id` ends or needs its owner. Cheaper than polling `run`."""
        while (run := await self.run(task_id)).status == "running" and not (run.needs or run.questions):
            async with contextlib.aclosing(self.progress(task_id, after=run.last_seq)) as progress:
                async for event in progress:
                    phase = event.payload.get("phase") if event.type == "phase_changed" else None
                    if phase in _IDLE_PHASES or event.type == "subtask_needs_input":
                        break
        return run

    def progress(self, task_id: str, *, after: int = 0) -> EventStream:
        """Stream the events of the run `task_id` whose `seq` is greater than `after`."""
        return self._stream_events(f"GET /events/swarm/{segment(task_id)}", after)

    async def decide_plan(self, decision: runs.PlanDecision) -> runs.RunView:
        return await self.call(f"POST /a2a/task/{segment(decision.task_id)}/plan", decision, runs.RunView)

    async def accept(self, task_id: str) -> tasks.Settlement:
        return await self.call("POST /a2a/task/accept-submission", tasks.TaskRef(task_id), tasks.Settlement)

    async def send_back(self, task_id: str, feedback: str, parts: Sequence[int] = ()) -> tasks.TaskView:
        """Reject the answer. `parts` are the numbers of those to rebuild. By default a reviewer decides."""
        request = tasks.Rejection(task_id, feedback, list(parts))
        return await self.call(f"POST /bounty/{segment(task_id)}/reject", request, tasks.TaskView)

    async def change_budget(self, change: runs.BudgetChange) -> runs.Spending:
        return await self.call(f"POST /a2a/task/{segment(change.task_id)}/budget", change, runs.Spending)

    async def report_usage(self, report: runs.AttemptUsage) -> runs.AttemptSpending:
        """Report an attempt's running totals, and return the spending of its run's other attempts."""
        route = f"POST /a2a/task/{segment(report.task_id)}/usage"
        return await self.call(route, report, runs.AttemptSpending)

    async def answer_question(self, step_id: str, answer: str) -> runs.RunView:
        request = runs.QuestionAnswer(step_id, answer)
        return await self.call(f"POST /a2a/task/{segment(step_id)}/answer", request, runs.RunView)

    async def retry_run(self, task_id: str, feedback: str = "") -> runs.RunView:
        """Resume the failed or expired run `task_id`, with its finished steps kept."""
        request = tasks.Retry(task_id, feedback)
        return await self.call(f"POST /a2a/task/{segment(task_id)}/retry", request, runs.RunView)

    async def cancel(self, task_id: str) -> tasks.TaskView:
        return await self.call("POST /a2a/task/cancel", tasks.TaskRef(task_id), tasks.TaskView)

    # Memory and messages

    async def recall(self, query: str, limit: int = 10) -> list[memory.Recollection]:
        request = memory.MemoryQuery(q=query, limit=limit)
        return (await self.call("GET /a2a/memory/search", request, memory.Recollections)).results

    async def tell_team(self, run_id: str, message: Json, to_node_id: str | None = None) -> None:
        """Send `message` to all members of the run or session `run_id`, or only to `to_node_id`."""
        if to_node_id:
            await self._send_request(
                "POST /a2a/team/peer/send", teamwork.PeerMessage(run_id, message, to_node_id)
            )
        else:
            await self._send_request("POST /a2a/team/peer/broadcast", teamwork.Broadcast(run_id, message))

    async def _stream_events(self, route: str, after: int) -> EventStream:
        """Yield events until the hub closes the stream. To resume, pass the last `seq` as `after`."""
        response = await self._send_request(route, {"after": after}, wait_ms=_KEEP_ALIVE_MS, stream=True)
        try:
            buffer = b""
            # Split bytes, not text: `str` line splitting treats U+2028 in a title as a line break.
            async for chunk in response.aiter_bytes():
                *lines, buffer = (buffer + chunk).split(b"\n")
                for line in (line for line in lines if line.startswith(b"data: ")):
                    yield msgspec.convert(json.loads(line.removeprefix(b"data: ")), events.EventView)
        except httpx2.RequestError as error:
            raise self._convert_transport_error(error) from None
        finally:
            await response.aclose()

    async def _send_request(
        self, route: str, request: object = None, once: str = "", wait_ms: int = 0, stream: bool = False
    ) -> httpx2.Response:
        method, path = route.split()
        fields: dict[str, Any] = msgspec.to_builtins(request) or {}
        headers = {"content-type": "application/json"}
        headers |= {"authorization": f"Bearer {self._token}"} if self._token else {}
        headers |= {"idempotency-key": once} if once else {}
        is_query = method == "GET"
        http_request = self._http.build_request(
            method,
            self.url + path,
            params={k: v for k, v in fields.items() if v is not None} if is_query else None,
            content=None if is_query else encode_compact(fields),
            headers=headers,
            timeout=httpx2.Timeout(self._timeout + wait_ms / 1000, connect=_CONNECT_TIMEOUT_SECONDS),
        )
        try:
            response = await self._http.send(http_request, stream=stream)
            if response.is_success:
                return response
            await response.aread()
        except httpx2.RequestError as error:
            raise self._convert_transport_error(error) from None
        raise self._convert_error_response(response)

    def _convert_transport_error(self, error: Exception) -> HubUnreachable:
        reason = str(error).rstrip(".") or type(error).__name__
        return HubUnreachable(f"The hub at {self.url} did not answer: {reason}.")

    def _convert_error_response(self, response: httpx2.Response) -> CoveyError:
        status = response.status_code
        try:
            body = msgspec.convert(response.json(), ErrorBody)
        except ValueError:
            return HubUnreachable(f"{self.url} gave HTTP {status}, and not as a Covey hub does.")
        if status >= 500 or status in _TRANSIENT_STATUSES:
            return HubUnreachable(f"{body.correction.problem} {body.correction.fix}")
        return HubRefusal(status, body.error, body.correction.problem, body.correction.fix)


def segment(name: str) -> str:
    """Escape `name` so that it is exactly one URL path segment."""
    return quote(name, safe="", errors="replace").replace(".", "%2E") or "-"


def validate_url(url: str) -> str:
    """Return `url` in normal form. Raise `CoveyError` if it is not a valid hub URL."""
    try:
        parsed = httpx2.URL(url.strip())
    except httpx2.InvalidURL as error:
        raise CoveyError(f"That is not a hub's URL: {error}.", code="invalid_hub_url") from None
    if parsed.scheme not in ("http", "https") or not parsed.host or parsed.userinfo or parsed.query:
        raise CoveyError(
            "A hub's URL looks like http://127.0.0.1:7420, with no user, password or query.",
            code="invalid_hub_url",
        )
    if (parsed.port or 0) > 65535:
        raise CoveyError(f"{parsed.port} is not a port.", code="invalid_hub_url")
    return str(parsed.copy_with(fragment=None)).rstrip("/")


def validate_token(token: str) -> str:
    """Return `token` without a BOM or surrounding whitespace. Raise `CoveyError` if it is malformed."""
    token = token.removeprefix("\ufeff").strip()
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise CoveyError("A token is one word of ASCII.", code="invalid_token", hint="Copy it again.")
    return token


@functools.cache
def _create_empty_tls_context() -> ssl.SSLContext:
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
