"""Imports a P2PA directory: fills a new store, then installs it in a state directory atomically."""

import asyncio
import contextlib
import itertools
import os
import sqlite3
import tempfile
from collections.abc import Collection
from pathlib import Path

import msgspec

from covey.config.config_file import CONFIG_FILE, edit_config, lock_config, read_config, replace_file
from covey.config.endpoint import DATABASE_FILE
from covey.config.peers import IDENTITY_FILE, read_identity, read_peers, write_identity
from covey.config.settings import save_setting
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.node.agents.outbox import build_message_frame
from covey.node.node import Node
from covey.node.state.journal import JournalEntry
from covey.node.storage.database import Store, get_key_range
from covey.node.storage.integrity import connect_read_only
from covey.node.transfer.offline import create_offline_node
from covey.node.transfer.p2pa_reader import ContextFile, P2paDirectory, QueuedMessage
from covey.protocol.canonical_json import encode_canonical, encode_compact, get_wire_size, replace_surrogates
from covey.protocol.frames import MAX_FRAME_SIZE, encode_frame
from covey.protocol.hlc import format_iso, parse_iso
from covey.protocol.ops import PRESENCE_PREFIX, RECORD_PREFIX, Actor
from covey.protocol.snapshots import split_oversized_op

_MAX_LISTED_KEYS = 10


class ImportSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The counts of what was imported, with notes on what was skipped."""

    public_key: str
    keys: int
    leases: int
    tasks: int
    messages: int
    notes: list[str]


async def populate_store(source: P2paDirectory, database_path: str, now: int) -> ImportSummary:
    """Create the store at `database_path` from the contents of `source`."""
    store = Store.open(database_path)
    try:
        node = create_offline_node(store, source.identity, lambda: now)
        notes = [*source.notes, *_import_state(node, source.context_file), *_import_mail(node, source)]
        active_leases = node.tasks.leases.list_active()
        if expiry_times := [lease.expires_at for lease in active_leases if lease.holder.node == node.id]:
            notes.append(
                f"This node's leases belong to no agent now. "
                f"The last ends at {format_iso(max(expiry_times))}."
            )
        await store.wait_for_commit()
        return ImportSummary(
            public_key=node.identity.public_key,
            keys=node.state.document.size,
            leases=len(active_leases),
            tasks=len(node.tasks.backlog.recent),
            messages=node.agents.outbox.count_pending(),
            notes=notes,
        )
    finally:
        store.close()


def _import_state(node: Node, context_file: ContextFile) -> list[str]:
    active_state = {
        key: value
        for key, value in (context_file.active_state or {}).items()
        if not key.startswith(PRESENCE_PREFIX)
    }
    notes = _format_note("Skipped as malformed", context_file.malformed_keys)
    if not context_file.ops:
        for key, value in active_state.items():
            try:
                node.state.document.put_values({key: value}, "")
            except CoveyError as error:
                notes.append(f"Skipped {key[:80]}: {error}")
        return notes
    # P2PA does not record who sent an unsigned op, so this node vouches for it with its own key.
    pieces = [piece for op in context_file.ops for piece in split_oversized_op(op)]
    result = node.replication.validator.ingest_p2pa_ops(pieces, node.identity.public_key, source=node)
    for reason, keys in result.rejected_keys.items():
        verb = "Set aside" if reason == "stamped in the future" else "Skipped"
        notes += _format_note(f"{verb} as {reason}", keys)
    notes += _format_note(
        "Skipped as Covey's own names", [op.key for op in pieces if op.key.startswith(RECORD_PREFIX)]
    )
    reported_keys = {*context_file.malformed_keys, *itertools.chain(*result.rejected_keys.values())}
    edited = [
        key
        for key, value in active_state.items()
        if key not in reported_keys
        and not key.startswith(RECORD_PREFIX)
        and _get_p2pa_text(node, key) != encode_canonical(value)
    ]
    return notes + _format_note(
        "Taken from Replica State, as P2PA would, though Active State differs", edited
    )


def _get_p2pa_text(node: Node, key: str) -> bytes | None:
    """Return the value of `key` as P2PA shows it, with any repeated set elements."""
    return node.state.replica.get_value_cell(key).text if node.state.document.get(key) else None


def _import_mail(node: Node, source: P2paDirectory) -> list[str]:
    own_key, paired = node.identity.public_key, {peer.pubkey for peer in source.peers}
    notes = []
    for message in {message.id: message for message in source.outbox.messages}.values():
        recipients = {message.to} if message.to else set(message.recipients) or paired
        pending_recipients = recipients.difference(message.acked_by)
        try:
            _enqueue_message(node, message, pending_recipients & paired)
        except CoveyError as error:
            notes.append(f"Skipped the queued message {message.text[:80]!r}: {error}")
        if pending_recipients - paired or not recipients:
            notes.append(f"A queued message will not reach a node that is not paired: {message.text[:80]}")
    # A peer that missed an ack resends its message. Mail rows in no inbox mark those as delivered. They have
    # negative sequence numbers, which the journal never uses.
    seen = (
        (sender, name) for sender, names in source.outbox.seen.items() for name in names if sender != own_key
    )
    body = encode_compact(JournalEntry("message", None))
    for number, (sender, message_id) in enumerate(seen, 1):
        row = -number, node.now(), replace_surrogates(sender), replace_surrogates(message_id), body
        node.store.write("INSERT OR IGNORE INTO mail VALUES (?, ?, ?, ?, NULL, NULL, ?)", *row)
    node.store.set_counter("messages_given_up", source.outbox.dropped)
    return notes


def _enqueue_message(node: Node, message: QueuedMessage, peer_keys: Collection[str]) -> None:
    mail = JournalEntry(
        "message",
        Actor(node.id),
        text=message.text,
        sender_key=node.identity.public_key,
        corr=message.corr,
        intent=message.intent,
    )
    frame = build_message_frame(mail, message.id, message.to, "")
    frame.validate_fields()
    if get_wire_size(encode_frame(frame)) > MAX_FRAME_SIZE:
        raise CoveyError("It is too long for any peer to take.")
    seq = node.agents.inbox.store_mail(mail, [], message.id)
    node.store.write("UPDATE mail SET at = ? WHERE seq = ?", parse_iso(message.created_at) or node.now(), seq)
    for key in peer_keys:
        node.agents.outbox.enqueue_message(seq, key, addressed=bool(message.to))


def _format_note(label: str, keys: list[str]) -> list[str]:
    more = f" and {len(keys) - _MAX_LISTED_KEYS:,} more" * (len(keys) > _MAX_LISTED_KEYS)
    return [f"{label}: {', '.join(keys[:_MAX_LISTED_KEYS])}{more}."] if keys else []


def check_is_unused(state_directory: StateDirectory, source: P2paDirectory) -> None:
    """Raise CoveyError if `state_directory` has peers or data.

    A node that was only started may be replaced, and so may an interrupted import.
    """
    identity = read_identity(state_directory)
    is_same_node = identity is not None and identity.seed == source.identity.seed
    has_peers = {peer.pubkey for peer in read_peers(state_directory)} - {
        peer.pubkey for peer in source.peers if is_same_node
    }
    if has_peers or _has_data(state_directory.get_path(DATABASE_FILE)):
        description = "this node, imported earlier" if is_same_node else "another node, with peers or data"
        raise CoveyError(
            f"{state_directory.path} already holds {description}. Nothing was changed. Import beside it with "
            "`covey --space NAME import DIR`, or run `covey stop` and move that directory away."
        )


def import_p2pa_directory(state_directory: StateDirectory, source: P2paDirectory, now: int) -> ImportSummary:
    """Import `source` into `state_directory`. The caller holds the node's lock."""
    with (
        lock_config(state_directory),
        tempfile.TemporaryDirectory(dir=state_directory.path, prefix=".import-") as staging_path,
    ):
        check_is_unused(state_directory, source)
        staging_directory = StateDirectory(staging_path)
        summary = asyncio.run(populate_store(source, staging_directory.get_path(DATABASE_FILE), now))
        Path(staging_directory.get_path(DATABASE_FILE)).chmod(0o600)
        write_identity(staging_directory, source.identity)
        with edit_config(staging_directory) as config:
            config |= read_config(state_directory)
            for name, value in source.settings.items():
                save_setting(config, name, value)
            config["peers"] = msgspec.to_builtins(source.peers)
        _install_staged_files(staging_directory, state_directory)
    return summary


