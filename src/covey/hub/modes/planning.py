"""The planning phase that several modes share: the owner confirms, edits or rejects each plan."""

from collections.abc import Callable, Sequence

from covey.hub.modes import base, steps
from covey.hub.modes.base import Effect, Goal
from covey.hubclient.runs import PlanDecision, PlanPart


def handle_plan_event[State](
    goal: Goal,
    event: base.Completed | base.Command,
    proposed_plan: list[PlanPart],
    *,
    with_plan: Callable[[list[PlanPart]], State],
    replan: Callable[[str], Sequence[Effect]],
    start_work: Callable[[Goal, State], tuple[State, Sequence[Effect]]],
) -> tuple[State, Sequence[Effect]]:
    """Handle the planner's result, or the owner's `PlanDecision` on `proposed_plan`.

    `with_plan` returns the mode's state with another plan. `replan` takes the owner's feedback.
    """
    match event:
        case base.Completed(_, _, result):
            state = with_plan(steps.parse_plan(result))
            if goal.terms.confirm_plan:
                return state, [base.SetPhase(base.CONFIRMING_PHASE)]
            return start_work(goal, state)
        case base.Command(_, PlanDecision() as decision):
            if decision.feedback:
                return with_plan(proposed_plan), replan(decision.feedback)
            plan = decision.subtasks or proposed_plan
            return start_work(goal, with_plan(steps.require_valid_plan(plan, goal.terms.policy.max_subtasks)))
    raise ValueError(f"{event!r} is not an event of the planning phase.")
