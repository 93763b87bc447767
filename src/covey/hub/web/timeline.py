"""View models of a run: its upcoming steps, its events grouped by phase and its payments grouped by payee."""

import itertools
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from covey.hub.events import EventSubject, PhaseChanged, decode_event, decode_subject
from covey.hub.modes.base import make_task_id
from covey.hub.modes.rework import TRIAGE_KEY
from covey.hub.web import labels
from covey.hubclient.runs import Moment, RunView, Step
from covey.hubclient.tasks import PayoutView

UPCOMING_ID_PREFIX = "upcoming"
"""The id prefix of a placeholder for a step that the hub has not created yet."""


class Phase(Struct):
    """Consecutive events of one phase of a run."""

    name: str
    events: list[Moment]
    ended_at: str | None
    """None while the phase is in progress."""


class Payee(Struct):
    """The total paid to one node, or to a role that has no node."""

    node_id: str | None
    roles: list[str]
    amount: float


def list_steps(run: RunView) -> list[Step]:
    """Return the steps of `run`, followed by placeholders for its upcoming steps."""
    all_steps = list(run.steps)
    # In a repository run, each part has a review of its own.
    reviewed_ids = {task_id for step in run.steps if step.role == "reviewer" for task_id in step.depends_on}
    unreviewed_parts = (
        step
        for step in run.steps
        if run.repository and step.role == "builder" and step.task_id not in reviewed_ids
    )
    for index, role in enumerate(run.upcoming_roles):
        part = next(unreviewed_parts, None) if role == "reviewer" else None
        all_steps.append(
            Step(
                task_id=f"{UPCOMING_ID_PREFIX}-{role}-{index}",
                title=f"Review: {part.title}" if part else run.title,
                role=role,
                state="blocked",
                depends_on=[step.task_id for step in ([part] if part else all_steps)],
                holder=None,
                holder_name=None,
                attempt=1,
                failovers=0,
                reward=0,
                score=None,
                feedback=None,
                result=None,
            )
        )
    return all_steps


def get_card_title(run: RunView, step: Step) -> str:
    """Return the title of `step` in the graph. Every review after the first is a review of rework."""
    if step.task_id == make_task_id(run.task_id, TRIAGE_KEY):
        return "Find the parts to redo"
    if step.role == "reviewer" and run.repository:
        return step.title
    first_review = next((other for other in run.steps if other.role == "reviewer"), step)
    if step.role == "reviewer" and step.task_id != first_review.task_id:
        return "Review the rework"
    return labels.get_step_title(run.strategy, step.role, step.title, is_root=step.task_id == run.task_id)


def group_events_by_phase(run: RunView) -> list[Phase]:
    visible_events = filter(labels.is_event_visible, _mark_rework_events(run.timeline))
    groups = [
        Phase(name, list(phase_events), None)
        for name, phase_events in itertools.groupby(visible_events, lambda event: event.phase)
    ]
    for phase, next_phase in itertools.pairwise(groups):
        phase.ended_at = next_phase.events[0].at
    if groups and run.status != "running":
        groups[-1].ended_at = groups[-1].events[-1].at
    return groups


def get_event_subject(event: Moment) -> EventSubject:
    """Return the agent, step and reason that `event` refers to."""
    return decode_subject(event.payload)


def group_payouts_by_payee(payouts: Sequence[PayoutView]) -> list[Payee]:
    payees_by_key: dict[str, Payee] = {}
    for payout in (payout for payout in payouts if payout.amount):
        payee = payees_by_key.setdefault(payout.node_id or payout.role, Payee(payout.node_id, [], 0))
        payee.roles += [] if payout.role in payee.roles else [payout.role]
        payee.amount += payout.amount
    return sorted(payees_by_key.values(), key=lambda payee: -payee.amount)


def _mark_rework_events(events: Sequence[Moment]) -> Iterator[Moment]:
    rework_phase, previous_phase = "", ""
    for event in events:
        if (change := decode_event(event, PhaseChanged)) and change.phase != "delegated":
            is_retry = previous_phase in ("failed", "expired")
            rework_phase = "" if change.phase != "running" else "retried" if is_retry else "sent_back"
            previous_phase = change.phase
        yield replace(event, phase=rework_phase) if rework_phase else event
