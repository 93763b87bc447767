"""An in-memory index of the online nodes that take work, so that a task can be ranked against all of them.

Each transaction first applies the changes since the last refresh. The index is advisory: claims and pushes
check the database.
"""

import enum
import heapq
import itertools
import operator
import threading
import time
import weakref
from collections import deque
from collections.abc import Collection, Iterator, Sequence

import sqlalchemy as sa
from msgspec import Struct

from covey.hub.conversions import DAY, MINUTE
from covey.hub.core import matching
from covey.hub.db import changes
from covey.hub.db.statements import InArray, PreparedQuery
from covey.hub.db.tables import Node, nodes
from covey.hub.db.transaction import Transaction
from covey.hub.identity import registration
from covey.hub.runs import eligibility

# A commit that stalls for longer than this is picked up at its node's next change.
_LOOKBACK_SECONDS = 2
_FIRST_BATCH_SIZE = 64
# How many change numbers before the latest the first refresh starts from.
_INITIAL_LOOKBACK_CHANGES = 100
# Score per millisecond of recency, small enough that it only breaks ties.
_RECENCY_WEIGHT = 1e-15
_ONLINE_NODES_QUERY = PreparedQuery(nodes.table.select().where(nodes.c.seen_at > sa.bindparam("since")))
_NODES_BY_ID_QUERY = PreparedQuery(nodes.table.select().where(InArray(nodes.c.id, sa.bindparam("ids"))))


class Candidate(Struct, frozen=True):
    """A node and its counters. Shared between threads, so it must not be mutated."""

    node: Node
    totals: eligibility.NodeTotals

    def get_factors(self, match: float = 0) -> matching.Factors:
        node, totals = self.node, self.totals
        spare_capacity = max(1 - totals.load / node.max_load, 0)
        return matching.Factors(
            match, node.reputation / 100, totals.reliability, spare_capacity, min(totals.promoted / 20, 1)
        )


class Audience(enum.Enum):
    """The nodes that a ranking covers: all, those that listen for events, or those that accept pushes."""

    EVERYONE = enum.auto()
    LISTENERS = enum.auto()
    PUSHED = enum.auto()

    def includes_node(self, node: Node) -> bool:
        if node.user_id is None or not node.takes_work:
            return False
        if self is Audience.PUSHED:
            return node.worker_enabled and bool(node.webhook_url)
        return self is Audience.EVERYONE or node.is_listener


def list_online_nodes(tx: Transaction) -> list[Node]:
    index, changed, since = (
        _get_index(tx),
        _load_changed_candidates(tx),
        tx.now - registration.OFFLINE_AFTER_MS,
    )
    with index.lock:
        candidates = index.candidates | changed
    excluded_ids = {
        node_id for node_id, entry in changed.items() if not Audience.EVERYONE.includes_node(entry.node)
    }
    return [
        entry.node
        for node_id, entry in candidates.items()
        if entry.node.seen_at > since and node_id not in excluded_ids
    ]


def match_skills(tx: Transaction, query: str) -> dict[str, float]:
    """Return each node's skill match with `query`. Nodes that do not match may be omitted."""
    index, changed = _get_index(tx), _load_changed_candidates(tx)
    with index.lock:
        scores = index.skills.score_matches(query)
        changed_nodes = [
            entry.node
            for entry in changed.values()
            if index.skills.has_changed(entry.node.id, _get_skills(entry))
        ]
    matched = (
        matching.score_matches(query, [registration.format_skills(node) for node in changed_nodes])
        if changed_nodes
        else ()
    )
    scores.update(zip((node.id for node in changed_nodes), matched, strict=True))
    return scores


def rank_candidates(tx: Transaction, query: str, audience: Audience) -> Iterator[Candidate]:
    """Yield the nodes in `audience`, best first, scored against `query` with the worker weights."""
    index, changed, since = (
        _get_index(tx),
        _load_changed_candidates(tx),
        tx.now - registration.OFFLINE_AFTER_MS,
    )
    with index.lock:
        scores = index.base_scores[audience].copy()
    for node_id, entry in changed.items():
        scores.pop(node_id, None)
        if audience.includes_node(entry.node):
            scores[node_id] = index.compute_base_score(entry)
    if not scores:
        return
    matched = map(match_skills(tx, query).get, scores, itertools.repeat(0.0))
    totals = list(
        map(operator.add, scores.values(), map(matching.WORKER_WEIGHTS.match.__mul__, matched), strict=True)
    )
    for node_id in _iter_by_score(list(scores), totals):
        if (
            candidate := changed.get(node_id) or index.candidates.get(node_id)
        ) and candidate.node.seen_at > since:
            yield candidate


def _iter_by_score(node_ids: list[str], scores: list[float]) -> Iterator[str]:
    """Yield `node_ids` by descending score. Most callers stop early, so those after the first batch are
    sorted lazily.
    """
    threshold = heapq.nlargest(_FIRST_BATCH_SIZE, scores)[-1]
    for is_in_batch in (threshold.__le__, threshold.__gt__):
        positions = itertools.compress(range(len(node_ids)), map(is_in_batch, scores))
        yield from (
            node_ids[position] for position in sorted(positions, key=scores.__getitem__, reverse=True)
        )


