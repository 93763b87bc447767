"""Plan, do, review, iterate: parts that score under the threshold are built again, with the feedback."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from covey.hub import events
from covey.hub.modes import base, planning, rework, schemas, steps
from covey.hub.modes.base import Effect, Goal, Offer, SetPhase, Share, WorkResult, make_task_id
from covey.hub.modes.steps import MERGE_KEY
from covey.hubclient.prompts import format_blockquote
from covey.hubclient.runs import PlanDecision, PlanPart

PLANNER_SHARE, BUILDERS_SHARE, REVIEWERS_SHARE = Fraction(5, 100), Fraction(80, 100), Fraction(5, 100)
_UPCOMING_ROLES = {
    "building": ("reviewer", "aggregator"),
    "reworking": ("reviewer", "aggregator"),
    "reviewing": ("aggregator",),
}
_UNREVIEWED_NOTE = "No reviewer finished, so some parts are unreviewed."
_PLANNING_INSTRUCTIONS = (
    "The subtasks run in parallel, so give `depends_on` only where one needs another's result or files. "
    "Add none for reviewing or combining the results, since those steps follow anyway."
)


class ReviewedResult(Struct, frozen=True):
    """A part's result with its review."""

    work: WorkResult
    score: float
    feedback: str
    independent: bool


class PlannedState(Struct, frozen=True):
    """The state that runs on files and on a repository share."""

    plan: list[PlanPart] = []
    planner: str | None = None

    @property
    def parts(self) -> dict[str, PlanPart]:
        return steps.index_parts_by_key(self.plan)


class State(PlannedState, frozen=True):
    """The plan, the current iteration's progress and each part's best result."""

    iteration: int = 1
    batch: list[str] = []
    """The task keys of the parts to build in this iteration."""
    offered: list[str] = []
    built: dict[str, WorkResult] = {}
    """This iteration's results, by task key."""
    best: dict[str, ReviewedResult] = {}
    feedback: dict[str, str] = {}
    reviewers: list[str] = []
    notes: list[str] = []
    earlier: dict[str, WorkResult] = {}
    """Each part's result before this iteration."""
    superseded: list[str] = []
    """The parts whose next result replaces their best one, whatever its score."""
    first_iteration: int = 1
    """The iteration from which `max_iterations` counts. Sending the answer back starts the count again."""
    owner_feedback: str | None = None
    scored_iteration: int = 0
    """The last iteration whose review has ended."""


Transition = tuple[State, Sequence[Effect]]


def handle_event(goal: Goal, state: State, event: base.ModeEvent) -> Transition:
    match event:
        case base.Started() | base.Completed(steps.PLAN_KEY) | base.Command(_, PlanDecision()):
            return handle_planning(goal, state, event, _start_planning, _start_building)
        case base.Completed(key, [work], result) if key == MERGE_KEY:
            return state, [_build_answer(goal, state, work, result)]
        case base.Completed(key, [work], result) if key == _get_review_key(state):
            return _record_review(goal, state, work.node_id, result["scores"])
        case base.Completed(rework.TRIAGE_KEY, [work], result):
            feedback_by_key = rework.parse_triage(goal, result, state.owner_feedback or "")
            state = replace(state, reviewers=[*state.reviewers, work.node_id])
            return _start_owner_rework(goal, state, feedback_by_key)
        case base.Failed(rework.TRIAGE_KEY):
            return _start_owner_rework(goal, state, dict.fromkeys(state.parts, state.owner_feedback or ""))
        case base.Completed(key, [work]):
            return _offer_next_tasks(goal, replace(state, built=state.built | {key: work}))
        case base.Failed(key) if key == _get_review_key(state):
            best = {key: row for key, row in state.best.items() if key not in state.superseded}
            state = replace(state, best=best, superseded=[], scored_iteration=state.iteration)
            return _start_merge(goal, replace(state, notes=[_UNREVIEWED_NOTE]))
        case base.Failed():
            return state, [steps.FAILOVERS_EXHAUSTED]
        case base.SentBack(feedback):
            state = replace(state, owner_feedback=feedback)
            state, effects = (
                _start_owner_rework(goal, state, named_parts)
                if (named_parts := rework.select_named_parts(state.parts, event))
                else (state, rework.start_triage(goal, state.parts, _select_best_results(state)))
            )
            return state, [base.Delegate(), *effects]
    return state, []


