"""Brings one commit into a clone, from a peer or from another clone on this machine."""

import asyncio
import shutil
from collections.abc import Sequence
from pathlib import Path

from covey.daemon.commits.link import BundleLink
from covey.daemon.commits.offers import Offer, compute_file_digest
from covey.git.bundle import BundleError, import_bundle, require_prerequisites, require_size
from covey.git.checkout import ProjectId
from covey.git.command import Git
from covey.git.lfs_objects import LfsStore
from covey.node.tasks.commit_tracker import CommitRequest
from covey.protocol.frames import BundleFile
from covey.system.files import remove_file, remove_tree

_MAX_UNCHECKED_BYTES = 256 * 1024
"""A larger offer is checked against the clone's history before it is downloaded."""


class CommitReceiver:
    """Downloads into `directory`, where each file is named by its digest, so that any later offer of the
    same bytes resumes it.
    """

    def __init__(self, git: Git, request: CommitRequest, directory: Path, max_bytes: int) -> None:
        self._git = git
        self._request = request
        self._directory = directory
        self._max_bytes = max_bytes
        self._lfs_store: LfsStore | None = None

    async def receive_from_peer(
        self, link: BundleLink, project: ProjectId, local_commits: Sequence[str]
    ) -> None:
        request = self._request
        with link.open_transfer() as transfer:
            offer = await transfer.request_offer(request.task_id, request.commit, project, local_commits)
            files = await asyncio.to_thread(self._select_files, offer.files, offer.prerequisites)
            request.total_bytes = sum(file.size for file in files.values())
            try:
                for index, file in files.items():
                    await transfer.download_file(
                        index, file.size, self._directory / file.digest, self._add_progress
                    )
                await asyncio.to_thread(self._store_files, list(files.values()))
            finally:
                request.received_bytes = request.total_bytes = 0

    async def receive_from_clone(self, offer: Offer) -> None:
        def copy_files() -> None:
            files = self._select_files(offer.files, offer.prerequisites)
            for index, file in files.items():
                shutil.copyfile(offer.paths[index], self._directory / file.digest)
            self._store_files(list(files.values()))

        await asyncio.to_thread(copy_files)

    def _add_progress(self, byte_count: int) -> None:
        self._request.received_bytes += byte_count

    def _select_files(
        self, files: Sequence[BundleFile], prerequisites: Sequence[str]
    ) -> dict[int, BundleFile]:
        """Return the offered files that the clone lacks, by index, or raise BundleError."""
        selected, commit = {0: files[0]}, self._request.commit
        if len(files) > 1:
            self._lfs_store = lfs_store = LfsStore(self._git)
            selected |= {
                i: file for i, file in enumerate(files) if i and not lfs_store.get_path(file.digest).exists()
            }
        digests = {file.digest for file in selected.values()}
        if len(digests) < len(selected):
            raise BundleError(f"The offer of commit {commit[:12]} lists a file twice.")
        size = sum(file.size for file in selected.values())
        require_size(commit, size, self._max_bytes)
        if size > _MAX_UNCHECKED_BYTES:
            require_prerequisites(self._git, commit, prerequisites)
        self._directory.mkdir(parents=True, exist_ok=True)
        for path in self._directory.iterdir():
            if path.name not in digests:
                remove_file(path)
        return selected

    def _store_files(self, files: Sequence[BundleFile]) -> None:
        bundle, *lfs_objects = files
        try:
            for file in files:
                if compute_file_digest(self._directory / file.digest) != file.digest:
                    raise BundleError(
                        f"A file of commit {self._request.commit[:12]} does not match its digest."
                    )
            path, request = self._directory / bundle.digest, self._request
            import_bundle(self._git, path, request.task_id, request.commit, self._max_bytes)
        except BundleError:
            remove_tree(self._directory)
            raise
        for file in lfs_objects:
            assert self._lfs_store
            self._lfs_store.store_object(self._directory / file.digest, file.digest)
        remove_tree(self._directory)
