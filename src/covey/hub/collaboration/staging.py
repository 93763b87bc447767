"""File contents that a user uploads ahead of a request whose attachments do not fit in one body.

They are rows of `artifacts` with a `run_id` of their own for each user, so that knowing a file's hash never
gives access to another user's file.
"""

from collections.abc import Sequence

from covey.hub.conversions import generate_id
from covey.hub.db.tables import STAGING_PREFIX, Artifact, artifacts
from covey.hub.db.transaction import Transaction
from covey.hubclient.files import MAX_FILES, MAX_TOTAL_BYTES

_MAX_STAGED_BYTES, _MAX_STAGED_FILES = 4 * MAX_TOTAL_BYTES, 4 * MAX_FILES


def stage_contents(tx: Transaction, user_id: str, contents: Sequence[bytes]) -> None:
    """Store `contents` for `user_id`, and discard that user's oldest staged files beyond the limits."""
    scope = STAGING_PREFIX + user_id
    new_rows = [
        Artifact(generate_id("artifact"), scope, 0, "", None, "", "", len(content), sha256, tx.now)
        for content, sha256 in zip(contents, map(tx.blob_store.write_blob, contents), strict=True)
    ]
    artifacts.insert_rows(tx, *new_rows)
    total_bytes = 0
    for index, row in enumerate(artifacts.find_rows(tx, run_id=scope, order="-created_at")):
        total_bytes += row.size
        if total_bytes > _MAX_STAGED_BYTES or index >= _MAX_STAGED_FILES:
            artifacts.delete_rows(tx, artifacts.c.run_id == scope, artifacts.c.created_at <= row.created_at)
            return


def read_staged_sizes(tx: Transaction, user_id: str) -> dict[str, int]:
    """Return the size of each file that `user_id` has staged, by its SHA-256."""
    return {row.sha256: row.size for row in artifacts.find_rows(tx, run_id=STAGING_PREFIX + user_id)}
