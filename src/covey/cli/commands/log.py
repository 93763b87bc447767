"""`covey log`: the shared context, then each new audit entry as it is made."""

import contextlib
import sqlite3
import time
from pathlib import Path

import click

from covey.cli.output import sanitize_text
from covey.config.endpoint import DATABASE_FILE
from covey.config.peers import read_identity
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.node.report.audit import format_audit_entry
from covey.node.state.journal import read_entries_after
from covey.node.storage.database import Store
from covey.node.team_file import read_all_peers
from covey.protocol.identity import Identity

_POLL_SECONDS = 0.5
_RECENT_ENTRIES = 200


@click.command("log")
@click.option("--follow/--no-follow", default=True, help="Keep printing new entries (the default).")
def show_log(follow: bool) -> None:
    """Print the shared state report and follow its audit trail."""
    state_directory = StateDirectory.from_environment()
    saved_identity, database = read_identity(state_directory), Path(state_directory.get_path(DATABASE_FILE))
    if saved_identity is None or not database.exists():
        raise CoveyError("Nothing has happened yet. Start the node with `covey up`.")
    identity = Identity(saved_identity.seed)
    peers = read_all_peers(state_directory)
    report_path = Path(state_directory.get_path("shared_context.md"))
    state = (
        report_path.read_text("utf-8", "replace").partition("\n## Audit Trail\n")[0]
        if report_path.exists()
        else ""
    )
    click.echo(sanitize_text(f"{state}\n## Audit Trail\n"))
    # Read the journal and not the report: it is append-only, so no entry is missed, split or shown twice.
    with contextlib.closing(sqlite3.connect(f"{database.as_uri()}?mode=ro", uri=True)) as connection:
        store = Store(connection)
        last_seq = (store.read_value("SELECT max(seq) FROM journal") or 0) - _RECENT_ENTRIES
        while True:
            entries = read_entries_after(store, last_seq, 1000)
            peers = read_all_peers(state_directory) if entries else peers
            for last_seq, event in entries:  # noqa: B007 - the next round starts from it
                click.echo(
                    sanitize_text(format_audit_entry(event, identity.node_id, peers.describe_node)), nl=False
                )
            if not entries:
                if not follow:
                    return
                time.sleep(_POLL_SECONDS)
