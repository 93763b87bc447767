"""Finds the first commit of a batch that fails the check. Pure: the caller runs the checks."""

from collections.abc import Callable

import msgspec


class Bisection(msgspec.Struct, frozen=True):
    """The first `passing_count` commits pass together. Unless `was_flaky`, adding the next one fails."""

    passing_count: int
    was_flaky: bool


def bisect_batch(size: int, check_prefix: Callable[[int], bool]) -> Bisection:
    """Bisect a batch of `size` commits that failed, on top of a base that passes.

    `check_prefix(count)` runs the check on the first `count` commits. The shortest failing prefix is checked
    a second time, so that a flaky test blames no task.
    """
    passing_count, failing_count = 0, size
    while failing_count - passing_count > 1:
        middle = (passing_count + failing_count) // 2
        if check_prefix(middle):
            passing_count = middle
        else:
            failing_count = middle
    if check_prefix(failing_count):
        return Bisection(failing_count, was_flaky=True)
    return Bisection(passing_count, was_flaky=False)
