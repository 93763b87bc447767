"""A run's files. Metadata is in the `artifacts` table, and content is in the blob store."""

import posixpath
from collections.abc import Sequence

from msgspec import Struct

from covey.hub.collaboration import staging, traces
from covey.hub.conversions import format_time, generate_id
from covey.hub.db.blob_store import hash_content
from covey.hub.db.statements import sanitize_text
from covey.hub.db.tables import Artifact, Assignment, Run, Task, artifacts, nodes, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_validation_error
from covey.hub.identity.authentication import Caller
from covey.hub.runs import permissions
from covey.hubclient.files import MAX_FILE_BYTES, MAX_FILES, ArtifactView, Attachment
from covey.hubclient.tasks import SubmissionView
from covey.protocol.canonical_json import replace_surrogates

_MAX_SESSION_TEXT_BYTES = 512 * 1024
_MAX_VERSIONS = 10 * MAX_FILES
_MAX_RUN_BYTES = 4 * 2**30
_CANDIDATES_DIRECTORY = "candidates"


class _Change(Struct):
    """A validated attachment. A deletion has no `sha256`, and a staged or copied file has no `content`."""

    filename: str
    artifact_type: str = "file"
    sha256: str = ""
    size: int = 0
    content: bytes | None = None
    base_id: str | None = None


def add_artifacts(
    tx: Transaction,
    run: Run,
    task_id: str,
    node_id: str | None,
    attachments: Sequence[Attachment],
    *,
    by_session: bool = False,
) -> list[ArtifactView]:
    """Store `attachments` in `run`. Idempotent for unchanged content. Requires the run's lock."""
    max_bytes = _MAX_SESSION_TEXT_BYTES if by_session else MAX_FILE_BYTES
    changes = _validate_attachments(tx, run, node_id, attachments, max_bytes)
    rows = _store_changes(tx, run, _read_rows(tx, run), task_id, node_id, changes)
    return [build_artifact_view(row, latest=bool(row.sha256)) for row in rows]


def submit_artifacts(
    tx: Transaction, run: Run, task: Task, assignment: Assignment, attachments: Sequence[Attachment]
) -> None:
    """Store the files of a result.

    Those of a panel task go to a directory of its own. If a file without a `base_id` was also written by
    another task since `assignment` began, both versions are kept.
    """
    changes = _validate_attachments(tx, run, assignment.node_id, attachments, MAX_FILE_BYTES)
    rows = _read_rows(tx, run)
    latest = {row.filename: row for row in rows}
    for change in changes:
        previous = latest.get(change.filename)
        # A repository run's bundles are found by name.
        if task.panel and not task.repository:
            change.filename, change.base_id = _get_candidate_prefix(task) + change.filename, None
        elif (
            change.base_id is None
            and previous
            and previous.task_id != task.id
            and previous.created_at > assignment.created_at
            and change.sha256
            and previous.sha256 not in ("", change.sha256)
        ):
            stem, extension = posixpath.splitext(change.filename)
            change.filename = f"{stem}.conflict-{len(rows)}{extension}"
    _store_changes(tx, run, rows, task.id, assignment.node_id, changes)


def adopt_candidate_files(tx: Transaction, run: Run, task: Task) -> None:
    """Apply the changes of the panel task `task` in place of any other's. The judge's own changes stay."""
    rows, prefix = _read_rows(tx, run), _get_candidate_prefix(task)
    panel_ids = {each.id for each in tasks.find_rows(tx, run_id=run.id, panel=task.panel)}
    latest = {row.filename: row for row in rows}
    originals = {row.filename: row for row in rows if row.task_id == run.id}
    sources = {
        name: originals.get(name)
        for name, row in latest.items()
        if row.task_id in panel_ids and not name.startswith(f"{_CANDIDATES_DIRECTORY}/")
    }
    sources |= {name.removeprefix(prefix): row for name, row in latest.items() if name.startswith(prefix)}
    changes = [
        _Change(name, source.type, source.sha256, source.size) if source else _Change(name)
        for name, source in sources.items()
        if name not in latest or latest[name].task_id in (run.id, *panel_ids)
    ]
    _store_changes(tx, run, rows, task.id, task.claimed_by, changes)


def copy_owner_files(tx: Transaction, source: Run, target: Run) -> None:
    """Give `target` the files that the owner added to `source`, except where it has one of that name."""
    rows = _read_rows(tx, target)
    latest = {row.filename: row for row in _read_rows(tx, source) if row.node_id is None}
    names = {row.filename for row in rows}
    changes = [
        _Change(name, row.type, row.sha256, row.size)
        for name, row in latest.items()
        if row.sha256 and name not in names
    ]
    _store_changes(tx, target, rows, target.id, None, changes)


def add_file_changes(tx: Transaction, run: Run, inputs: Sequence[SubmissionView]) -> None:
    """Set on each of `inputs` the names of the files that its task changed and deleted."""
    rows = _read_rows(tx, run)
    for item in inputs:
        hashes = {row.filename: row.sha256 for row in rows if row.task_id == item.task_id}
        item.changed_files = [name for name, sha256 in hashes.items() if sha256]
        item.deleted_files = [name for name, sha256 in hashes.items() if not sha256]


def get_reader_id(caller: Caller, run: Run) -> str | None:
    """Return the id whose files, besides the owner's, `caller` sees in a blind phase. None means all."""
    return None if permissions.is_owner(caller, run) else caller.node_id or caller.user.id


