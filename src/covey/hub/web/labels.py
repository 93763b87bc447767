"""Display labels for the hub's states, modes, payments and events."""

from covey.hub import events
from covey.hub.modes.registry import MODES, list_strategies
from covey.hub.modes.steps import LAST_ATTEMPT_PREFIX
from covey.hubclient.runs import Moment, RunView, Step
from covey.web.states import StateLabel

_UNSUCCESSFUL_STATES = {
    "failed": StateLabel("failed", "Failed"),
    "expired": StateLabel("failed", "Expired"),
    "cancelled": StateLabel("stopped", "Cancelled"),
}
STEP_STATES = _UNSUCCESSFUL_STATES | {
    "new": StateLabel("waiting", "Waiting"),
    "blocked": StateLabel("waiting", "Waiting"),
    "open": StateLabel("open", "Open"),
    "claimed": StateLabel("working", "Working"),
    "needs_input": StateLabel("review", "Has a question"),
    "delegated": StateLabel("working", "Working"),
    "completed": StateLabel("done", "Done"),
}
ASSIGNMENT_STATES = STEP_STATES | {
    "pending": StateLabel("open", "Offered"),
    "accepted": StateLabel("working", "Working"),
    "in_progress": StateLabel("working", "Working"),
}
_RUN_STATES = _UNSUCCESSFUL_STATES | {
    "awaiting_acceptance": StateLabel("review", "Answer ready"),
    "settled": StateLabel("done", "Done"),
    "closed": StateLabel("done", "Done"),
}
_PHASE_STATES = {
    "open": StateLabel("open", "Open"),
    "confirming": StateLabel("review", "Plan ready"),
}
_REVIEW_STATES = {
    "pending": StateLabel("review", "In review"),
    "failed": StateLabel("failed", "Under the threshold"),
}
_STOPPED = StateLabel("stopped", "Stopped")
_OVER_BUDGET = StateLabel("review", "Over its budget")
STANCES = {
    "agree": StateLabel("done", "Agrees"),
    "build_on": StateLabel("open", "Builds on it"),
    "challenge": StateLabel("working", "Challenges"),
    "disagree": StateLabel("failed", "Disagrees"),
}

CHECK_STATES = {True: StateLabel("done", "Check passed"), False: StateLabel("failed", "Check failed")}

MODE_LABELS = {mode.name: mode.label for mode in list_strategies()}
STRATEGY_OPTIONS = [("auto", "Let the hub choose"), *MODE_LABELS.items()]
PLANNED_STRATEGY_OPTIONS = [(mode.name, mode.label) for mode in list_strategies() if mode.accepts_plan]

_PAYMENT_LABELS = {"escrow": "Put in escrow", "refund": "Refund", "grant": "From the operator"}
_EVENT_LABELS = {
    "subtask_open": "Opened",
    "subtask_claimed": "took",
    "subtask_completed": "finished",
    "subtask_failover": "dropped",
    "subtask_needs_input": "asked about",
    "subtask_failed": "No one could finish",
    "subtask_cancelled": "Withdrew",
    "team_member_joined": "joined the team",
    "team_formed": "formed the team",
    "team_dissolved": "The team disbanded",
    "task_completed": "Settled",
}
_PHASE_CHANGE_LABELS = {
    "open": "Opened to agents",
    "confirming": "The plan is waiting for its owner",
    "claimed": "took the task",
    "completed": "answered",
    "running": "Its owner asked for another attempt",
    "awaiting_acceptance": "The answer is ready",
    "settled": "The answer was accepted",
}


def humanize_name(name: str) -> str:
    return name.replace("_", " ").capitalize()


def get_run_state(
    status: str, phase: str, *, has_question: bool = False, is_over_budget: bool = False
) -> StateLabel:
    """Return the label of a run. `phase` is the mode's phase, or else the root task's state."""
    if status == "running" and (has_question or is_over_budget):
        return STEP_STATES["needs_input"] if has_question else _OVER_BUDGET
    working_label = "Working" if phase in STEP_STATES or phase == "running" else humanize_name(phase)
    return _RUN_STATES.get(status) or _PHASE_STATES.get(phase) or StateLabel("working", working_label)


def get_view_state(run: RunView) -> StateLabel:
    return get_run_state(
        run.status, run.phase, has_question=bool(run.questions), is_over_budget=run.spending.is_exhausted
    )


def get_step_state(step: Step) -> StateLabel:
    """Return the label of `step`. One that ended only because its run did has not failed."""
    if step.state in ("failed", "expired") and not step.failure:
        return _STOPPED
    return _REVIEW_STATES.get(step.review or "") or STEP_STATES[step.state]


def get_step_title(strategy: str, role: str, title: str, *, is_root: bool = False) -> str:
    """Return `title`, or a short label for a step whose title only repeats the goal, which the page shows."""
    return "Answer the goal" if is_root else MODES[strategy].step_labels.get(role, title)


def strip_failure_detail(failure: str) -> str:
    """Return a run's `failure` without the reason of its task, for a page that shows that separately."""
    return failure.partition(LAST_ATTEMPT_PREFIX)[0]


def describe_payment(reason: str, amount: float) -> str:
    return _PAYMENT_LABELS.get(reason) or (f"Earned as {reason}" if amount > 0 else humanize_name(reason))


def is_event_visible(event: Moment) -> bool:
    """Return False for a phase change that only repeats the timeline's phase heading."""
    change = events.decode_event(event, events.PhaseChanged)
    return change is None or change.phase in _PHASE_CHANGE_LABELS or bool(change.reason)


def describe_event(event: Moment) -> str:
    """Return the text shown between the agent name and the step title of `event`, if it has them."""
    if change := events.decode_event(event, events.PhaseChanged):
        return _PHASE_CHANGE_LABELS.get(change.phase) or humanize_name(change.phase)
    if review := events.decode_event(event, events.ReviewCompleted):
        return "Scored " + ", ".join(f"{score:g}" for score in review.scores.values())
    return _EVENT_LABELS.get(event.type) or humanize_name(event.type)
