"""Writes one commit to a git bundle, and imports such a bundle from another machine.

`git fetch` and `git bundle unbundle` are not used: before git 2.46 neither runs fsck on a bundle, and both
leave the objects of a bundle that they refuse.
"""

import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

import msgspec

from covey.errors import CoveyError
from covey.git.checkout import find_checkout
from covey.git.command import Git, GitError, build_git_error
from covey.git.repository import get_task_slug
from covey.system.files import remove_tree, replace_path

COMMIT_REF_PREFIX = "refs/covey/commits/"
"""A bundle names its commit by this prefix and the hash. In a clone, the task's name comes between them."""
DEFAULT_MAX_BUNDLE_BYTES = 1024**3
MAX_PREREQUISITES = 1_000

_HASH_PATTERN = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_SIGNATURES = {40: b"# v2 git bundle\n", 64: b"# v3 git bundle\n@object-format=sha256\n"}
"""By the length of a hash."""
_DENSE_SAMPLE_COUNT = 8
_MAX_HEADER_LINE_BYTES = 4096
_MAX_UNPACKED_BYTES = 64 * 1024
"""A smaller bundle is stored as loose objects, since a pack for each task would slow every git command."""
# Larger files are streamed, without a search for deltas, which bounds git's memory.
_PACK_OPTIONS = ("-c", "core.bigFileThreshold=16m")
_UNSHALLOW_HINT = "Run `git fetch --unshallow` there."


class BundleError(CoveyError):
    """A bundle was refused or cannot be made. The repository is unchanged.

    `code` is `invalid_bundle`, `bundle_too_large`, `missing_prerequisite`, `shallow_history` or `has_secret`.
    """

    code = "invalid_bundle"


def get_commit_ref(task_id: str, commit: str) -> str:
    return f"{COMMIT_REF_PREFIX}{get_task_slug(task_id)}/{commit}"


def keep_commit(git: Git, task_id: str, commit: str) -> str:
    """Give `commit` a ref that is no branch, so that `git gc` keeps it, and return that ref."""
    git.run("update-ref", ref := get_commit_ref(task_id, commit), commit)
    return ref


def is_commit_hash(text: str) -> bool:
    return _HASH_PATTERN.fullmatch(text) is not None


def filter_local_commits(git: Git, commits: Iterable[str]) -> list[str]:
    """Return those of `commits`, which may be any text from a peer, that are hashes of local commits."""
    if not (hashes := list(dict.fromkeys(filter(is_commit_hash, commits)))):
        return []
    # A partial clone would otherwise ask its remote for each one that it lacks.
    git = _with_environment(git, GIT_NO_LAZY_FETCH="1")
    output = git.run("cat-file", "--batch-check=%(objecttype) %(objectname)", stdin=_join_lines(hashes))
    lines = set(output.splitlines())
    return [commit for commit in hashes if f"commit {commit}" in lines]


def sample_history(git: Git, revision: str, max_depth: int) -> list[str]:
    """Return `revision`, and ancestors at growing distances up to `max_depth`, for a sender to omit."""
    history = (git.query("rev-list", "--first-parent", f"-{max_depth + 1}", revision, "--") or "").split()
    indexes = {
        *range(_DENSE_SAMPLE_COUNT),
        *(2**exponent for exponent in range(max_depth.bit_length())),
        len(history) - 1,
    }
    return [commit for index, commit in enumerate(history) if index in indexes]


def create_bundle(git: Git, commit: str, receiver_commits: Iterable[str], path: Path) -> list[str]:
    """Write `commit` to `path`, less the history of `receiver_commits`, and return the prerequisites.

    Those of `receiver_commits` that this repository lacks are ignored. The prerequisites are the commits that
    the bundle omits and builds on. No ref changes.
    """
    if not is_commit_hash(commit):
        raise BundleError(f"{commit[:80]!r} is not the hash of a commit.")
    revisions = [commit, *(f"^{each}" for each in receiver_commits if is_commit_hash(each))]
    listing = _with_environment(git, GIT_NO_LAZY_FETCH="1").run(
        "rev-list", "--boundary", "--ignore-missing", "--stdin", stdin=_join_lines(revisions)
    )
    lines = listing.split()
    # The listing is empty if the receiver has `commit` itself.
    prerequisites = [line[1:] for line in lines if line.startswith("-")] if lines else [commit]
    if not _read_shallow_commits(git).isdisjoint(lines):
        message = f"The clone that has commit {commit[:12]} is shallow, and lacks history that must be sent."
        raise BundleError(message, code="shallow_history", hint=_UNSHALLOW_HINT)
    header = _join_lines(
        [*(f"-{each} " for each in prerequisites), f"{commit} {COMMIT_REF_PREFIX}{commit}", ""]
    )
    # One thread makes the bytes repeatable, so that an interrupted transfer can resume from a new bundle.
    arguments = (
        "pack-objects",
        "--quiet",
        "--revs",
        "--thin",
        "--delta-base-offset",
        "--threads=1",
        "--stdout",
    )
    with path.open("wb", buffering=0) as file:
        file.write(_SIGNATURES[len(commit)] + header)
        result = git.with_options(*_PACK_OPTIONS, "-c", "pack.compression=1").run_unchecked(
            *arguments, stdin=_join_lines([commit, *(f"^{each}" for each in prerequisites)]), stdout_file=file
        )
    if not result.succeeded:
        path.unlink()
        raise build_git_error(arguments, result)
    return prerequisites


