"""An order: work for a provider or the worker pool, paid without acceptance once every assignment ends."""

from collections.abc import Sequence
from fractions import Fraction

from msgspec import Struct

from covey.hub.conversions import MINUTE
from covey.hub.db.tables import RunTerms
from covey.hub.modes import base
from covey.hub.modes.base import ROOT_KEY, Effect, Goal, Offer, Share, WorkResult

_SWARM_WORKER_COUNT = 3
_FAST_THRESHOLD_MS = 15 * MINUTE
_FAST_BONUS = Fraction(6, 5)


class State(Struct, frozen=True):
    """This mode is stateless."""


def handle_event(goal: Goal, state: State, event: base.ModeEvent) -> tuple[State, Sequence[Effect]]:
    match event:
        case base.Started():
            return state, _build_initial_effects(goal.terms)
        case base.TimerFired():
            return state, [base.Unreserve(ROOT_KEY)]
        case base.Completed(_, work):
            return state, [base.Answer(work[0], _compute_shares(goal.terms, work), needs_acceptance=False)]
        case base.Failed():
            return state, [base.Fail("No worker completed the order.")]
    return state, []


def _build_initial_effects(terms: RunTerms) -> list[Effect]:
    if terms.execution_mode == "exclusive":
        return [Offer(key=ROOT_KEY, reserved_for=terms.provider_node_id)]
    if terms.execution_mode == "swarm":
        return [Offer(key=ROOT_KEY, shared=True, crew=_SWARM_WORKER_COUNT)]
    offer = Offer(key=ROOT_KEY, shared=True, reserved_for=terms.provider_node_id)
    window = base.SetTimer("priority_window", terms.priority_window_ms)
    return [offer, window] if terms.provider_node_id else [offer]


def _compute_shares(terms: RunTerms, work: list[WorkResult]) -> list[Share]:
    shares = [Share("platform_fee", None, Fraction(terms.fee_percent, 100))]
    if terms.provider_node_id and terms.execution_mode != "exclusive":
        shares.append(Share("commission", terms.provider_node_id, Fraction(terms.commission_percent, 100)))
    worker_fraction = 1 - sum(share.part for share in shares)
    # All workers did the same task, so its complexity cancels out and only speed affects their shares.
    efforts = {
        item.node_id: _FAST_BONUS if item.took_ms <= _FAST_THRESHOLD_MS else Fraction(1) for item in work
    }
    total = sum(efforts.values())
    return shares + [
        Share("worker", node_id, worker_fraction * effort / total) for node_id, effort in efforts.items()
    ]


MODE = base.Mode(
    name="order",
    state=State,
    step=handle_event,
    is_strategy=False,
    membership="none",
    settles_on_completion=True,
)
