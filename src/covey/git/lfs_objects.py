"""The Git LFS content of a range of commits, which a bundle holds only as pointers."""

import itertools
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from covey.git.bundle import get_common_directory
from covey.git.command import Git
from covey.system.files import replace_path

_POINTER_PATTERN = re.compile(
    r"^version https://git-lfs\.github\.com/spec/v1\n(?:ext-.*\n)*oid sha256:([0-9a-f]{64})$", re.MULTILINE
)
_POINTER_FILTERS = ("--filter=blob:limit=1024", "--filter=object:type=blob", "--filter-provided-objects")
_BLOBS_PER_BATCH = 5_000


class LfsStore:
    """A clone's LFS objects, each named by the SHA-256 of its content. It needs no `git-lfs` program."""

    def __init__(self, git: Git) -> None:
        self._git = git
        self._directory = (
            get_common_directory(git) / (git.query("config", "lfs.storage") or "lfs") / "objects"
        )

    def get_path(self, digest: str) -> Path:
        return self._directory / digest[:2] / digest[2:4] / digest

    def list_digests(self, commit: str, prerequisites: Sequence[str]) -> list[str]:
        """Return the stored objects that `commit` and its ancestors since `prerequisites` add."""
        if not self._directory.is_dir():
            return []
        revisions = "".join(f"{each}\n" for each in (commit, *(f"^{each}" for each in prerequisites)))
        blobs = self._git.run(
            "rev-list",
            "--objects",
            "--no-object-names",
            *_POINTER_FILTERS,
            "--stdin",
            stdin=revisions.encode(),
        )
        digests: set[str] = set()
        for batch in itertools.batched(blobs.split(), _BLOBS_PER_BATCH, strict=False):
            contents = self._git.run("cat-file", "--batch", stdin="\n".join(batch).encode())
            digests.update(_POINTER_PATTERN.findall(contents))
        return sorted(digest for digest in digests if self.get_path(digest).is_file())

    def store_object(self, source: Path, digest: str) -> None:
        """Move in the file `source`, whose SHA-256 the caller has verified to be `digest`."""
        path = self.get_path(digest)
        path.parent.mkdir(parents=True, exist_ok=True)
        # A move between file systems is not atomic.
        replace_path(shutil.move(source, path.with_suffix(".tmp")), path)
