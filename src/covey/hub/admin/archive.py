"""The backup format: a ZIP of `backup.json`, `tables/NAME.jsonl` (one row per line) and `files/SHA256`."""

import contextlib
import io
import os
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from covey.errors import CoveyError
from covey.hub.admin.snapshots import CopyCounts, Row, SchemaLayout, Snapshot

FORMAT_VERSION = 1

_MANIFEST_NAME = "backup.json"
_COLUMN_TYPES: dict[str, Any] = {kind.__name__: kind | None for kind in (str, int, float, bool, bytes)}
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    msgspec.DecodeError,
    KeyError,
    EOFError,
    NotImplementedError,
)


class _Version(msgspec.Struct):
    covey_hub_backup: int


class _Manifest(_Version):
    layout: SchemaLayout
    rows: dict[str, int]
    files: list[str]


def write_archive(snapshot: Snapshot, path: Path) -> CopyCounts:
    """Write `snapshot` to `path` atomically, readable only by its owner."""
    with tempfile.NamedTemporaryFile(
        dir=path.parent, prefix=f".{path.name}.", delete_on_close=False
    ) as temporary_file:
        with zipfile.ZipFile(temporary_file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            row_counts = {name: _write_table(archive, name, snapshot) for name in snapshot.layout.columns}
            for name in snapshot.file_names:
                archive.writestr(f"files/{name}", snapshot.read_file(name))
            manifest = _Manifest(FORMAT_VERSION, snapshot.layout, row_counts, list(snapshot.file_names))
            archive.writestr(_MANIFEST_NAME, msgspec.json.encode(manifest))
        temporary_file.flush()
        os.fsync(temporary_file.fileno())
        temporary_file.close()
        os.replace(temporary_file.name, path)
    return CopyCounts(sum(row_counts.values()), len(snapshot.file_names))


def _write_table(archive: zipfile.ZipFile, name: str, snapshot: Snapshot) -> int:
    row_count = 0
    entry: Any = archive.open(f"tables/{name}.jsonl", "w", force_zip64=True)
    with io.BufferedWriter(entry, 2**20) as writer:
        for row in snapshot.read_rows(name):
            writer.write(msgspec.json.encode(row) + b"\n")
            row_count += 1
    return row_count


@contextlib.contextmanager
def open_archive(path: Path) -> Iterator[Snapshot]:
    """Yield the snapshot stored at `path`. Raise CoveyError if the archive is corrupt."""
    try:
        with zipfile.ZipFile(path) as archive:
            version = msgspec.json.decode(archive.read(_MANIFEST_NAME), type=_Version).covey_hub_backup
            if version != FORMAT_VERSION:
                raise CoveyError(
                    f"{path} is a backup of format {version}.",
                    code="backup_too_new",
                    hint="Upgrade Covey to restore it.",
                )
            manifest = msgspec.json.decode(archive.read(_MANIFEST_NAME), type=_Manifest)

            def read_rows(name: str) -> Iterator[Row]:
                column_types = tuple(
                    _COLUMN_TYPES[type_name] for type_name in manifest.layout.columns[name].values()
                )
                decode, row_count = msgspec.json.Decoder(tuple.__class_getitem__(column_types)).decode, 0
                entry: Any = archive.open(f"tables/{name}.jsonl")
                with io.BufferedReader(entry, 2**20) as lines:
                    for line in lines:
                        yield decode(line)
                        row_count += 1
                if row_count != manifest.rows[name]:
                    raise zipfile.BadZipFile(f"{name} has {row_count} rows of {manifest.rows[name]}")

            yield Snapshot(
                manifest.layout, read_rows, manifest.files, lambda name: archive.read(f"files/{name}")
            )
    except _CORRUPTION_ERRORS as error:
        raise CoveyError(
            f"{path} is damaged, or is not a hub's backup: {error}. Nothing was changed.",
            code="backup_corrupt",
        ) from None