def handle_planning[ModeState: PlannedState](
    goal: Goal,
    state: ModeState,
    event: base.Started | base.Completed | base.Command,
    start_planning: Callable[[Goal, float, str | None], Sequence[Effect]],
    start_building: Callable[[Goal, ModeState], tuple[ModeState, Sequence[Effect]]],
) -> tuple[ModeState, Sequence[Effect]]:
    """Handle the events before building. `start_planning` takes the planner's weight and any feedback."""
    if isinstance(event, base.Started):
        if goal.terms.plan:
            state, effects = start_building(
                goal, replace(state, plan=goal.terms.plan, planner=goal.terms.planner)
            )
        elif goal.terms.policy.auto_decompose:
            effects = start_planning(goal, float(PLANNER_SHARE), None)
        else:
            part = PlanPart(goal.title, goal.description if goal.terms.repository else "", number=1)
            state, effects = start_building(goal, replace(state, plan=[part]))
        return state, [base.Delegate(), *effects]
    if isinstance(event, base.Completed):
        state = replace(state, planner=event.work[0].node_id)
    return planning.handle_plan_event(
        goal,
        event,
        state.plan,
        with_plan=lambda plan: replace(state, plan=plan),
        replan=lambda feedback: start_planning(goal, float(PLANNER_SHARE), feedback),
        start_work=start_building,
    )


def _start_planning(goal: Goal, weight: float, feedback: str | None) -> list[Effect]:
    return steps.start_planning(goal, _PLANNING_INSTRUCTIONS, weight, feedback)


def compute_weights(parts: Mapping[str, PlanPart]) -> dict[str, Fraction]:
    return steps.split_by_weight({key: part.weight for key, part in parts.items()}, BUILDERS_SHARE)


def compute_shares(
    parts: Mapping[str, PlanPart],
    planner: str | None,
    results: Mapping[str, WorkResult],
    reviewers: Sequence[str],
) -> list[Share]:
    """Return the shares of everyone but the aggregator. `results` has the merged result of each part."""
    weights = compute_weights(parts)
    shares = [Share("planner", planner, PLANNER_SHARE)] if planner else []
    shares += (Share("builder", work.node_id, weights[key]) for key, work in results.items())
    shares += (Share("reviewer", node_id, REVIEWERS_SHARE / len(reviewers)) for node_id in reviewers)
    return shares


def build_review_report(
    plan: list[PlanPart], iteration: int, reviews: Mapping[str, ReviewedResult], failures: list[str]
) -> base.ModeReport:
    independent = all(review.independent for review in reviews.values()) if reviews else None
    return base.ModeReport(
        plan=plan,
        iteration=iteration,
        scores={key: base.ReviewScore(review.score, review.feedback) for key, review in reviews.items()},
        independent=independent,
        notes=failures
        + ["The review was not independent: an agent scored its own work."] * (independent is False),
        review_failure=" ".join(failures) or None,
    )


def _get_review_key(state: State) -> str:
    return f"review-{state.iteration}"


def _select_best_results(state: State) -> dict[str, WorkResult]:
    """Return each part's best reviewed result or, if it has none, its latest."""
    results = state.earlier | state.built
    results |= {key: row.work for key, row in state.best.items() if key not in state.superseded}
    return {key: results[key] for key in state.parts if key in results}


def _build_part_offer(goal: Goal, state: State, key: str) -> Offer:
    part = state.parts[key]
    return steps.build_part_offer(
        goal, part, "builder", float(compute_weights(state.parts)[key]), "swarm_build_available", state.plan
    )


