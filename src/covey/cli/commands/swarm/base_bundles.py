"""Bundles the base commit of a repository run for the workers' clones that lack it."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from covey.git.bundle import BundleError, filter_local_commits
from covey.git.commit_archive import create_archive
from covey.git.repository import Repository
from covey.hubclient.commit_files import split_archive
from covey.hubclient.files import Attachment
from covey.protocol.repository_runs import MAX_BUNDLE_BYTES, Clone, RunRepository


class BaseBundler:
    """A clone that cannot be served is reported to `warn` once, and is not offered the run's steps."""

    def __init__(self, repository: Repository, warn: Callable[[str], None]) -> None:
        self._repository = repository
        self._warn = warn
        self._unserved_clones: list[Clone] = []

    def bundle_base(
        self, run: RunRepository, clones: Sequence[Clone]
    ) -> tuple[dict[str, str], list[Attachment]]:
        """Return the new sources for `clones`, with their files. Any over the size limit are left out."""
        sources: dict[str, str] = {}
        attachments: list[Attachment] = []
        for clone in clones:
            served_run = msgspec.structs.replace(run, sources=run.sources | sources)
            if served_run.find_base_bundle(clone) is not None or clone in self._unserved_clones:
                continue
            try:
                commit, chunks = self._bundle_for_clone(run.base, clone)
            except BundleError as error:
                self._unserved_clones.append(clone)
                self._warn(f"A worker's clone is left out until it has {run.base[:12]}. {error}")
                continue
            files = [*attachments, *chunks]
            if not attachments or sum(len(file.content_base64 or b"") for file in files) <= MAX_BUNDLE_BYTES:
                attachments, sources[commit] = files, chunks[0].filename if chunks else ""
        return sources, attachments

    def _bundle_for_clone(self, base: str, clone: Clone) -> tuple[str, list[Attachment]]:
        """Return the commit of `clone` that is nearest to `base`, and the bundle of what it lacks."""
        git = self._repository.git
        if not (shared_commits := filter_local_commits(git, clone.commits)):
            raise BundleError("It has no known commit in common with this one.")
        distances = {
            commit: int(git.run("rev-list", "--count", f"{commit}..{base}")) for commit in shared_commits
        }
        nearest = min(distances, key=distances.__getitem__)
        if distances[nearest] == 0:
            return nearest, []
        with tempfile.TemporaryDirectory(prefix="covey-") as directory:
            create_archive(git, base, [nearest], path := Path(directory, "base.zip"), MAX_BUNDLE_BYTES)
            return nearest, split_archive(f"commits/base-after-{nearest[:12]}.zip", path.read_bytes())
