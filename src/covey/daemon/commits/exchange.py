"""Owns the links, the background tasks and the git processes that move commits."""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine
from pathlib import Path
from typing import Any

from covey.concurrency.notifier import compute_deadline, get_loop_time
from covey.config.state_directory import StateDirectory
from covey.daemon.commits.fetcher import CommitFetcher
from covey.daemon.commits.link import BundleLink
from covey.daemon.commits.offers import OfferStore
from covey.daemon.commits.server import BundleServer
from covey.git.command import Git, get_clean_environment
from covey.node.node import Node
from covey.node.replication.covey_session import CoveySession
from covey.node.tasks.commit_tracker import Clone
from covey.protocol.connection import BUNDLE_CAPABILITY
from covey.protocol.frames import BundleAvailableFrame, BundleFrame, BundleReadFrame, BundleRequestFrame
from covey.system.process_runner import ProcessRunner

_CLEANUP_INTERVAL_SECONDS = 300

log = logging.getLogger(__name__)


class CommitExchange:
    """Routes each bundle frame to the server or to the link that awaits it."""

    def __init__(
        self, node: Node, state_directory: StateDirectory, reload_clones: Callable[[], Awaitable[None]]
    ) -> None:
        self._node = node
        self._runner: ProcessRunner | None = None
        self._is_closing = threading.Event()
        self._links: dict[str, BundleLink] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._cleanup_at = compute_deadline(_CLEANUP_INTERVAL_SECONDS)
        directory = Path(state_directory.get_path("transfers"))
        self._offers = OfferStore(directory / "outgoing", self._open_git)
        self._server = BundleServer(node, self._offers, reload_clones, self._spawn_task)
        self.fetcher = CommitFetcher(
            node, directory / "incoming", self._links, self._offers, self._open_git, self._spawn_task
        )
        self.fetcher.on_arrival.append(self._server.announce_commit)
        self.update_links()

    def receive_frame(self, session: CoveySession, frame: BundleFrame) -> None:
        link = self._links.get(session.peer_key)
        if link is None or link.session is not session:
            return
        if isinstance(frame, BundleRequestFrame):
            self._server.handle_request(session, frame)
        elif isinstance(frame, BundleReadFrame):
            self._server.handle_read(session, frame)
        elif isinstance(frame, BundleAvailableFrame):
            self.fetcher.retry_requests(frame.commit)
        else:
            link.receive_response(frame)

    def update_links(self) -> None:
        sessions = self._node.replication.peer_manager.sessions
        for key, link in list(self._links.items()):
            if sessions.get(key) is not link.session:
                self._links.pop(key).close()
                self._server.forget_session(link.session)
        for key, session in sessions.items():
            is_capable = BUNDLE_CAPABILITY in session.link.negotiated.caps
            if key not in self._links and is_capable and isinstance(session, CoveySession):
                self._links[key] = BundleLink(session)
                self.fetcher.retry_requests()

    def retry_all(self) -> None:
        """Ask again, and have peers ask again, since a clone has changed."""
        self.fetcher.retry_requests()
        self._server.announce_commit("")

    def start_due_work(self) -> None:
        self.fetcher.start_due_fetches()
        if get_loop_time() >= self._cleanup_at:
            self._cleanup_at = compute_deadline(_CLEANUP_INTERVAL_SECONDS)
            self._offers.remove_unused_offers()
            self._spawn_task(self.fetcher.remove_leftovers())

    async def close(self) -> None:
        self._is_closing.set()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._offers.close()
        if self._runner:
            self._runner.close()

    def _open_git(self, clone: Clone) -> Git:
        # It starts a guard process, which a node that only refuses requests does not need.
        self._runner = self._runner or ProcessRunner()
        return Git(
            self._runner, clone.checkout.root, get_clean_environment(), should_stop=self._is_closing.is_set
        )

    def _spawn_task(self, coroutine: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(coroutine))
        task.add_done_callback(self._on_task_done)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.error("A transfer of commits failed", exc_info=error, extra={"action": "fetch"})
