"""Builds the files that carry one commit to another clone, and keeps them while they are being read."""

import asyncio
import hashlib
import itertools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from covey.concurrency.notifier import get_loop_time
from covey.config.redaction import ENVIRONMENT_FILES, Redactor
from covey.errors import CoveyError
from covey.git.bundle import BundleError, create_bundle, filter_local_commits
from covey.git.command import Git
from covey.git.lfs_objects import LfsStore
from covey.git.repository import get_task_slug
from covey.git.secret_scan import find_added_secret
from covey.node.tasks.commit_tracker import Clone
from covey.protocol.frames import MAX_BUNDLE_FILES, MAX_BUNDLE_PREREQUISITES, BundleFile
from covey.system.files import remove_file, remove_tree

UNKNOWN_COMMIT = "unknown_commit"

_MAX_OFFERS = 32
_MAX_CONCURRENT_BUILDS = 3
_UNUSED_SECONDS = 300


class Offer(msgspec.Struct):
    """A bundle, followed by the LFS objects that it points to. `paths` has the location of each file."""

    files: list[BundleFile]
    paths: list[Path]
    prerequisites: list[str]
    used_at: float = 0


class OfferStore:
    """Caches offers, so that a transfer that resumes finds the same bytes."""

    def __init__(self, directory: Path, open_git: Callable[[Clone], Git]) -> None:
        self._directory = directory
        self._open_git = open_git
        self._offers: dict[tuple[Path, str, frozenset[str]], Offer] = {}
        self._file_numbers = itertools.count()
        self._build_slots = asyncio.Semaphore(_MAX_CONCURRENT_BUILDS)
        remove_tree(directory)

    async def get_offer(
        self, clone: Clone, task_id: str, commit: str, receiver_commits: Sequence[str]
    ) -> Offer:
        key = clone.checkout.repository, commit, frozenset(receiver_commits)
        if key in self._offers and not self._offers[key].paths[0].exists():
            del self._offers[key]
        if (offer := self._offers.get(key)) is None:
            path = self._directory / f"{get_task_slug(task_id)}.{next(self._file_numbers)}.bundle"
            async with self._build_slots:
                built = await asyncio.to_thread(
                    _build_offer, self._open_git(clone), commit, receiver_commits, path
                )
            if (offer := self._offers.setdefault(key, built)) is not built:
                remove_file(path)
        offer.used_at = get_loop_time()
        self.remove_unused_offers()
        return offer

    def remove_unused_offers(self) -> None:
        by_last_use = sorted(self._offers.items(), key=lambda item: -item[1].used_at)
        for index, (key, offer) in enumerate(by_last_use):
            if index >= _MAX_OFFERS or get_loop_time() - offer.used_at > _UNUSED_SECONDS:
                remove_file(self._offers.pop(key).paths[0])

    def close(self) -> None:
        remove_tree(self._directory)


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _build_offer(git: Git, commit: str, receiver_commits: Sequence[str], path: Path) -> Offer:
    if not filter_local_commits(git, [commit]):
        raise CoveyError("does not have it", code=UNKNOWN_COMMIT)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        prerequisites = create_bundle(git, commit, receiver_commits, path)
        _require_no_secret(git, commit, prerequisites)
        lfs_store = LfsStore(git)
        digests = lfs_store.list_digests(commit, prerequisites)
        if len(digests) >= MAX_BUNDLE_FILES or len(prerequisites) > MAX_BUNDLE_PREREQUISITES:
            message = (
                f"Commit {commit[:12]} has {len(digests):,} LFS objects and {len(prerequisites):,} bases."
            )
            raise BundleError(message, code="bundle_too_large")
        paths = [path, *map(lfs_store.get_path, digests)]
        digests.insert(0, compute_file_digest(path))
        files = [BundleFile(digest, each.stat().st_size) for digest, each in zip(digests, paths, strict=True)]
    except BaseException:
        remove_file(path)
        raise
    return Offer(files, paths, prerequisites)


def _require_no_secret(git: Git, commit: str, prerequisites: Sequence[str]) -> None:
    """Examine the commits that no worker has: an MCP agent's, and the user's own under a task."""
    paths = [git.directory / name for name in ENVIRONMENT_FILES]
    redactor = Redactor(os.environ, [path for path in paths if path.is_file()])
    if description := find_added_secret(git, redactor, commit, prerequisites):
        hint = "Remove it from the history there, or fetch the commit yourself."
        raise BundleError(f"Commit {commit[:12]} is not sent. {description}.", code="has_secret", hint=hint)