def is_artifact_visible(run: Run, row: Artifact, reader_id: str | None) -> bool:
    return reader_id is None or not permissions.is_blind(run) or row.node_id in (None, reader_id)


def list_artifacts(tx: Transaction, run: Run, reader_id: str | None) -> list[ArtifactView]:
    rows = [row for row in _read_rows(tx, run) if is_artifact_visible(run, row, reader_id)]
    latest = {row.filename: row.id for row in rows}
    return [build_artifact_view(row, latest[row.filename] == row.id) for row in rows if row.sha256]


def build_artifact_view(row: Artifact, latest: bool = True) -> ArtifactView:
    return ArtifactView(
        row.id,
        row.filename,
        row.type,
        row.size,
        row.sha256,
        row.node_id,
        row.task_id,
        format_time(row.created_at),
        latest,
    )


def try_decode_text(data: bytes) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return None


def _read_rows(tx: Transaction, run: Run) -> list[Artifact]:
    return artifacts.find_rows(tx, run_id=run.id, order="seq")


def _get_candidate_prefix(task: Task) -> str:
    return f"{_CANDIDATES_DIRECTORY}/{task.key}/"


def _validate_attachments(
    tx: Transaction, run: Run, node_id: str | None, attachments: Sequence[Attachment], max_bytes: int
) -> list[_Change]:
    staged_sizes = {}
    if any(attachment.staged_sha256 for attachment in attachments):
        user_id = nodes.require_row(tx, node_id).user_id if node_id else run.user_id
        staged_sizes = staging.read_staged_sizes(tx, user_id or "")
    changes = [_convert_attachment(attachment, staged_sizes) for attachment in attachments]
    if oversized := [change.filename for change in changes if change.size > max_bytes]:
        message = f"{oversized[0]!r} exceeds the limit of {max_bytes // 1024:,} KB."
        raise ApiError(413, "artifact_too_large", message, "Split it, or compress it.")
    return changes


def _convert_attachment(attachment: Attachment, staged_sizes: dict[str, int]) -> _Change:
    sources = (
        attachment.content,
        attachment.content_base64,
        attachment.staged_sha256,
        attachment.is_deleted or None,
    )
    if sum(source is not None for source in sources) != 1:
        raise build_validation_error(
            f"{attachment.filename!r} needs exactly one of content, content_base64, staged_sha256 and "
            "is_deleted."
        )
    change = _Change(sanitize_text(attachment.filename), attachment.artifact_type, base_id=attachment.base_id)
    if attachment.staged_sha256:
        if attachment.staged_sha256 not in staged_sizes:
            raise build_validation_error(
                f"The content of {attachment.filename!r} is not staged.", "Send it to /a2a/workspace/stage."
            )
        change.sha256, change.size = attachment.staged_sha256, staged_sizes[attachment.staged_sha256]
    elif not attachment.is_deleted:
        change.content = attachment.content_base64 or replace_surrogates(attachment.content or "").encode()
        change.sha256, change.size = hash_content(change.content), len(change.content)
    return change


def _store_changes(
    tx: Transaction,
    run: Run,
    rows: list[Artifact],
    task_id: str,
    node_id: str | None,
    changes: Sequence[_Change],
) -> list[Artifact]:
    """Append `changes` to the run's `rows`, and return the row of each. Nothing is written if it raises."""
    latest = {row.filename: row for row in rows}
    new_rows: list[Artifact] = []
    stored, contents = [], {}
    for change in changes:
        row = latest.get(change.filename)
        _require_current_base(change, row)
        if not row or (row.node_id, row.type, row.sha256) != (node_id, change.artifact_type, change.sha256):
            row = latest[change.filename] = Artifact(
                generate_id("artifact"),
                run.id,
                len(rows) + len(new_rows),
                task_id,
                node_id,
                change.filename,
                change.artifact_type,
                change.size,
                change.sha256,
                tx.now,
            )
            new_rows.append(row)
            if change.content is not None:
                contents[change.sha256] = change.content
        stored.append(row)
    if new_rows:
        _require_within_limits([*rows, *new_rows], sum(bool(row.sha256) for row in latest.values()))
    for content in contents.values():
        tx.blob_store.write_blob(content)
    artifacts.insert_rows(tx, *new_rows)
    for row in new_rows:
        traces.record_trace(tx, run, node_id, "artifact_uploaded", {"artifact_id": row.id})
    return stored


def _require_current_base(change: _Change, latest: Artifact | None) -> None:
    current_id, current_hash = (latest.id, latest.sha256) if latest and latest.sha256 else ("", "")
    if change.base_id not in (None, current_id) and change.sha256 != current_hash:
        hint = "Merge its latest version into yours, and send that version's artifact_id as base_id."
        raise ApiError(409, "files_changed", f"Another task has changed {change.filename!r}.", hint)


def _require_within_limits(rows: list[Artifact], file_count: int) -> None:
    for amount, limit, unit in (
        (file_count, MAX_FILES, "files"),
        (len(rows), _MAX_VERSIONS, "versions of its files"),
        (sum(row.size for row in rows), _MAX_RUN_BYTES, "bytes in all versions of its files"),
    ):
        if amount > limit:
            message = f"A run is limited to {limit:,} {unit}, and this one would have {amount:,}."
            raise ApiError(409, "artifact_limit", message, "Combine several files in one archive.")
