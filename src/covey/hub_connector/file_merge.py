"""Merges a task's changes with those that other tasks stored on the hub meanwhile, as a git rebase does."""

import asyncio
import contextlib
import difflib
import posixpath
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from covey.git.command import run_standalone_git
from covey.hub_connector import files
from covey.hub_connector.task_files import TaskInputs, has_symlink
from covey.hubclient.client import HubClient
from covey.hubclient.files import EXECUTABLE, ArtifactView, Attachment, iter_download_batches
from covey.system.files import remove_file

_GIT_TIMEOUT_SECONDS = 60
_MAX_CONFLICT_STATUS = 127
"""`git merge-file` exits with the number of conflicts, up to this."""
_MIN_RENAME_SIMILARITY = 0.5


class FileState(Struct, frozen=True):
    """The content and the executable bit of one version of a file."""

    content: bytes
    is_executable: bool = False

    @property
    def artifact_type(self) -> str:
        return EXECUTABLE if self.is_executable else "file"


type Changes = dict[str, FileState | None]
"""Files by their name on the hub. None is a deletion."""


class MergeResult(Struct):
    """The task's changes relative to the hub's current files, and a description of each conflict by name."""

    changes: list[Attachment]
    conflicts: dict[str, str]


async def merge_hub_changes(
    hub: HubClient, task_id: str, directory: Path, inputs: TaskInputs, own_changes: Sequence[Attachment]
) -> MergeResult | None:
    """Update `directory` and `inputs` to the hub's current files. Return None if none has changed."""
    run_files = await hub.list_files(task_id)
    current = {file.filename: file for file in run_files if file.latest}
    base_ids = {version.filename: version.artifact_id for version in inputs.versions.values()}
    updated = [file for name, file in current.items() if base_ids.get(name) != file.artifact_id]
    ours: Changes = {
        change.filename: None
        if change.is_deleted
        else FileState(change.content_base64 or b"", change.artifact_type == EXECUTABLE)
        for change in own_changes
    }
    theirs: Changes = dict.fromkeys(base_ids.keys() - current.keys())
    theirs |= await _download_states(hub, task_id, updated)
    if not theirs:
        return None
    contested_ids = {base_ids.get(name) for name in ours.keys() & theirs.keys()}
    base = await _download_states(
        hub, task_id, [file for file in run_files if file.artifact_id in contested_ids]
    )
    new_names = (ours.keys() | theirs.keys()) - base_ids.keys()
    merged, conflicts = await asyncio.to_thread(_TreeMerger(base, ours, theirs, new_names).merge_trees)
    await asyncio.to_thread(_update_directory, directory, inputs, merged, ours, theirs, current)
    changes = [
        _build_attachment(name, state, current.get(name))
        for name, state in (ours | merged).items()
        if name not in theirs or state != theirs[name]
    ]
    return MergeResult(changes, conflicts)


class _TreeMerger:
    """`base` has the files that both sides changed, and `new_names` those that either side added."""

    def __init__(
        self, base: Mapping[str, FileState], ours: Changes, theirs: Changes, new_names: set[str]
    ) -> None:
        self._base, self._ours, self._theirs, self._new_names = base, ours, theirs, new_names
        self._merged = dict(theirs)
        self._conflicts: dict[str, str] = {}

    def merge_trees(self) -> tuple[Changes, dict[str, str]]:
        """Return the new state of each file that must be written, and the conflicts."""
        for name in sorted(self._ours.keys() & self._theirs.keys()):
            base, ours, theirs = self._base.get(name, FileState(b"")), self._ours[name], self._theirs[name]
            if ours == theirs:
                continue
            if ours and theirs:
                self._merge_file(name, base, ours, theirs)
            elif theirs and (renamed := self._find_rename(base, self._ours, self._theirs)):
                self._merged[name] = None
                self._merge_file(renamed[0], base, renamed[1], theirs)
            elif ours and (renamed := self._find_rename(base, self._theirs, self._ours)):
                self._merge_file(renamed[0], base, ours, renamed[1])
            else:
                self._merged[name] = ours or theirs
                self._conflicts[name] = (
                    "another step deleted it, and your version is here. Keep it or delete it"
                    if ours
                    else "you deleted it, and another step's newer version is here. Keep it or delete it"
                )
        return self._merged, self._conflicts

    def _find_rename(
        self, base: FileState, side: Changes, other_side: Changes
    ) -> tuple[str, FileState] | None:
        """Return the file that only `side` added and that most resembles `base`, if any does."""
        matcher = difflib.SequenceMatcher(None, [], base.content.splitlines())

        def compute_similarity(candidate: tuple[str, FileState]) -> float:
            matcher.set_seq1(candidate[1].content.splitlines())
            return matcher.quick_ratio()

        candidates = [
            (name, state)
            for name in sorted(self._new_names - other_side.keys())
            if (state := side.get(name)) and base.content.strip()
        ]
        best = max(candidates, key=compute_similarity, default=None)
        if best is None or compute_similarity(best) < _MIN_RENAME_SIMILARITY:
            return None
        self._new_names.remove(best[0])
        return best

    def _merge_file(self, name: str, base: FileState, ours: FileState, theirs: FileState) -> None:
        is_executable = (
            theirs.is_executable if ours.is_executable == base.is_executable else ours.is_executable
        )
        content, is_clean = _merge_content(base.content, ours.content, theirs.content)
        if content is None:
            stem, extension = posixpath.splitext(name)
            self._merged[copy_name := f"{stem}.theirs{extension}"] = theirs
            self._conflicts[name] = f"your version is here, and the other is {copy_name}. Leave one file"
        elif not is_clean:
            self._conflicts[name] = (
                "edit it to keep the intent of both sides, and remove the conflict markers"
            )
        self._merged[name] = FileState(ours.content if content is None else content, is_executable)