def _install_staged_files(staging_directory: StateDirectory, state_directory: StateDirectory) -> None:
    """Move the staged files into `state_directory`. The store is last: until it is there, the import can be
    rerun.
    """
    with contextlib.ExitStack() as undo:
        for name in (IDENTITY_FILE, CONFIG_FILE):
            target = Path(state_directory.get_path(name))
            previous_content = target.read_bytes() if target.exists() else None
            os.replace(staging_directory.get_path(name), target)
            if previous_content is None:
                undo.callback(target.unlink)
            else:
                undo.callback(replace_file, target, previous_content)
        for suffix in ("-wal", "-shm"):
            Path(state_directory.get_path(DATABASE_FILE + suffix)).unlink(missing_ok=True)
        os.replace(staging_directory.get_path(DATABASE_FILE), state_directory.get_path(DATABASE_FILE))
        undo.pop_all()


def _has_data(database_path: str) -> bool:
    if not os.path.exists(database_path):
        return False
    sql = "SELECT 1 FROM ops WHERE key < ? OR key >= ? UNION ALL SELECT 1 FROM mail LIMIT 1"
    try:
        with contextlib.closing(connect_read_only(database_path)) as connection:
            return bool(connection.execute(sql, get_key_range(PRESENCE_PREFIX)).fetchall())
    except sqlite3.Error, CoveyError:
        # An unreadable database is treated as data, so it is not replaced.
        return True