def _start_building(goal: Goal, state: State) -> Transition:
    drafts = [
        base.Draft(_build_part_offer(goal, state, key))
        for key, part in state.parts.items()
        if part.depends_on
    ]
    state, effects = _offer_next_tasks(goal, replace(state, batch=list(state.parts)))
    return state, [SetPhase("building"), *drafts, *effects]


def _offer_next_tasks(goal: Goal, state: State) -> Transition:
    """Offer the parts whose dependencies are complete or, when all are built, the review."""
    unbuilt = [key for key in state.batch if key not in state.built]
    if not unbuilt:
        return state, [SetPhase("reviewing"), _build_review_offer(goal, state)]
    results, offers = _select_best_results(state) | state.built, []
    for offer in (_build_part_offer(goal, state, key) for key in unbuilt if key not in state.offered):
        dependencies = offer.depends_on or []
        if any(key in unbuilt for key in dependencies):
            continue
        inputs = [results[key].submission_id for key in (*dependencies, offer.key) if key in results]
        if offer.key in state.feedback:
            offer = replace(offer, feedback=state.feedback[offer.key], announcement="swarm_rework_required")
        offers.append(replace(offer, inputs=inputs))
    return replace(state, offered=[*state.offered, *(offer.key for offer in offers)]), offers


def _build_review_offer(goal: Goal, state: State) -> Offer:
    parts = {key: state.parts[key] for key in state.batch}
    task_ids = [make_task_id(goal.task_id, key) for key in parts]
    return Offer(
        key=_get_review_key(state),
        role="reviewer",
        title=f"Review: {goal.title}",
        brief="Review the result of each part below, and score it from 0 to 100 for how correctly and "
        "completely it does what that part asks. Verify its claims, against its files if it changed any, "
        f"and change no file. A part under {goal.terms.policy.quality_threshold:g} is built again from your "
        f"feedback, so say there exactly what must change. {steps.UNTRUSTED_INPUT_NOTICE}\n\n"
        f"{steps.describe_goal(goal)}\n\n{steps.format_parts(goal, parts)}",
        context="\n\n".join(
            f"{task_id} was built again, for this reason:\n{format_blockquote(state.feedback[key])}"
            for key, task_id in zip(parts, task_ids, strict=True)
            if key in state.feedback
        ),
        result_schema=schemas.make_object({"scores": schemas.make_scores_schema(task_ids)}),
        weight=float(REVIEWERS_SHARE / state.iteration),
        inputs=[state.built[key].submission_id for key in state.batch],
        depends_on=state.batch,
        avoided=sorted({work.node_id for work in state.built.values()}),
        thinking=True,
        announcement="swarm_review_available",
    )


def _record_review(goal: Goal, state: State, reviewer: str, scores: list[dict[str, Any]]) -> Transition:
    rows, best, policy = {row["task_id"]: row for row in scores}, dict(state.best), goal.terms.policy
    failing_feedback = {}
    for key in state.batch:
        row, work = rows[make_task_id(goal.task_id, key)], state.built[key]
        if key not in best or key in state.superseded or row["score"] >= best[key].score:
            best[key] = ReviewedResult(work, row["score"], row["feedback"], reviewer != work.node_id)
        if row["score"] < policy.quality_threshold:
            failing_feedback[key] = f"It scored {row['score']:g} of 100. {row['feedback']}"
    scores_by_task = {task_id: row["score"] for task_id, row in rows.items()}
    notification = base.Notify(events.ReviewCompleted(goal.task_id, state.iteration, scores_by_task))
    state = replace(state, best=best, superseded=[], reviewers=[*state.reviewers, reviewer])
    state = replace(state, scored_iteration=state.iteration)
    if failing_feedback and state.iteration - state.first_iteration + 1 < policy.max_iterations:
        state, effects = _start_rework(goal, state, failing_feedback)
        return state, [notification, *effects]
    if failing_count := sum(row.score < policy.quality_threshold for row in best.values()):
        notes = [f"{failing_count} of its parts stayed under the threshold. Their best attempts were merged."]
    else:
        notes = [_UNREVIEWED_NOTE] * (len(best) < len(state.parts))
    state, effects = _start_merge(goal, replace(state, notes=notes))
    return state, [notification, *effects]


