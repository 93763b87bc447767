"""A pipeline: each step receives the previous step's output, and the last output is the answer."""

import graphlib
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from covey.hub.modes import base, planning, rework, steps
from covey.hub.modes.base import Effect, Goal, Offer, SetPhase, Share, WorkResult
from covey.hubclient.prompts import format_blockquote, join_title
from covey.hubclient.runs import PlanDecision, PlanPart

_PLANNING_INSTRUCTIONS = (
    "The subtasks run in order, each with a `role`. Each gets only the output of the one before it, and the "
    "output of the last is the answer."
)


class State(Struct, frozen=True):
    """The ordered steps and the results of those that are complete."""

    plan: list[PlanPart] = []
    done: list[WorkResult] = []
    feedback: dict[str, str] = {}
    """What must change in the steps that the owner's feedback concerns, by task key."""
    owner_feedback: str | None = None

    @property
    def parts(self) -> dict[str, PlanPart]:
        return {make_step_key(position): part for position, part in enumerate(self.plan)}


def make_step_key(position: int) -> str:
    """Return the task key of the step at zero-based `position`."""
    return f"step-{position + 1:02}"


def handle_event(goal: Goal, state: State, event: base.ModeEvent) -> tuple[State, Sequence[Effect]]:
    match event:
        case base.Started() if goal.terms.plan:
            state, effects = _start_pipeline(goal, goal.terms.plan)
            return state, [base.Delegate(), *effects]
        case base.Started():
            return state, [base.Delegate(), *steps.start_planning(goal, _PLANNING_INSTRUCTIONS)]
        case base.Completed(steps.PLAN_KEY) | base.Command(_, PlanDecision()):
            return planning.handle_plan_event(
                goal,
                event,
                state.plan,
                with_plan=lambda plan: replace(state, plan=plan),
                replan=lambda feedback: steps.start_planning(goal, _PLANNING_INSTRUCTIONS, feedback=feedback),
                start_work=lambda goal, state: _start_pipeline(goal, state.plan),
            )
        case base.Completed(rework.TRIAGE_KEY, _, result):
            return _start_rework(goal, state, rework.parse_triage(goal, result, state.owner_feedback or ""))
        case base.Failed(rework.TRIAGE_KEY):
            return _start_rework(goal, state, dict.fromkeys(state.parts, state.owner_feedback or ""))
        case base.Completed(_, [work]):
            state = replace(state, done=[*state.done, work])
            if len(state.done) < len(state.plan):
                return state, [_build_step_offer(goal, state, len(state.done))]
            shares = [
                Share("contributor", step_result.node_id, steps.CONTRIBUTORS_SHARE / len(state.done))
                for step_result in state.done
            ]
            shares.append(Share("aggregator", work.node_id, steps.AGGREGATOR_SHARE))
            return state, [base.Answer(work, shares, needs_acceptance=goal.terms.approval != "autonomous")]
        case base.SentBack(feedback):
            state, effects = _handle_sent_back(goal, replace(state, owner_feedback=feedback), event)
            return state, [base.Delegate(), *effects]
        case base.Failed():
            return state, [steps.FAILOVERS_EXHAUSTED]
    return state, []


def _handle_sent_back(goal: Goal, state: State, event: base.SentBack) -> tuple[State, Sequence[Effect]]:
    named_parts = rework.select_named_parts(state.parts, event)
    # The routes of a pipeline that is not a goal have no place for a reviewer.
    if named_parts or goal.terms.origin != "goal" or not state.done:
        return _start_rework(goal, state, named_parts)
    return state, rework.start_triage(goal, state.parts, dict(zip(state.parts, state.done, strict=False)))


def _start_rework(goal: Goal, state: State, feedback: rework.FeedbackByKey) -> tuple[State, Sequence[Effect]]:
    """Run the pipeline again from the first step in `feedback`, or else run its last step."""
    keys = list(state.parts)
    position = min(len(state.done), len(keys) - 1, *map(keys.index, feedback))
    state = replace(state, done=state.done[:position], feedback=feedback)
    return state, [SetPhase("building"), _build_step_offer(goal, state, position)]


def _start_pipeline(goal: Goal, plan: list[PlanPart]) -> tuple[State, Sequence[Effect]]:
    if any(dependency > (part.number or 0) for part in plan for dependency in part.depends_on):
        parts = {part.number: part for part in plan}
        order = graphlib.TopologicalSorter({part.number: part.depends_on for part in plan}).static_order()
        plan = [parts[number] for number in order]
    state = State(plan)
    drafts = [base.Draft(_build_step_offer(goal, state, position)) for position in range(1, len(plan))]
    return state, [SetPhase("building"), *drafts, _build_step_offer(goal, state, 0)]


def _build_step_offer(goal: Goal, state: State, position: int) -> Offer:
    part, is_last = state.plan[position], position == len(state.plan) - 1
    output_note = (
        "Your result is the final answer, and the owner sees no earlier step's."
        if is_last
        else "Your result and the files that you change are all that the next step gets."
    )
    input_note = f" Start from the result of step {position}. {steps.UNTRUSTED_INPUT_NOTICE}" * bool(position)
    step_text = f"Role: {part.role}\n{join_title(part.title, part.body)}"
    return Offer(
        key=make_step_key(position),
        role="step",
        title=part.title,
        brief=f"Do step {position + 1} of {len(state.plan)} of a pipeline that achieves the goal below. "
        f"{output_note}{input_note}\n\nYour step:\n{format_blockquote(step_text)}\n\n"
        f"{steps.describe_goal(goal)}",
        feedback=state.feedback.get(make_step_key(position), state.owner_feedback),
        signals=steps.get_part_signals(part),
        weight=float(steps.CONTRIBUTORS_SHARE / len(state.plan) + is_last * steps.AGGREGATOR_SHARE),
        inputs=[work.submission_id for work in state.done[-1:]],
        depends_on=[make_step_key(position - 1)] if position else [],
        best_fit=True,
        announcement="pipeline_step_assigned",
    )


MODE = base.Mode(
    name="pipeline",
    state=State,
    step=handle_event,
    commands=(PlanDecision,),
    report=lambda state: base.ModeReport(plan=state.plan),
    accepts_plan=True,
    id_field="pipeline_id",
    label="Pipeline",
    step_labels=steps.STEP_LABELS,
)
