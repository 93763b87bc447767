"""Tells a run that no agent can continue from one whose workers are still starting or reconnecting."""

from covey.hubclient.runs import RunView

GRACE_PERIOD_SECONDS = 15

_WAITING_NOTICE = "Waiting for an agent to come online."
_WORKER_HINT = "An agent takes part once `covey work --agent NAME` runs on a node that joined with --work."


class StallDetector:
    """A stall is reported once the same steps have been without an agent for `GRACE_PERIOD_SECONDS`."""

    def __init__(self) -> None:
        self._stalled_ids: set[str] = set()
        self._stalled_at = 0.0

    def reset_timer(self) -> None:
        """Start the grace period again, since workers reconnect after an outage of the hub."""
        self._stalled_ids = set()

    def describe_stall(self, run: RunView, now: float) -> str:
        """Return the notice for `run` at the monotonic time `now`, or "" if it needs none."""
        stalled_ids = _find_stalled_ids(run)
        if stalled_ids != self._stalled_ids:
            self._stalled_ids, self._stalled_at = stalled_ids, now
        if not stalled_ids:
            return ""
        if now - self._stalled_at < GRACE_PERIOD_SECONDS:
            return _WAITING_NOTICE if run.waiting_for else ""
        reason = " ".join(dict.fromkeys(wait.reason for wait in run.waiting_for))
        reason = reason or "The agents that the hub knows are busy or away."
        failures = dict.fromkeys(wait.failure for wait in run.waiting_for if wait.failure)
        lines = [f"Its last agent stopped with: {failure}" for failure in failures]
        return "\n".join([f"No agent can take the next step. {reason}", *lines, _WORKER_HINT])


def _find_stalled_ids(run: RunView) -> set[str]:
    """Return the steps that no online agent can take or, if no step is claimed, every open one."""
    if run.spending.is_exhausted:
        return set()
    if run.waiting_for or any(step.state == "claimed" for step in run.steps):
        return {wait.task_id for wait in run.waiting_for}
    return {step.task_id for step in run.steps if step.state == "open"}
