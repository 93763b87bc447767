"""Exports all of a node's data as one JSON document, in the format of docs/reference/export.md."""

import asyncio
import contextlib
import os
import sqlite3
from collections.abc import Iterable, Iterator
from typing import BinaryIO, cast

import msgspec
from msgspec import UNSET

from covey.config.endpoint import DATABASE_FILE
from covey.config.peers import Peer, read_identity, read_peers
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.node.node import Node
from covey.node.state.journal import JournalEntry
from covey.node.storage.database import Store, get_key_range
from covey.node.tasks.leases import Lease
from covey.node.tasks.models import Task
from covey.node.transfer.offline import create_offline_node
from covey.protocol.canonical_json import Json, encode_compact, parse_json_as
from covey.protocol.hlc import format_iso
from covey.protocol.ops import CLAIM_PREFIX, TASK_PREFIX, Op

FORMAT_VERSION = 1


def export_node(state_directory: StateDirectory, output: BinaryIO, now: int) -> None:
    """Write one committed state to `output`. The node may be running; its writes are not blocked."""
    identity, peers = read_identity(state_directory), read_peers(state_directory)
    if identity is None or not os.path.exists(state_directory.get_path(DATABASE_FILE)):
        raise CoveyError(f"{state_directory.path} holds no node's data yet. `covey up` starts a node there.")

    async def write_export(store: Store) -> None:
        output.writelines(_iter_chunks(create_offline_node(store, identity, lambda: now), peers))

    with contextlib.closing(Store.open_read_only(state_directory.get_path(DATABASE_FILE))) as store:
        try:
            store.read("PRAGMA query_only=ON")
            store.read("BEGIN")
            asyncio.run(write_export(store))
        except sqlite3.Error as error:
            raise CoveyError(f"{state_directory.get_path(DATABASE_FILE)} cannot be read: {error}.") from None


def _iter_chunks(node: Node, peers: list[Peer]) -> Iterator[bytes]:
    """Yield the document one item per line, so that memory use stays low and exports can be diffed."""
    node_fields = {"nodeId": node.id, "publicKey": node.identity.public_key, "label": node.peers.own_label}
    header = {
        "format": "covey-export",
        "version": FORMAT_VERSION,
        "exportedAt": format_iso(node.now()),
        "node": node_fields,
    }
    yield encode_compact(header)[:-1]
    yield from _iter_section("peers", map(encode_compact, peers))
    yield from _iter_section(
        "document", (b"%b:%b" % (encode_compact(k), text) for k, text in node.state.document.items()), "{}"
    )
    yield from _iter_section(
        "tasks", (encode_compact(_serialize_task(node, task)) for task in _iter_tasks(node))
    )
    leases = (
        Lease.from_op(cast(Op, cell.newest), node.now())
        for _, _, cell in node.state.replica.iter_cells(CLAIM_PREFIX)
    )
    yield from _iter_section(
        "leases", (encode_compact(_serialize_lease(lease, node.now())) for lease in leases)
    )
    yield from _iter_section("messages", map(encode_compact, _iter_messages(node)))
    history = node.store.read("SELECT seq, body FROM journal ORDER BY seq")
    yield from _iter_section(
        "history", (encode_compact(_serialize_entry(seq, body)) for seq, body in history)
    )
    ops = node.store.read(
        "SELECT body FROM (SELECT key, body FROM ops UNION ALL SELECT key, body FROM early_ops) ORDER BY key"
    )
    yield from _iter_section("ops", (body for (body,) in ops))
    yield b"}\n"


def _iter_section(name: str, items: Iterable[bytes], brackets: str = "[]") -> Iterator[bytes]:
    yield f',\n"{name}":{brackets[0]}'.encode()
    for number, item in enumerate(items):
        yield (b",\n" if number else b"\n") + item
    yield f"\n{brackets[1]}".encode()


def _iter_tasks(node: Node) -> Iterator[Task]:
    sql = "SELECT DISTINCT key FROM ops WHERE key >= ? AND key < ? ORDER BY key"
    for (key,) in node.store.read(sql, *get_key_range(TASK_PREFIX)):
        if not (task := node.tasks.backlog.require_task(key.removeprefix(TASK_PREFIX))).is_deleted:
            yield task


def _serialize_task(node: Node, task: Task) -> dict[str, Json]:
    fields: dict[str, Json] = {
        "taskId": task.id,
        "title": task.title,
        "detail": task.detail,
        "status": task.status,
        "priority": task.priority,
        "attempts": task.entry.attempts,
        "needs": task.needs,
        "deps": task.deps,
        "files": task.spec.files,
        "assignee": task.assignee,
        "paused": task.paused,
        "progress": task.progress,
        "createdBy": str(task.creator),
        "createdAt": format_iso(task.entry.created_at),
        "completedBy": str(task.completer or ""),
        "lastError": task.last_error,
    }
    if task.result is not UNSET:
        try:
            fields["result"] = node.tasks.results.load_result(task.result)
        except CoveyError as error:
            fields["resultError"] = str(error)
    return fields


def _serialize_lease(lease: Lease, now: int) -> dict[str, Json]:
    return {
        "taskId": lease.task_id,
        "holder": str(lease.holder),
        "held": lease.is_held(now),
        "generation": lease.claim.gen,
        "expiresAt": format_iso(lease.expires_at),
        "released": bool(lease.claim.released),
        "note": lease.claim.note or "",
    }


def _iter_messages(node: Node) -> Iterator[dict[str, Json]]:
    def group_by_seq(sql: str) -> dict[int, list[str]]:
        return {seq: names.split(",") for seq, names in node.store.read(f"{sql} GROUP BY seq")}

    unread = group_by_seq("SELECT seq, group_concat(seat) FROM inbox WHERE NOT read")
    queued = group_by_seq("SELECT seq, group_concat(peer) FROM outbox")
    for seq, at, message_id, body in node.store.read("SELECT seq, at, id, body FROM mail WHERE seq > 0"):
        state = {"id": message_id, "unreadBy": unread.get(seq, []), "queuedFor": queued.get(seq, [])}
        yield _serialize_entry(seq, body) | state | {"at": format_iso(at)}


def _serialize_entry(seq: int, body: bytes) -> dict[str, Json]:
    entry = parse_json_as(body, JournalEntry)
    fields = {"seq": seq} | msgspec.to_builtins(entry) | {"at": format_iso(entry.at)}
    fields |= {name: str(actor) for name, actor in (("actor", entry.actor), ("other", entry.other)) if actor}
    return {_to_camel_case(name): value for name, value in fields.items()}


def _to_camel_case(name: str) -> str:
    first, *rest = name.split("_")
    return first + "".join(map(str.title, rest))
