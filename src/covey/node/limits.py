"""Size limits. A local write beyond one is rejected. Peers get higher limits, so honest replicas always
converge.
"""

from covey.protocol.hlc import DAY_MS

MAX_KEYS = 100_000
MAX_OPEN_TASKS = 20_000
MAX_HELD_LEASES = 20_000
MAX_QUEUED_MESSAGES = 10_000
MAX_RESERVATIONS = 5_000
MAX_RESULT_BYTES = 8 * 1024 * 1024

PEER_LIMIT_FACTOR = 20
"""Peers' data may reach this multiple of a limit, because each partitioned node can reach the limit."""

EVICT_AFTER = 7 * DAY_MS
"""The age at which finished tasks and ended leases leave memory and default views. They stay on disk."""
