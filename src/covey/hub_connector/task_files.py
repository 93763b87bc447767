"""The files of a hub task: writes the run's files to its directory, and finds what its agent changed."""

import asyncio
import os
import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from covey.hub_connector import files
from covey.hub_connector.ignore_rules import IGNORE_FILE, is_cache_directory, is_ignored, read_ignore_file
from covey.hubclient.client import HubClient
from covey.hubclient.files import ArtifactView, Attachment, IgnoreRules, iter_download_batches

_EXCLUDED_NAMES = (".git", ".DS_Store")


class FileVersion(Struct, array_like=True):
    """The hub's file from which a local one was written. This system may not allow its `filename`."""

    filename: str
    artifact_id: str


class TaskInputs(Struct):
    """The run's files in a task's directory, by local name."""

    fingerprints: dict[str, str]
    versions: dict[str, FileVersion]

    def add_file(self, local_name: str, file: ArtifactView, fingerprint: str) -> None:
        self.fingerprints[local_name] = fingerprint
        self.versions[local_name] = FileVersion(file.filename, file.artifact_id)


async def download_inputs(
    hub: HubClient, task_id: str, run_files: Sequence[ArtifactView], directory: Path, inputs: TaskInputs
) -> None:
    """Write the latest of `run_files` to `directory`, and record each in `inputs` as it is written."""

    def write_batch(batch: Sequence[ArtifactView], contents: Sequence[bytes]) -> None:
        for file, content in zip(batch, contents, strict=True):
            path = files.write_file_safely(
                directory, file.filename, content, artifact_type=file.artifact_type
            )
            inputs.add_file(
                path.relative_to(directory).as_posix(), file, files.compute_fingerprint(path, content)
            )

    for batch in iter_download_batches(file for file in run_files if file.latest):
        await asyncio.to_thread(write_batch, batch, await hub.download_files(task_id, batch))


def collect_changes(
    directory: Path, inputs: TaskInputs, rule_sets: Sequence[IgnoreRules]
) -> list[Attachment]:
    """Return the files in `directory` that were added, changed or deleted since `inputs` were written.

    As in git, `rule_sets` and the directory's own ignore files apply only to new files.
    """
    # Removing the whole directory is cleaning up, and not a request to delete every file of the run.
    if directory.is_symlink() or not directory.is_dir():
        return []
    tracked_names = {*inputs.fingerprints, *list_parent_names(inputs.fingerprints)}
    paths_by_name = dict(_iter_files(directory, "", list(rule_sets), tracked_names, is_excluded=False))
    changes = files.read_attachments(paths_by_name, inputs.fingerprints)
    for change in changes:
        if version := inputs.versions.get(change.filename):
            change.filename, change.base_id = version.filename, version.artifact_id
        elif change.filename not in inputs.fingerprints:
            change.base_id = ""
    deletions = [
        Attachment(filename=version.filename, base_id=version.artifact_id, is_deleted=True)
        for name, version in inputs.versions.items()
        if name not in paths_by_name and not has_symlink(directory, name)
    ]
    return deletions + changes


def list_parent_names(names: Collection[str]) -> set[str]:
    """Return the name of every directory that contains one of `names`."""
    return {name[:index] for name in names for index, character in enumerate(name) if character == "/"}


def has_symlink(directory: Path, name: str) -> bool:
    """Return whether the entry `name` of `directory`, or a directory on the way to it, is a symlink."""
    return any((directory / each).is_symlink() for each in (name, *list_parent_names([name])))


def list_files_with_markers(changes: Sequence[Attachment], conflicts: Mapping[str, str]) -> list[str]:
    """Return the names in `conflicts` of the files that still have a conflict marker."""
    return [
        change.filename
        for change in changes
        if change.filename in conflicts and files.CONFLICT_MARKER.search(change.content_base64 or b"")
    ]


def _iter_files(
    directory: Path, name: str, rule_sets: list[IgnoreRules], tracked_names: set[str], *, is_excluded: bool
) -> Iterator[tuple[str, Path]]:
    """Yield regular files. Symlinks are skipped, since they could point outside the directory."""
    if not (directory / IGNORE_FILE).is_symlink():
        rule_sets = rule_sets + read_ignore_file(directory / IGNORE_FILE, name)
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        path, entry_name = Path(entry.path), posixpath.join(name, entry.name)
        is_directory, is_tracked = entry.is_dir(follow_symlinks=False), entry_name in tracked_names
        if is_tracked and entry.is_file(follow_symlinks=False):
            yield entry_name, path
            continue
        is_skipped = is_excluded or entry.name in _EXCLUDED_NAMES
        is_skipped = is_skipped or is_ignored(entry_name, rule_sets, is_directory=is_directory)
        if is_directory and (is_tracked or not (is_skipped or is_cache_directory(path))):
            yield from _iter_files(path, entry_name, rule_sets, tracked_names, is_excluded=is_skipped)
        elif entry.is_file(follow_symlinks=False) and not is_skipped:
            yield entry_name, path