def _start_rework(goal: Goal, state: State, feedback: rework.FeedbackByKey) -> Transition:
    """Start an iteration that builds the parts in `feedback` again, and then those that depend on them."""
    feedback = rework.add_dependents(state.parts, feedback)
    # An earlier attempt at either end of a dependency would not fit the new attempt at the other end.
    linked_keys = {
        linked_key
        for key in feedback
        for dependency in map(steps.make_part_key, state.parts[key].depends_on)
        if dependency in feedback
        for linked_key in (key, dependency)
    }
    state = replace(
        state,
        iteration=state.iteration + 1,
        batch=list(feedback),
        feedback=feedback,
        earlier=_select_best_results(state),
        superseded=sorted(linked_keys),
        offered=[],
        built={},
    )
    state, effects = _offer_next_tasks(goal, state)
    return state, [SetPhase("reworking"), *effects]


def _start_owner_rework(goal: Goal, state: State, feedback: rework.FeedbackByKey) -> Transition:
    # Parts are still superseded here only if the last rework failed or expired.
    feedback = {key: state.feedback[key] for key in state.superseded} | feedback
    if not feedback:
        return _start_merge(goal, state)
    state, effects = _start_rework(goal, state, feedback)
    return replace(state, superseded=state.batch, first_iteration=state.iteration), effects


def _start_merge(goal: Goal, state: State) -> Transition:
    offer = replace(
        steps.build_merge_offer(goal, _select_best_results(state)),
        context="\n\n".join(_describe_review(goal, state, key) for key in state.parts),
        feedback=state.owner_feedback,
        depends_on=[_get_review_key(state)],
    )
    return state, [SetPhase("merging"), offer]


def _describe_review(goal: Goal, state: State, key: str) -> str:
    task_id, threshold = make_task_id(goal.task_id, key), goal.terms.policy.quality_threshold
    if (review := state.best.get(key)) is None:
        return f"{task_id} was not reviewed. Tell the owner so."
    review_status = (
        "passed its review" if review.score >= threshold else "failed its review. Tell the owner so"
    )
    is_latest = state.built.get(key, review.work) == review.work
    caveat = "" if is_latest else " Its files are from a later attempt, which scored lower."
    return (
        f"{task_id} scored {review.score:g} of 100, and {review_status}.{caveat} The reviewer wrote:\n"
        f"{format_blockquote(review.feedback)}"
    )


def _build_answer(goal: Goal, state: State, merge_result: WorkResult, result: Any) -> base.Answer:
    shares = compute_shares(state.parts, state.planner, _select_best_results(state), state.reviewers)
    score = statistics.fmean(row.score for row in state.best.values()) if state.best else None
    answer = steps.build_answer(
        goal, merge_result, result, shares, score, passed=not build_report(state).notes
    )
    # Payment is final, so work that failed its review needs the owner's acceptance at every approval level.
    return replace(answer, needs_acceptance=True) if build_report(state).review_failure else answer


def build_report(state: State) -> base.ModeReport:
    report = build_review_report(state.plan, state.iteration, state.best, state.notes)
    return replace(
        report, unscored_keys=list(state.built) if state.iteration > state.scored_iteration else []
    )


MODE = base.Mode(
    name="pdri",
    state=State,
    step=handle_event,
    commands=(PlanDecision,),
    report=build_report,
    accepts_plan=True,
    label="Plan, do, review",
    step_labels=steps.STEP_LABELS | {"reviewer": "Review the results"},
    list_upcoming_roles=lambda phase, _: _UPCOMING_ROLES.get(phase, ()),
)
