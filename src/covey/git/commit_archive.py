"""One file with a commit's bundle and the LFS objects that it adds, for a transport that carries files."""

import hashlib
import re
import shutil
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

from covey.git.bundle import BundleError, create_bundle, import_bundle, require_size
from covey.git.command import Git
from covey.git.lfs_objects import LfsStore

_BUNDLE_NAME = "commit.bundle"
_LFS_NAME_PATTERN = re.compile("[0-9a-f]{64}")


def create_archive(
    git: Git, commit: str, receiver_commits: Sequence[str], path: Path, max_bytes: int
) -> None:
    """Write `commit` to `path`, less the history of `receiver_commits`. `max_bytes` limits its size."""
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        sources = {_BUNDLE_NAME: Path(directory, _BUNDLE_NAME)}
        prerequisites = create_bundle(git, commit, receiver_commits, sources[_BUNDLE_NAME])
        store = LfsStore(git)
        sources |= {digest: store.get_path(digest) for digest in store.list_digests(commit, prerequisites)}
        require_size(commit, sum(source.stat().st_size for source in sources.values()), max_bytes)
        with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
            for name, source in sources.items():
                archive.write(source, name)


def import_archive(git: Git, path: Path, task_id: str, commit: str, max_bytes: int) -> None:
    """Store `commit` and its LFS objects. Raise BundleError, and store nothing, if any of them is invalid."""
    with tempfile.TemporaryDirectory(dir=path.parent) as directory:
        try:
            digests = _extract_archive(path, Path(directory), commit, max_bytes)
        except (zipfile.BadZipFile, EOFError) as error:
            raise BundleError(f"The archive of commit {commit[:12]} is invalid: {error}") from None
        import_bundle(git, Path(directory, _BUNDLE_NAME), task_id, commit)
        if digests:
            store = LfsStore(git)
            for digest in digests:
                store.store_object(Path(directory, digest), digest)


def _extract_archive(path: Path, directory: Path, commit: str, max_bytes: int) -> set[str]:
    """Extract `path` into `directory`, and return the digests of its LFS objects."""
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        require_size(commit, sum(member.file_size for member in members), max_bytes)
        digests = set(archive.namelist()) - {_BUNDLE_NAME}
        is_plain = all(
            member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & 1 for member in members
        )
        if _BUNDLE_NAME not in archive.namelist() or not (
            is_plain and all(map(_LFS_NAME_PATTERN.fullmatch, digests))
        ):
            raise zipfile.BadZipFile(f"it must hold only {_BUNDLE_NAME} and LFS objects, uncompressed.")
        for name in (_BUNDLE_NAME, *digests):
            with archive.open(name) as source, (directory / name).open("w+b") as target:
                shutil.copyfileobj(source, target)
                target.seek(0)
                if name in digests and hashlib.file_digest(target, "sha256").hexdigest() != name:
                    raise zipfile.BadZipFile(f"the LFS object {name[:12]} has another hash.")
    return digests
