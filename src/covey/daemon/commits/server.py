"""Answers peers' requests for commits. Every rule on what may leave this machine is in `_select_clones`."""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

import msgspec

from covey.concurrency.notifier import get_loop_time
from covey.daemon.commits.offers import UNKNOWN_COMMIT, Offer, OfferStore
from covey.errors import CoveyError
from covey.git.bundle import BundleError
from covey.git.checkout import is_same_project, matches_project
from covey.node.node import Node
from covey.node.replication.covey_session import CoveySession
from covey.node.tasks.commit_tracker import Clone, list_task_commits
from covey.protocol.frames import (
    MAX_BUNDLE_ERROR_LENGTH,
    BundleAvailableFrame,
    BundleDataFrame,
    BundleErrorFrame,
    BundleOfferFrame,
    BundleReadFrame,
    BundleRequestFrame,
)

_MAX_PENDING_REQUESTS = 16
_MAX_OFFERS_PER_PEER = 64
_MAX_REFUSED_COMMITS = 10_000

log = logging.getLogger(__name__)


class _PeerState(msgspec.Struct):
    offers: dict[int, Offer] = {}
    """By the id of the request, least recently used first."""
    refused_commits: set[str] = set()
    pending_count: int = 0


class BundleServer:
    """A refusal is a CoveyError whose `code` the peer receives."""

    def __init__(
        self,
        node: Node,
        offers: OfferStore,
        reload_clones: Callable[[], Awaitable[None]],
        spawn_task: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self._node = node
        self._offers = offers
        self._reload_clones = reload_clones
        self._spawn_task = spawn_task
        self._peers: defaultdict[CoveySession, _PeerState] = defaultdict(_PeerState)

    def handle_request(self, session: CoveySession, request: BundleRequestFrame) -> None:
        peer = self._peers[session]
        if peer.pending_count >= _MAX_PENDING_REQUESTS:
            session.connection.send_frame(BundleErrorFrame(id=request.id, code="try_again"))
        else:
            peer.pending_count += 1
            self._spawn_task(self._answer_request(session, peer, request))

    def handle_read(self, session: CoveySession, read: BundleReadFrame) -> None:
        offers, data = self._peers[session].offers, b""
        if offer := offers.pop(read.id, None):
            offers[read.id], offer.used_at = offer, get_loop_time()
            try:
                with offer.paths[read.file].open("rb") as file:
                    file.seek(read.offset)
                    data = file.read(read.length)
            except IndexError, OSError:
                del offers[read.id]
        if len(data) == read.length:
            session.connection.send_bulk_frame(
                BundleDataFrame(id=read.id, file=read.file, offset=read.offset, data=data)
            )
        else:
            session.connection.send_frame(BundleErrorFrame(id=read.id, code="invalid_read"))

    def announce_commit(self, commit: str) -> None:
        """Tell the peers that were refused `commit`, or any commit if it is empty, to ask again."""
        for session, peer in self._peers.items():
            if refused := peer.refused_commits & {commit} if commit else set(peer.refused_commits):
                peer.refused_commits -= refused
                session.connection.send_frame(BundleAvailableFrame(commit=commit))

    def forget_session(self, session: CoveySession) -> None:
        self._peers.pop(session, None)

    async def _answer_request(
        self, session: CoveySession, peer: _PeerState, request: BundleRequestFrame
    ) -> None:
        try:
            await self._reload_clones()
            peer.offers[request.id] = offer = await self._build_offer(session, request)
        except (CoveyError, OSError) as error:
            if len(peer.refused_commits) < _MAX_REFUSED_COMMITS:
                peer.refused_commits.add(request.commit)
            session.connection.send_frame(_build_error_frame(request, error))
        else:
            if len(peer.offers) > _MAX_OFFERS_PER_PEER:
                del peer.offers[next(iter(peer.offers))]
            session.connection.send_frame(
                BundleOfferFrame(id=request.id, files=offer.files, prerequisites=offer.prerequisites)
            )
        finally:
            peer.pending_count -= 1

    async def _build_offer(self, session: CoveySession, request: BundleRequestFrame) -> Offer:
        clones = self._select_clones(session, request)
        # Decided first: a commit that arrives during the search is then asked for again.
        is_arriving = any(self._is_arriving(clone, request.commit) for clone in clones)
        for clone in clones:
            try:
                return await self._offers.get_offer(clone, request.task, request.commit, request.have)
            except CoveyError as error:
                if error.code != UNKNOWN_COMMIT:
                    raise
        raise CoveyError("", code="try_again" if is_arriving else UNKNOWN_COMMIT)

    def _select_clones(self, session: CoveySession, request: BundleRequestFrame) -> list[Clone]:
        """Return the clones from which `request` may be served, or raise CoveyError."""
        node = self._node
        if not node.peers.is_trusted(session.peer_key):
            raise CoveyError("", code="untrusted")
        project = tuple(request.project)
        clones = [
            clone for clone in node.tasks.commits.clones.values() if is_same_project(clone.project, project)
        ]
        if not clones:
            raise CoveyError("", code="not_initialized")
        task = node.tasks.backlog.get_task(request.task)
        if task is None or request.commit not in list_task_commits(task):
            raise CoveyError("", code="not_a_task_commit")
        if any(git and git.has_secret and git.commit == request.commit for git in (task.git, task.attempt)):
            raise BundleError(
                f"Commit {request.commit[:12]} is not sent: it has a secret.", code="has_secret"
            )
        if not node.tasks.scheduler.is_trusted(task):
            raise CoveyError("", code="untrusted")
        return [clone for clone in clones if matches_project(task.spec.project, clone.project)]

    def _is_arriving(self, clone: Clone, commit: str) -> bool:
        """Two nodes that both lack `commit` must not keep each other waiting, so it needs a real source."""
        request = clone.requests.get(commit)
        if request is None or request.problem:
            return False
        author_key = self._node.peers.find_key(request.author)
        return bool(request.total_bytes) or author_key in self._node.replication.peer_manager.sessions


def _build_error_frame(request: BundleRequestFrame, error: CoveyError | OSError) -> BundleErrorFrame:
    if isinstance(error, BundleError):
        return BundleErrorFrame(id=request.id, code=error.code, detail=str(error)[:MAX_BUNDLE_ERROR_LENGTH])
    if isinstance(error, CoveyError) and not error.message:
        return BundleErrorFrame(id=request.id, code=error.code)
    # Its text may name local paths, so it stays on this machine.
    log.warning("Commit %s could not be bundled: %s", request.commit, error, extra={"action": "serve"})
    return BundleErrorFrame(id=request.id, code="failed")