def _merge_content(base: bytes, ours: bytes, theirs: bytes) -> tuple[bytes | None, bool]:
    """Return the merged content and whether it has no conflict. It is None if git cannot merge the files."""
    if ours in (base, theirs) or theirs == base:
        return (theirs if ours == base else ours), True
    with tempfile.TemporaryDirectory(prefix="covey-merge-") as directory:
        contents_by_name = {"yours": ours, "original": base, "another step's": theirs}
        for name, content in contents_by_name.items():
            Path(directory, name).write_bytes(content)
        try:
            arguments = "merge-file", "--stdout", "--diff3", *contents_by_name
            result = run_standalone_git(directory, *arguments, timeout_seconds=_GIT_TIMEOUT_SECONDS)
        except OSError, subprocess.TimeoutExpired:
            return None, False
    return result.stdout if 0 <= result.returncode <= _MAX_CONFLICT_STATUS else None, result.returncode == 0


def _update_directory(
    directory: Path,
    inputs: TaskInputs,
    merged: Changes,
    ours: Changes,
    theirs: Changes,
    current: Mapping[str, ArtifactView],
) -> None:
    local_names = {version.filename: name for name, version in inputs.versions.items()}
    # Remove first, since a file may replace a directory or the reverse.
    for name in merged:
        local_name = local_names.get(name) or "/".join(files.sanitise_path(name))
        is_known = name in local_names or name in ours
        if is_known and not has_symlink(directory, local_name) and (directory / local_name).is_file():
            remove_file(directory / local_name)
        if name in theirs and name in local_names:
            del inputs.versions[local_name], inputs.fingerprints[local_name]
    for name, state in merged.items():
        local_name = local_names.get(name) or "/".join(files.sanitise_path(name))
        if state:
            with contextlib.suppress(OSError):
                if not has_symlink(directory, local_name):
                    (directory / local_name).rmdir()
            path = files.write_file_safely(
                directory, local_name, state.content, artifact_type=state.artifact_type
            )
            local_name = path.relative_to(directory).as_posix()
        if upstream := theirs.get(name):
            inputs.add_file(
                local_name, current[name], files.format_fingerprint(upstream.artifact_type, upstream.content)
            )


def _build_attachment(name: str, state: FileState | None, base: ArtifactView | None) -> Attachment:
    base_id = base.artifact_id if base else ""
    if state is None:
        return Attachment(filename=name, base_id=base_id, is_deleted=True)
    return Attachment(
        filename=name, artifact_type=state.artifact_type, content_base64=state.content, base_id=base_id
    )


async def _download_states(
    hub: HubClient, task_id: str, run_files: Sequence[ArtifactView]
) -> dict[str, FileState]:
    return {
        file.filename: FileState(content, file.artifact_type == EXECUTABLE)
        for batch in iter_download_batches(run_files)
        for file, content in zip(batch, await hub.download_files(task_id, batch), strict=True)
    }
