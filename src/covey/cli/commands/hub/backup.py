"""`covey hub copy`, `backup` and `restore`."""

from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

import click

from covey.cli.commands.hub.database import database_option, open_hub, reject_blank_value, require_hub_extra
from covey.errors import CoveyError

if TYPE_CHECKING:
    from covey.hub.admin.snapshots import CopyCounts, Snapshot
    from covey.hub.core.hub import Hub

replace_option = click.option(
    "--replace", is_flag=True, help="Replace the hub in the destination database, after backing it up."
)
skip_lost_files_option = click.option(
    "--skip-lost-files", is_flag=True, help="Skip files that are missing from the file store."
)


@click.command("backup")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@skip_lost_files_option
@database_option
def back_up_hub(file: Path, skip_lost_files: bool, database: str | None) -> None:
    """Write a consistent snapshot of the hub to FILE. The hub may be running."""
    if not file.parent.is_dir():
        raise CoveyError(f"There is no directory {file.parent}.", code="directory_not_found")
    with open_hub(database, "read") as hub:
        from covey.hub.admin import archive, snapshots

        _require_nonempty(hub)
        if file.exists():
            # Only an earlier backup may be overwritten. This raises for any other file.
            with archive.open_archive(file):
                pass
        with snapshots.open_snapshot(hub, skip_lost_files=skip_lost_files) as snapshot:
            click.echo(f"Wrote {_format_counts(archive.write_archive(snapshot, file))} to {file}")


@click.command("restore")
@click.argument("file", type=click.Path(exists=True, dir_okay=False, path_type=Path))
@replace_option
@database_option
def restore_hub(file: Path, replace: bool, database: str | None) -> None:
    """Restore a backup atomically into SQLite or PostgreSQL. The hub may be running."""
    require_hub_extra()
    from covey.hub.admin import archive

    with archive.open_archive(file) as snapshot:
        is_replacing = _check_target(database, replace)
        click.echo(f"Restored {_load_snapshot(snapshot, database, is_replacing, is_backup=True)}")


@click.command("copy")
@click.option(
    "--to", "target", required=True, metavar="URL", callback=reject_blank_value, help="The new database."
)
@click.option(
    "--files-to",
    metavar="LOCATION",
    callback=reject_blank_value,
    help="A directory or an s3:// URL.  [default: the hub_files setting]",
)
@replace_option
@skip_lost_files_option
@database_option
def copy_hub(
    target: str, files_to: str | None, skip_lost_files: bool, replace: bool, database: str | None
) -> None:
    """Copy a stopped hub and its files to another database. The source is unchanged."""
    with open_hub(database, "read") as source:
        from covey.hub.admin import presence, snapshots

        _require_nonempty(source)
        if presence.is_database_served(source):
            raise CoveyError(
                "The hub is running, and its writes during the copy would be lost.",
                code="hub_running",
                hint="Stop it first; `covey stop` stops one that the node hosts.",
            )
        is_replacing = _check_target(target, replace, source)
        with snapshots.open_snapshot(source, skip_lost_files=skip_lost_files) as snapshot:
            click.echo(f"Copied {_load_snapshot(snapshot, target, is_replacing, files_to, is_backup=False)}")
    extra_setting = " and hub_files" if files_to else ""
    click.echo(f"To serve it from there, set hub_database{extra_setting} with `covey config set`.")


def _load_snapshot(
    snapshot: Snapshot,
    database: str | None,
    is_replacing: bool,
    hub_files: str | None = None,
    *,
    is_backup: bool,
) -> str:
    """Load `snapshot` into `database`, and return a description of what was written where."""
    from covey.hub.admin import archive, snapshots

    with (
        snapshots.migrate_snapshot(snapshot) as migrated_snapshot,
        open_hub(database, "create", hub_files=hub_files) as hub,
    ):

        def save_replaced(replaced: Snapshot) -> None:
            hub.state_directory.ensure_exists()
            path = Path(
                hub.state_directory.get_path(f"replaced-hub-{datetime.now(UTC):%Y%m%dT%H%M%S.%fZ}.zip")
            )
            saved_counts = archive.write_archive(replaced, path)
            click.echo(f"Saved the previous hub, {_format_counts(saved_counts)}, to {path}")

        counts = snapshots.restore_snapshot(
            hub, migrated_snapshot, save_replaced if is_replacing else None, is_backup=is_backup
        )
        return f"{_format_counts(counts)} to {hub.database.name}"


def _check_target(database: str | None, replace: bool, source: Hub | None = None) -> bool:
    """Return whether a hub in `database` will be replaced. Raise if it must not be. Nothing is modified."""
    from covey.hub.admin import snapshots

    try:
        with open_hub(database, "read") as hub:
            if source and hub.blob_store.namespace == source.blob_store.namespace:
                raise CoveyError(f"The hub is in {hub.database.name} already.", code="same_database")
            if not (replace or snapshots.is_empty_hub(hub)):
                raise CoveyError(
                    f"{hub.database.name} holds a hub already.",
                    code="hub_exists",
                    hint="Add --replace to replace it.",
                )
            return replace
    except CoveyError as error:
        if error.code != "hub_not_found":
            raise
        return False


def _require_nonempty(hub: Hub) -> None:
    """Reject an unused `hub`, so that its backup cannot overwrite the backup of the intended one."""
    from covey.hub.admin import snapshots

    if snapshots.is_empty_hub(hub):
        raise CoveyError(
            f"The hub in {hub.database.name} is empty.", code="hub_empty", hint="Check the database URL."
        )


def _format_counts(counts: CopyCounts) -> str:
    return f"{counts.row_count:,} rows and {counts.file_count:,} file{'s' * (counts.file_count != 1)}"
