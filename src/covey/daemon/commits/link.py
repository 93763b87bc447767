"""The requesting side of bundle transfers on one peer's connection."""

import asyncio
import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import msgspec

from covey.concurrency.notifier import Notifier, compute_deadline, get_loop_time
from covey.errors import CoveyError
from covey.git.checkout import ProjectId
from covey.node.replication.covey_session import CoveySession
from covey.protocol.frames import (
    BundleDataFrame,
    BundleErrorFrame,
    BundleOfferFrame,
    BundleReadFrame,
    BundleRequestFrame,
)
from covey.protocol.labels import to_single_line
from covey.protocol.transfer_window import TransferWindow

Response = BundleOfferFrame | BundleDataFrame | BundleErrorFrame

_OFFER_TIMEOUT_SECONDS = 900
"""The peer runs git meanwhile. If it is gone, its connection times out much sooner."""
_READ_TIMEOUT_SECONDS = 60
_MAX_QUEUED_RESPONSES = 1_000


class PeerError(CoveyError):
    """A peer refused a request, or did not complete it. `code` is as in a `bundle_error` frame."""


class _Read(msgspec.Struct, frozen=True):
    frame: BundleReadFrame
    sent_at: float


class BundleLink:
    """Its transfers share one window, since they share the connection's queues."""

    def __init__(self, session: CoveySession) -> None:
        self.session = session
        self.window = TransferWindow()
        self.notifier = Notifier()
        self.is_closed = False
        self._responses: dict[int, deque[tuple[Response, float]]] = {}
        self._request_ids = itertools.count()

    @property
    def has_other_transfers(self) -> bool:
        return len(self._responses) > 1

    @contextlib.contextmanager
    def open_transfer(self) -> Iterator[Transfer]:
        request_id = next(self._request_ids)
        self._responses[request_id] = responses = deque[tuple[Response, float]]()
        try:
            yield Transfer(self, request_id, responses)
        finally:
            del self._responses[request_id]

    def receive_response(self, frame: Response) -> None:
        responses = self._responses.get(frame.id)
        if responses is not None and len(responses) < _MAX_QUEUED_RESPONSES:
            responses.append((frame, get_loop_time()))
            self.notifier.notify_all()

    def close(self) -> None:
        self.is_closed = True
        self.notifier.notify_all()


class Transfer:
    """One request for a commit, and the reads of the files that are offered for it."""

    def __init__(self, link: BundleLink, request_id: int, responses: deque[tuple[Response, float]]) -> None:
        self._link = link
        self._id = request_id
        self._responses = responses

    async def request_offer(
        self, task_id: str, commit: str, project: ProjectId, local_commits: Sequence[str]
    ) -> BundleOfferFrame:
        self._link.session.connection.send_frame(
            BundleRequestFrame(
                id=self._id, task=task_id, commit=commit, project=list(project), have=list(local_commits)
            )
        )
        response, _ = await self._receive_response(_OFFER_TIMEOUT_SECONDS)
        if not isinstance(response, BundleOfferFrame):
            raise PeerError("", code="invalid_response")
        return response

    async def download_file(
        self, index: int, size: int, path: Path, on_progress: Callable[[int], None]
    ) -> None:
        """Extend `path` to the `size` bytes of the offer's file `index`. The caller verifies them."""
        link, reads = self._link, deque[_Read]()
        with path.open("ab") as file:
            on_progress(offset := min(file.tell(), size))
            try:
                while offset < size or reads:
                    while offset < size and (length := link.window.reserve_read(size - offset)):
                        frame = BundleReadFrame(id=self._id, file=index, offset=offset, length=length)
                        link.session.connection.send_frame(frame)
                        reads.append(_Read(frame, get_loop_time()))
                        offset += length
                    if not reads:
                        await self._wait_for_window()
                        continue
                    data = await self._receive_data(reads[0])
                    link.window.release_read(reads.popleft().frame.length)
                    file.write(data)
                    on_progress(len(data))
                    if link.has_other_transfers:
                        # Lets a transfer that waits for the window have this share of it.
                        link.notifier.notify_all()
                        await asyncio.sleep(0)
            finally:
                link.window.release_read(sum(read.frame.length for read in reads))
                link.notifier.notify_all()

    async def _wait_for_window(self) -> None:
        if self._link.is_closed:
            raise PeerError("", code="disconnected")
        await self._link.notifier.wait(compute_deadline(_READ_TIMEOUT_SECONDS))

    async def _receive_data(self, read: _Read) -> bytes:
        response, received_at = await self._receive_response(_READ_TIMEOUT_SECONDS)
        expected = read.frame.file, read.frame.offset, read.frame.length
        if (
            not isinstance(response, BundleDataFrame)
            or (response.file, response.offset, len(response.data)) != expected
        ):
            raise PeerError("", code="invalid_response")
        self._link.window.record_round_trip(read.frame.length, received_at - read.sent_at)
        return response.data

    async def _receive_response(self, timeout_seconds: float) -> tuple[Response, float]:
        link = self._link
        await link.notifier.wait_until(
            lambda: self._responses or link.is_closed, compute_deadline(timeout_seconds)
        )
        if not self._responses:
            raise PeerError("", code="disconnected" if link.is_closed else "timeout")
        response, received_at = self._responses.popleft()
        if isinstance(response, BundleErrorFrame):
            raise PeerError(to_single_line(response.detail), code=response.code)
        return response, received_at
