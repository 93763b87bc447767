"""Fulfils the tracker's requests: chooses a source for each commit, and retries with backoff."""

import asyncio
import contextlib
import itertools
import logging
import os
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

from covey.concurrency.backoff import compute_backoff
from covey.concurrency.notifier import compute_deadline, get_loop_time
from covey.daemon.commits.link import BundleLink, PeerError
from covey.daemon.commits.offers import UNKNOWN_COMMIT, OfferStore
from covey.daemon.commits.receiver import CommitReceiver
from covey.errors import CoveyError
from covey.git.bundle import filter_local_commits, remove_merged_commit_refs, sample_history
from covey.git.command import Git
from covey.git.repository import get_task_slug
from covey.node.node import Node
from covey.node.tasks.commit_tracker import Clone, CommitRequest, list_task_commits
from covey.node.tasks.models import Task
from covey.protocol.canonical_json import compute_short_hash
from covey.system.files import remove_tree

_MAX_CONCURRENT_FETCHES = 4
_INITIAL_BACKOFF_SECONDS = 2
_MAX_BACKOFF_SECONDS = 24 * 3600
"""A retry may rebuild a large bundle, and the events that could change its outcome each end the backoff."""
_RECHECK_INTERVAL_SECONDS = 1
_PARTIAL_DOWNLOAD_SECONDS = 7 * 24 * 3600
_MAX_RELATED_TASKS = 24
_MAX_SAMPLE_DEPTH = 512
_ABSENT_CODES = (UNKNOWN_COMMIT, "not_initialized")
_REFUSAL_DESCRIPTIONS = {
    UNKNOWN_COMMIT: "does not have it in a clone where `covey init` was run",
    "not_initialized": "has not run `covey init` in this repository",
    "not_a_task_commit": "does not know it as a commit of that task",
    "untrusted": "is not paired with this node, or with a node that signed the task",
    "disconnected": "is not connected",
    "timeout": "did not answer",
    "failed": "could not bundle it, and its log says why",
}

log = logging.getLogger(__name__)


