"""The backlog demo's workload, which has a verifiable answer: count the primes below 1,200,000."""

import math

from covey.operations.table import CreateTask

LIMIT = 1_200_000
FINAL_TASK_ID = "total"

_RANGES_PER_GROUP = 4
_GROUP_COUNT = 3


def count_primes(start: int, stop: int) -> int:
    is_prime = bytearray([1]) * stop
    is_prime[:2] = b"\0\0"
    for factor in range(2, math.isqrt(stop) + 1):
        if is_prime[factor]:
            is_prime[factor * factor :: factor] = bytes(len(range(factor * factor, stop, factor)))
    return is_prime.count(1, start)


def build_tasks() -> list[CreateTask]:
    """Return twelve counts, three subtotals that depend on four counts each, and their total."""
    width = LIMIT // (_GROUP_COUNT * _RANGES_PER_GROUP)
    counts = [
        CreateTask(task_id=f"count-{number + 1:02}", title="Count primes", detail=f"{start} {start + width}")
        for number, start in enumerate(range(0, LIMIT, width))
    ]
    groups = [counts[start : start + _RANGES_PER_GROUP] for start in range(0, len(counts), _RANGES_PER_GROUP)]
    subtotals = [_build_sum_task(f"sum-{number}", group) for number, group in enumerate(groups, 1)]
    return [*counts, *subtotals, _build_sum_task(FINAL_TASK_ID, subtotals)]


def _build_sum_task(task_id: str, parts: list[CreateTask]) -> CreateTask:
    return CreateTask(task_id=task_id, title="Add up", deps=[str(part.task_id) for part in parts])