def load_candidate(tx: Transaction, node_id: str) -> Candidate:
    """Read a candidate from the database, bypassing the index."""
    return Candidate(nodes.require_row(tx, node_id), eligibility.read_node_totals(tx, node_id))


def _load_changed_candidates(tx: Transaction) -> dict[str, Candidate]:
    """Return the nodes that this transaction has changed."""
    return {node_id: load_candidate(tx, node_id) for node_id in changes.get_changed_node_ids(tx)}


def _get_skills(entry: Candidate) -> str:
    return registration.format_skills(entry.node)


class _WorkerIndex:
    """The index for one UTC day, since spending is counted per day."""

    def __init__(self, day: int) -> None:
        self.day, self.lock = day, threading.Lock()
        self.candidates: dict[str, Candidate] = {}
        self.base_scores: dict[Audience, dict[str, float]] = {audience: {} for audience in Audience}
        self.skills = matching.TextIndex()
        # Every change up to this number has been read.
        self._watermark: int | None = None
        # Each higher change number, with the time at which it was first seen.
        self._pending_watermarks: deque[tuple[float, int]] = deque()
        self._applied_changes: dict[str, int] = {}
        self._uncommitted_ids: set[str] = set()
        self._swept_at = 0

    def compute_base_score(self, entry: Candidate) -> float:
        """Return the score of `entry` without the task match term."""
        recency = _RECENCY_WEIGHT * (entry.node.seen_at - self.day * DAY)
        return matching.compute_score(matching.WORKER_WEIGHTS, entry.get_factors()) + recency

    def refresh(self, tx: Transaction) -> None:
        """Apply node changes. Flushes no pending write of `tx`, which could block on a thread that is waiting
        for `lock`.
        """
        started_at, since = time.monotonic(), tx.now - registration.OFFLINE_AFTER_MS - MINUTE
        watermark = self._watermark
        if watermark is None:
            watermark = changes.get_latest_version(tx) - _INITIAL_LOOKBACK_CHANGES
        change_numbers = changes.read_changes_after(tx, watermark)
        if self._watermark is None or change_numbers.get(changes.ALL_NODES, 0) > self._applied_changes.get(
            changes.ALL_NODES, 0
        ):
            self._remove_nodes(list(self.candidates))
            self._put_nodes(tx, nodes.decode_rows(tx.driver.execute_query(_ONLINE_NODES_QUERY, since=since)))
        elif stale := self._uncommitted_ids | {
            node_id
            for node_id, number in change_numbers.items()
            if number > self._applied_changes.get(node_id, 0)
        }:
            self._put_nodes(
                tx, nodes.decode_rows(tx.driver.execute_query(_NODES_BY_ID_QUERY, ids=tuple(stale)))
            )
        if change_numbers and not (
            self._pending_watermarks and self._pending_watermarks[-1][1] >= max(change_numbers.values())
        ):
            self._pending_watermarks.append((time.monotonic(), max(change_numbers.values())))
        while self._pending_watermarks and self._pending_watermarks[0][0] < started_at - _LOOKBACK_SECONDS:
            watermark = self._pending_watermarks.popleft()[1]
        self._watermark, self._applied_changes = watermark, change_numbers
        if self._swept_at < tx.now - MINUTE:
            self._swept_at = tx.now
            self._remove_nodes(
                [node_id for node_id, entry in self.candidates.items() if entry.node.seen_at <= since]
            )

    def _put_nodes(self, tx: Transaction, rows: Sequence[Node]) -> None:
        totals = eligibility.read_stored_totals(tx, [node.id for node in rows])
        # This transaction's changes may still be rolled back, so reread these nodes at the next refresh.
        self._uncommitted_ids = changes.get_changed_node_ids(tx) & totals.keys()
        self._remove_nodes([node.id for node in rows if not Audience.EVERYONE.includes_node(node)])
        for node in filter(Audience.EVERYONE.includes_node, rows):
            self.candidates[node.id] = entry = Candidate(node, totals[node.id])
            self.skills.set_text(node.id, _get_skills(entry))
            base_score = self.compute_base_score(entry)
            for audience, base_scores in self.base_scores.items():
                if audience.includes_node(node):
                    base_scores[node.id] = base_score
                else:
                    base_scores.pop(node.id, None)

    def _remove_nodes(self, node_ids: Collection[str]) -> None:
        for node_id in node_ids:
            self.skills.remove_text(node_id)
            self.candidates.pop(node_id, None)
            for base_scores in self.base_scores.values():
                base_scores.pop(node_id, None)


_indexes: weakref.WeakKeyDictionary[sa.Engine, _WorkerIndex] = weakref.WeakKeyDictionary()


def _get_index(tx: Transaction) -> _WorkerIndex:
    index: _WorkerIndex | None = tx.cache.get(_WorkerIndex)
    if index is None:
        engine, day = tx.driver.connection.engine, tx.now // DAY
        if (index := _indexes.get(engine)) is None or index.day < day:
            index = _indexes[engine] = _WorkerIndex(day)
        with index.lock:
            index.refresh(tx)
        tx.cache[_WorkerIndex] = index
    return index
