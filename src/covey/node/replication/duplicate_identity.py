"""Detects two running nodes that share one identity, as copies of a state directory do.

Each run of a node has a random epoch. A restart replaces the epoch for good, so an epoch that connects again
after a newer one proves that two processes are running.
"""

from covey.concurrency.notifier import compute_deadline, get_loop_time

DUPLICATE_IDENTITY_REASON = "duplicate-identity"
"""The close reason for the copy that is not kept."""

_REPORT_SECONDS = 60
"""How long a detection is reported. The rejected copy redials more often than this."""
_MAX_EPOCHS_PER_PEER = 8
_MAX_PEERS = 1024


class DuplicateIdentityDetector:
    """Tracks the epochs of each peer, and which keys were recently found to be duplicated."""

    def __init__(self) -> None:
        self._epochs_by_key: dict[str, list[str]] = {}
        self._report_deadlines: dict[str, float] = {}
        self._own_report_deadline = 0.0

    @property
    def is_own_identity_duplicated(self) -> bool:
        return get_loop_time() < self._own_report_deadline

    def is_peer_duplicated(self, key: str) -> bool:
        return get_loop_time() < self._report_deadlines.get(key, 0)

    def record_own_duplicate(self) -> None:
        """Record a peer's report that another process has this node's identity."""
        self._own_report_deadline = compute_deadline(_REPORT_SECONDS)

    def select_rejected_epoch(self, key: str, epoch: str, connected_epoch: str | None) -> str | None:
        """Record that `key` connected with `epoch`, while its session, if any, has `connected_epoch`.

        If the two belong to different running processes, return the one that was first seen later.
        """
        epochs = self._epochs_by_key.setdefault(key, [])
        if epoch not in epochs:
            epochs[:] = [*epochs[1 - _MAX_EPOCHS_PER_PEER :], epoch]
            if len(self._epochs_by_key) > _MAX_PEERS:
                del self._epochs_by_key[oldest_key := next(iter(self._epochs_by_key))]
                self._report_deadlines.pop(oldest_key, None)
            return None
        if connected_epoch is None or connected_epoch == epoch or connected_epoch not in epochs:
            return None
        self._report_deadlines[key] = compute_deadline(_REPORT_SECONDS)
        return max(epoch, connected_epoch, key=epochs.index)