def import_bundle(
    git: Git, path: Path, task_id: str, commit: str, max_bytes: int = DEFAULT_MAX_BUNDLE_BYTES
) -> str:
    """Verify that the bundle at `path` holds `commit` and no other ref, store it, and return its ref.

    Raise BundleError otherwise. The objects stay in a quarantine directory until they have passed fsck and
    the connectivity check. No hook or filter runs.
    """
    if not is_commit_hash(commit):
        raise BundleError(f"{commit[:80]!r} is not the hash of a commit.")
    size = path.stat().st_size
    require_size(commit, size, max_bytes)
    objects_directory = get_common_directory(git) / "objects"
    # Unbuffered, so that git reads on from the end of the header.
    with path.open("rb", buffering=0) as file:
        require_prerequisites(git, commit, _read_header(file, commit))
        # `git gc` removes a directory with this prefix that a crash has left.
        quarantine = Path(tempfile.mkdtemp(prefix="tmp_objdir-covey-", dir=objects_directory))
        try:
            _verify_pack(git, file, size, commit, quarantine)
            _move_objects(quarantine, objects_directory)
        finally:
            remove_tree(quarantine)
    return keep_commit(git, task_id, commit)


def remove_merged_commit_refs(git: Git, branch: str) -> None:
    """Delete the refs of the imported commits that `branch` contains."""
    _remove_listed_refs(git, f"--merged=refs/heads/{branch}", COMMIT_REF_PREFIX)


def remove_commit_refs(git: Git, commits: Iterable[str]) -> None:
    if patterns := [f"{COMMIT_REF_PREFIX}*/{commit}" for commit in commits]:
        _remove_listed_refs(git, *patterns)


def require_size(commit: str, size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise BundleError(
            f"The bundle of commit {commit[:12]} is {size:,} bytes, and the limit is {max_bytes:,}.",
            code="bundle_too_large",
            details={"size": size, "limit": max_bytes},
        )


def require_prerequisites(git: Git, commit: str, prerequisites: Sequence[str]) -> None:
    """Raise BundleError unless a bundle of `commit` with `prerequisites` would join this clone's history."""
    missing = sorted(set(prerequisites) - set(filter_local_commits(git, prerequisites)))
    if (missing or not prerequisites) and _read_shallow_commits(git):
        message = f"The clone that needs commit {commit[:12]} is shallow, and lacks the history under it."
        raise BundleError(message, code="shallow_history", hint=_UNSHALLOW_HINT)
    if missing:
        raise BundleError(
            f"Commit {commit[:12]} builds on {missing[0][:12]}, which is not in this clone.",
            code="missing_prerequisite",
            details={"commits": missing},
        )


def get_common_directory(git: Git) -> Path:
    if (checkout := find_checkout(git.directory)) is None:
        raise GitError(f"{git.directory} is not in a git repository.")
    return checkout.repository


def _remove_listed_refs(git: Git, *filters: str) -> None:
    if commands := git.run("for-each-ref", "--format=delete %(refname)", *filters):
        git.run("update-ref", "--stdin", stdin=_join_lines([commands]))


def _read_header(file: IO[bytes], commit: str) -> list[str]:
    """Read up to the pack, and return the prerequisites."""
    signature = _SIGNATURES[len(commit)]
    if file.read(len(signature)) != signature:
        raise BundleError(f"The file for commit {commit[:12]} is not a git bundle.")
    prerequisites: list[str] = []
    while (line := file.readline(_MAX_HEADER_LINE_BYTES)).startswith(b"-"):
        prerequisites.append(line[1:].partition(b" ")[0].strip().decode(errors="replace"))
        if not is_commit_hash(prerequisites[-1]) or len(prerequisites) > MAX_PREREQUISITES:
            raise BundleError(f"The bundle of commit {commit[:12]} has invalid prerequisites.")
    ref = COMMIT_REF_PREFIX + commit
    if line != f"{commit} {ref}\n".encode() or file.read(1) != b"\n":
        raise BundleError(f"The bundle must have exactly one ref, {ref}, at that commit.")
    return prerequisites


def _verify_pack(git: Git, file: IO[bytes], size: int, commit: str, quarantine: Path) -> None:
    (quarantine / "pack").mkdir()
    (quarantine / "info").mkdir()
    (quarantine / "info" / "alternates").write_bytes(b"..\n")
    git = _with_environment(git.with_options(*_PACK_OPTIONS), GIT_OBJECT_DIRECTORY=os.fspath(quarantine))
    is_small = size <= _MAX_UNPACKED_BYTES
    arguments = ("unpack-objects", "-q") if is_small else ("index-pack", "--stdin", "--fix-thin")
    try:
        if not (result := git.run_unchecked(*arguments, "--strict", stdin_file=file)).succeeded:
            raise build_git_error(arguments, result)
        git.run("rev-list", "--objects", "--quiet", commit, "--not", "--all")
    except GitError as error:
        raise BundleError(f"The bundle of commit {commit[:12]} failed verification: {error}") from None
    if not filter_local_commits(git, [commit]):
        raise BundleError(f"The bundle's object {commit[:12]} is not a commit.")


def _move_objects(quarantine: Path, objects_directory: Path) -> None:
    # git finds a pack by its index, so that comes last.
    for source in sorted(quarantine.glob("*/*"), key=lambda path: path.suffix == ".idx"):
        target = objects_directory / source.relative_to(quarantine)
        if source.parent.name != "info" and not target.exists():
            target.parent.mkdir(exist_ok=True)
            replace_path(source, target)


def _read_shallow_commits(git: Git) -> set[str]:
    try:
        return set((get_common_directory(git) / "shallow").read_text("ascii").split())
    except FileNotFoundError:
        return set()


def _with_environment(git: Git, **variables: str) -> Git:
    return msgspec.structs.replace(git, environment={**git.environment, **variables})


def _join_lines(lines: Iterable[str]) -> bytes:
    return "".join(f"{line}\n" for line in lines).encode()