class CommitFetcher:
    """Asks the other local clones, then the commit's author, then every other paired peer."""

    def __init__(
        self,
        node: Node,
        directory: Path,
        links: Mapping[str, BundleLink],
        offers: OfferStore,
        open_git: Callable[[Clone], Git],
        spawn_task: Callable[[Coroutine[Any, Any, None]], None],
    ) -> None:
        self.on_arrival: list[Callable[[str], None]] = []
        self._node = node
        self._tracker = node.tasks.commits
        self._directory = directory
        self._links = links
        self._offers = offers
        self._open_git = open_git
        self._spawn_task = spawn_task
        self._active_fetches: set[tuple[Path, str]] = set()
        self._recheck_at = 0.0

    def start_due_fetches(self) -> None:
        now = get_loop_time()
        for repository, clone in self._tracker.clones.items():
            due = (r for r in clone.requests.values() if r.retry_at <= now)
            idle = (r for r in due if (repository, r.commit) not in self._active_fetches)
            for request in list(itertools.islice(idle, _MAX_CONCURRENT_FETCHES - len(self._active_fetches))):
                self._active_fetches.add((repository, request.commit))
                self._spawn_task(self._run_fetch(clone, request))
        if now >= self._recheck_at and any(clone.is_awaited for clone in self._tracker.clones.values()):
            self._recheck_at = compute_deadline(_RECHECK_INTERVAL_SECONDS)
            self._spawn_task(self.recheck_failed_requests())

    def retry_requests(self, commit: str = "") -> None:
        """End the backoff of the requests for `commit`, or of all if it is empty."""
        for clone in self._tracker.clones.values():
            for each in [commit] if commit else clone.requests:
                if request := clone.requests.get(each):
                    request.reset_backoff()
        self._tracker.notifier.notify_all()

    async def recheck_failed_requests(self) -> None:
        """Notice the commits that the user has fetched, and merged work that the user has pulled."""
        for clone in list(self._tracker.clones.values()):
            clone.is_awaited = False
            if failed := [request for request in clone.requests.values() if request.problem]:
                with contextlib.suppress(CoveyError, OSError):
                    await self._check_presence(clone, failed)

    async def remove_leftovers(self) -> None:
        for clone in list(self._tracker.clones.values()):
            if clone.present:
                with contextlib.suppress(CoveyError, OSError):
                    await asyncio.to_thread(remove_merged_commit_refs, self._open_git(clone), clone.target)
        for path in self._directory.glob("*"):
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _PARTIAL_DOWNLOAD_SECONDS:
                    remove_tree(path)

    async def _run_fetch(self, clone: Clone, request: CommitRequest) -> None:
        # `reset_backoff` during the fetch sets this to 0 again, and so asks for another.
        request.retry_at = started_at = get_loop_time()
        problem = "it could not be fetched, and node.log says why"
        try:
            problem = await self._fetch_commit(clone, request)
        except (CoveyError, OSError) as error:
            problem = _format_clause(error)
        finally:
            self._active_fetches.remove((clone.checkout.repository, request.commit))
            self._node.tasks.deleter.repeat_erasure(request.task_id)
            if request.retry_at == started_at:
                request.problem, request.failure_count = problem, request.failure_count + 1 if problem else 1
                request.retry_at = compute_deadline(
                    compute_backoff(request.failure_count, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
                )
            self._tracker.notifier.notify_all()
            self._node.tasks.queue.notifier.notify_all()

    async def _fetch_commit(self, clone: Clone, request: CommitRequest) -> str:
        """Return why the commit cannot be had, or "" if it has arrived or is on its way to a peer."""
        node, commit = self._node, request.commit
        task = node.tasks.backlog.get_task(request.task_id)
        is_old = request.failure_count and request.task_id not in node.tasks.backlog.recent
        # The tracker requests it again if another task needs it.
        if task is None or commit not in list_task_commits(task) or is_old:
            clone.requests.pop(commit, None)
            return ""
        git = self._open_git(clone)
        # After a restart, one process settles most of the requests.
        unchecked = [each for each in clone.requests.values() if not each.retry_at]
        local_commits = await self._check_presence(
            clone, [request, *unchecked], self._list_related_commits(task)
        )
        if commit not in clone.requests:
            return ""
        key = compute_short_hash(os.fsencode(clone.checkout.repository))
        directory = self._directory / f"{get_task_slug(task.id)}.{key}-{commit}"
        receiver = CommitReceiver(git, request, directory, node.settings.max_bundle_mb * 1024**2)
        other_clones = self._tracker.list_other_clones(clone)
        links = [link for peer_key, link in self._links.items() if node.peers.is_trusted(peer_key)]
        if other_clones or links:
            local_commits += await asyncio.to_thread(
                sample_history, git, f"refs/heads/{clone.target}", _MAX_SAMPLE_DEPTH
            )
        errors: dict[str, CoveyError] = {}
        links.sort(key=lambda link: link.session.peer_id != request.author)
        sources: list[Clone | BundleLink] = [*other_clones, *links]
        for source in sources:
            try:
                if isinstance(source, Clone):
                    await receiver.receive_from_clone(
                        await self._offers.get_offer(source, task.id, commit, local_commits)
                    )
                else:
                    await receiver.receive_from_peer(source, clone.project, local_commits)
            except CoveyError as error:
                errors[node.id if isinstance(source, Clone) else source.session.peer_id] = error
                # Any other source would be as large.
                if error.code == "bundle_too_large":
                    break
            else:
                self._mark_present(clone, commit)
                return ""
        # A task that names no repository may have been completed in any.
        author_error = errors.get(request.author)
        is_absent = author_error.code in _ABSENT_CODES if author_error else self._is_connected(request.author)
        request.is_optional |= is_absent and (request.author == node.id or not task.spec.project)
        return self._describe_errors(request, errors)

    async def _check_presence(
        self, clone: Clone, requests: Sequence[CommitRequest], other_commits: Sequence[str] = ()
    ) -> list[str]:
        """Settle the `requests` that need no transfer. Return those of `other_commits` that `clone` has."""
        git, backlog = self._open_git(clone), self._node.tasks.backlog
        merges = {
            r.commit: task.merge.merged_as
            for r in requests
            if (task := backlog.get_task(r.task_id)) and task.merge
        }
        commits = [*(request.commit for request in requests), *merges.values(), *other_commits]
        local_commits = set(await asyncio.to_thread(filter_local_commits, git, commits))
        for request in requests:
            if request.commit in local_commits:
                # An import in progress may still lack its LFS objects.
                if not request.total_bytes:
                    self._mark_present(clone, request.commit)
            elif not request.is_optional and merges.get(request.commit) in local_commits:
                arguments = (
                    "merge-base",
                    "--is-ancestor",
                    merges[request.commit],
                    f"refs/heads/{clone.target}",
                )
                request.is_optional = await asyncio.to_thread(git.query, *arguments) is not None
        return [commit for commit in dict.fromkeys(other_commits) if commit in local_commits]

    def _mark_present(self, clone: Clone, commit: str) -> None:
        clone.present.add(commit)
        clone.requests.pop(commit, None)
        self._tracker.notifier.notify_all()
        self._node.tasks.queue.notifier.notify_all()
        for notify in self.on_arrival:
            notify(commit)

    def _list_related_commits(self, task: Task) -> list[str]:
        """Return commits that `task` probably builds on, which need not be sent if they are here."""
        backlog = self._node.tasks.backlog
        related = itertools.chain(
            [task],
            filter(
                None, backlog.resolve_dependencies([*task.deps, *filter(None, [task.spec.replaces])]).values()
            ),
            reversed(backlog.unmerged.values()),
        )
        states = (
            git for each in itertools.islice(related, _MAX_RELATED_TASKS) for git in (each.git, each.attempt)
        )
        return [commit for git in states if git for commit in (git.base, git.commit)]

    def _is_connected(self, node_id: str) -> bool:
        return self._node.peers.find_key(node_id) in self._node.replication.peer_manager.sessions

    def _describe_errors(self, request: CommitRequest, errors: Mapping[str, CoveyError]) -> str:
        if any(error.code == "try_again" for error in errors.values()):
            return ""
        peers = self._node.peers
        for node_id, error in errors.items():
            if error.message and error.code != UNKNOWN_COMMIT:
                log.warning(
                    "No commit from %s: %s", peers.describe_node(node_id), error, extra={"action": "fetch"}
                )
                if error.code == "bundle_too_large" and not isinstance(error, PeerError):
                    return f"{_format_clause(error)}; `covey config set max_bundle_mb N` raises it"
                return _format_clause(error)
        author = "this node" if request.author == self._node.id else peers.describe_node(request.author)
        if author_error := errors.get(request.author):
            return f"{author} {_REFUSAL_DESCRIPTIONS.get(author_error.code, 'did not send it')}"
        if self._is_connected(request.author):
            if request.author in peers.list_trusted_ids():
                return f"{author} runs a version of Covey that sends no commits, so fetch it with git"
            return f"{author} is not paired with this node"
        return f"{author} is not connected, and no other peer has it"


def _format_clause(error: Exception) -> str:
    """Return the text of `error` as the end of a sentence."""
    text = " ".join(str(error).split()).removesuffix(".")
    return text[:1].lower() + text[1:]
