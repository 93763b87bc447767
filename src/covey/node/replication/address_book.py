"""Candidate network addresses of each peer: from its replicated record, recent connections and its invite."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Annotated

import msgspec

from covey.errors import CoveyError
from covey.node.peers import PeerRegistry
from covey.node.state.replica import Change, Replica, read_record
from covey.node.storage.database import Store, StoreError
from covey.protocol.canonical_json import encode_compact, parse_json_as
from covey.protocol.identity import derive_node_id
from covey.protocol.invites import MAX_ADDRESSES
from covey.protocol.ops import RECORD_PREFIX, Op

ADDRESS_RECORD_PREFIX = f"{RECORD_PREFIX}address/"

_MAX_OBSERVED_ADDRESSES = 4


class AddressRecord(msgspec.Struct, frozen=True):
    """The addresses that a node publishes for itself."""

    addresses: Annotated[tuple[str, ...], msgspec.Meta(max_length=MAX_ADDRESSES)]


def is_authored_by_owner(op: Op, _peer_key: str) -> bool:
    """Return whether `op` writes its author's own address record.

    The op's signature is checked separately against the node in its stamp.
    """
    return op.key == ADDRESS_RECORD_PREFIX + op.entry.hlc.n


class AddressBook:
    """Looks up peers' addresses and publishes this node's."""

    def __init__(self, store: Store, replica: Replica, peers: PeerRegistry) -> None:
        self.on_change: list[Callable[[], None]] = []
        self._store = store
        self._replica = replica
        self._peers = peers
        replica.watch_prefix(ADDRESS_RECORD_PREFIX, self._on_record)

    def get_addresses(self, peer_key: str) -> list[str]:
        peer = self._peers.paired.get(peer_key)
        invite_addresses = peer.addresses or () if peer else ()
        return list(
            dict.fromkeys([*self._get_published(peer_key), *self._get_observed(peer_key), *invite_addresses])
        )

    def record_addresses(self, peer_key: str, addresses: Iterable[str]) -> None:
        known = self._get_observed(peer_key)
        newest_first = list(dict.fromkeys([*addresses, *known]))[:_MAX_OBSERVED_ADDRESSES]
        if peer_key in self._peers.paired and newest_first != known:
            with contextlib.suppress(StoreError):
                self._store.write_lazily(
                    "INSERT OR REPLACE INTO addresses VALUES (?, ?)", peer_key, encode_compact(newest_first)
                )

    def publish_addresses(self, own_key: str, addresses: tuple[str, ...]) -> None:
        if addresses != self._get_published(own_key):
            # Peers have other ways to discover this node.
            with contextlib.suppress(CoveyError):
                self._replica.put_record(
                    ADDRESS_RECORD_PREFIX + derive_node_id(own_key), AddressRecord(addresses)
                )

    def _get_published(self, key: str) -> tuple[str, ...]:
        cell = self._replica.get_cell(ADDRESS_RECORD_PREFIX + derive_node_id(key))
        record = read_record(cell, AddressRecord)
        return record.addresses if record and cell.newest and cell.newest.entry.by == key else ()

    def _get_observed(self, peer_key: str) -> list[str]:
        body = self._store.read_value("SELECT body FROM addresses WHERE peer = ?", peer_key)
        return parse_json_as(body, list[str]) if body else []

    def _on_record(self, _: Change) -> None:
        for notify in self.on_change:
            notify()
