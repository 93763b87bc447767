"""Compares this node's replica with a connected peer's, by their digests."""

import asyncio
import contextlib

from covey.node.replication.covey_session import CoveySession
from covey.node.replication.session import RESYNC_REASON
from covey.node.storage.database import Store

_ANSWER_TIMEOUT_SECONDS = 5
_MAX_ROUNDS = 3
_SETTLE_SECONDS = 1.5
"""Longer than a tick, at which a peer offers the ops that it has deferred."""


async def find_differing_parts(session: CoveySession) -> list[str] | None:
    """Return the names of the parts that differ from the peer's replica, or None if that is unknown.

    An op in transit is not a difference, so a part differs only if neither side changed between two rounds.
    """
    previous: dict[str, tuple[str, str]] | None = None
    for _ in range(_MAX_ROUNDS):
        if previous is not None:
            await asyncio.sleep(_SETTLE_SECONDS)
        digest_pairs = None
        with contextlib.suppress(TimeoutError):
            digest_pairs = await asyncio.wait_for(session.exchange_digests(), _ANSWER_TIMEOUT_SECONDS)
        if not digest_pairs:
            return None
        mismatches = {
            name: (own, remote)
            for name, (own, remote) in digest_pairs.items()
            if own != remote and (previous is None or name in previous)
        }
        stable_parts = [name for name, pair in mismatches.items() if previous and previous[name] == pair]
        if stable_parts or not mismatches:
            return stable_parts
        previous = mismatches
    return None


def request_full_resync(session: CoveySession, store: Store) -> None:
    """Reconnect without a cursor, so that the peer offers every op that it has."""
    session.close(RESYNC_REASON, "The replicas differ.")
    store.write("DELETE FROM cursors WHERE peer = ?", session.peer_key)
