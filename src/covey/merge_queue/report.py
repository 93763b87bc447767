"""What one run of the merge queue did."""

import msgspec

from covey.protocol.delivery import MergeState


class UnmergedTask(msgspec.Struct, omit_defaults=True, rename="camel"):
    """A task that was left out. `reason` says why and what happens next."""

    state: MergeState
    reason: str
    fix_task_id: str = ""


class MergeReport(msgspec.Struct, kw_only=True, rename="camel"):
    """In a dry run, `merged` lists what would be checked and merged."""

    target: str
    head: str = ""
    merged: list[str] = []
    unmerged: dict[str, UnmergedTask] = {}
    check_runs: int = 0
    pull_request: str = ""
    target_failure: str = ""
    """The log of the check if the target fails it alone, and no task makes it pass."""

    @property
    def has_failures(self) -> bool:
        """Whether work is stuck on a conflict or a failed check, as opposed to a user's decision."""
        states = {task.state for task in self.unmerged.values()}
        return bool(self.target_failure) or not states.isdisjoint({"conflict", "check_failed"})
