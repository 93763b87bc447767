"""The limit on disk usage that peers can cause. At the limit, their data is rejected; nothing is deleted.

The last fifth of the limit is a reserve. Each node gets an equal share of it, so that one that floods this
node exhausts only its own.
"""

import contextlib
import os
from collections import Counter
from collections.abc import Callable, Collection

from covey.node.storage.database import Store

_MEGABYTE = 1_000_000
_RESERVE_FRACTION = 0.2
# A value is stored in its op and in the document, and a message in the mail and the audit trail.
_COPY_COUNT = 2
_UNPAIRED_ACCOUNT = ""
"""All unpaired authors use one share, because a peer can sign with any number of new keys."""


class DiskQuota:
    """Measures the database and `extra_files` against the `max_disk_mb` setting."""

    def __init__(
        self,
        store: Store,
        max_megabytes: int,
        list_trusted_ids: Callable[[], Collection[str]],
        describe_node: Callable[[str], str],
    ) -> None:
        self.is_exceeded = False
        self.is_in_reserve = False
        self.extra_files: list[str] = []
        """Paths that count against the quota in addition to the database."""
        self.on_space_available: list[Callable[[], None]] = []
        self._store = store
        self._list_trusted_ids = list_trusted_ids
        self._describe_node = describe_node
        self._max_megabytes = max_megabytes
        self._reserve_start = int(max_megabytes * _MEGABYTE * (1 - _RESERVE_FRACTION))
        self._last_change_count = -1
        self._estimated_bytes = 0
        """The last measurement, plus the charges since."""
        self._reserve_bytes = 0
        """The space that was left when usage reached the reserve."""
        self._charges: Counter[str] = Counter()
        """The bytes of the reserve that each node has used, by node id."""

    @property
    def error_message(self) -> str:
        remedy = "delete keys, tasks or shared_context.archive.md, or raise that setting and restart."
        if self.is_exceeded:
            return (
                f"The node's data has reached `max_disk_mb` ({self._max_megabytes:,}), so it stores nothing "
                f"more from peers, who keep it for later. To make room, {remedy}"
            )
        names = [
            self._describe_node(account) if account else "unpaired nodes"
            for account in sorted(self._charges)
            if not self._has_share_left(account)
        ]
        return bool(names) * (
            f"The node's data is near `max_disk_mb` ({self._max_megabytes:,}), so it stores nothing more "
            f"from {', '.join(names)}. Remove any peer that floods it. Then {remedy}"
        )

    def has_room_for(self, node_id: str) -> bool:
        """Return whether to store an op or a message that the node `node_id` wrote."""
        if not self.is_in_reserve:
            return True
        return not self.is_exceeded and self._has_share_left(self._get_account(node_id))

    def charge_node(self, node_id: str, byte_count: int) -> None:
        """Record that an op or a message of `byte_count` bytes from `node_id` was stored."""
        self._estimated_bytes += _COPY_COUNT * byte_count
        if self.is_in_reserve:
            self._charges[self._get_account(node_id)] += _COPY_COUNT * byte_count
        # A fast peer could otherwise use up the reserve between two ticks.
        elif self._estimated_bytes >= self._reserve_start:
            self.measure_usage()

    def measure_usage(self) -> None:
        if self._last_change_count == self._store.rows_changed and not self.is_in_reserve:
            return
        self._last_change_count = self._store.rows_changed
        self._estimated_bytes = self._store.get_used_bytes()
        for path in self.extra_files:
            with contextlib.suppress(OSError):
                self._estimated_bytes += os.path.getsize(path)
        free_bytes = self._max_megabytes * _MEGABYTE - self._estimated_bytes
        was_rejecting, was_exceeded, was_in_reserve = (
            bool(self.error_message),
            self.is_exceeded,
            self.is_in_reserve,
        )
        self.is_exceeded, self.is_in_reserve = free_bytes <= 0, self._estimated_bytes >= self._reserve_start
        if (self.is_in_reserve, self.is_exceeded) != (was_in_reserve, was_exceeded):
            self._reserve_bytes = free_bytes
            self._charges.clear()
            for notify in self.on_space_available if was_rejecting and not self.is_exceeded else ():
                notify()

    def _has_share_left(self, account: str) -> bool:
        return self._charges[account] < self._reserve_bytes / (len(self._list_trusted_ids()) + 1)

    def _get_account(self, node_id: str) -> str:
        return node_id if node_id in self._list_trusted_ids() else _UNPAIRED_ACCOUNT
