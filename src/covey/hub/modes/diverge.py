"""Diverge and converge: several nodes answer independently, then a judge ranks and merges the answers."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from covey.hub.modes import base, schemas, steps
from covey.hub.modes.base import Effect, Goal, Offer, SetPhase, Share, WorkResult, make_task_id

_DEFAULT_SOLVER_COUNT = 3


class State(Struct, frozen=True):
    """The pending tasks, the answers received and the judge's scores."""

    waiting: list[str] = []
    answers: dict[str, WorkResult] = {}
    overdue: bool = False
    marks: dict[str, base.ReviewScore] = {}
    """The judge's scores, by task key."""
    judge: str | None = None
    review_failure: str | None = None


def handle_event(goal: Goal, state: State, event: base.ModeEvent) -> tuple[State, Sequence[Effect]]:
    match event:
        case base.Started():
            offers = [
                _build_solver_offer(goal, index, node_id) for index, node_id in enumerate(goal.terms.team, 1)
            ]
            timer = base.SetTimer("converge", goal.terms.assignment_ms)
            return State([offer.key for offer in offers]), [
                base.Delegate(),
                SetPhase(base.BLIND_PHASE),
                *offers,
                timer,
            ]
        case base.Completed(steps.MERGE_KEY, [work], result):
            return _record_ranking(goal, state, work, result)
        case base.Completed(key, [work]):
            return _start_judging_if_ready(
                goal, replace(_remove_pending_key(state, key), answers=state.answers | {key: work})
            )
        case base.Failed(steps.MERGE_KEY):
            return state, [steps.FAILOVERS_EXHAUSTED]
        case base.Failed(key):
            return _start_judging_if_ready(goal, _remove_pending_key(state, key))
        case base.TimerFired() if state.waiting:
            return _start_judging_if_ready(goal, replace(state, overdue=True))
        case base.SentBack(feedback):
            return state, steps.restart_merge(feedback)
    return state, []


def _remove_pending_key(state: State, key: str) -> State:
    return replace(state, waiting=[other for other in state.waiting if other != key])


def _build_solver_offer(goal: Goal, number: int, node_id: str) -> Offer:
    return Offer(
        key=f"answer-{number}",
        role="solver",
        brief="Achieve the goal below in your own way. Others do so too, unseen, and the results are "
        f"ranked on accuracy, completeness, insight and practicality.\n\n{steps.describe_goal(goal)}",
        weight=float(steps.CONTRIBUTORS_SHARE / len(goal.terms.team)),
        preferred=node_id,
        panel="answers",
        announcement="diverge_task_assigned",
    )


def _start_judging_if_ready(goal: Goal, state: State) -> tuple[State, Sequence[Effect]]:
    if state.waiting and not (state.overdue and state.answers):
        return state, []
    if not state.answers:
        return state, [steps.FAILOVERS_EXHAUSTED]
    task_ids = [make_task_id(goal.task_id, key) for key in state.answers]
    judge_offer = replace(
        steps.build_merge_offer(goal, state.answers),
        role="judge",
        title=f"Rank and merge the answers to: {goal.title}",
        brief="Several agents answered the goal below independently. Score each result from 0 to 100 on "
        "accuracy and completeness, unique insight and practicality. Then merge their best parts into one "
        "complete answer, which is all that the owner reads. Any files that a result changed are in its own "
        "directory under `candidates`. Those of the result with the highest score are applied for you, "
        f"except where you change that file yourself. {steps.UNTRUSTED_INPUT_NOTICE}\n\n"
        f"{steps.describe_goal(goal)}",
        result_schema=schemas.make_merge_schema(scores=schemas.make_scores_schema(task_ids)),
        avoided=[work.node_id for work in state.answers.values()],
    )
    return replace(state, waiting=[]), [
        *map(base.Withdraw, state.waiting),
        SetPhase("converging"),
        judge_offer,
    ]


def _record_ranking(
    goal: Goal, state: State, judge: WorkResult, result: Any
) -> tuple[State, Sequence[Effect]]:
    scores = parse_ranking(goal, result)
    review_failure = describe_low_score(goal, scores, "answer")
    state = replace(state, marks=scores, judge=judge.node_id, review_failure=review_failure)
    shares = compute_solver_shares(state.answers, scores)
    score = sum(review.score for review in scores.values()) / len(scores)
    passed = bool(build_report(state).independent) and score >= goal.terms.policy.quality_threshold
    answer = steps.build_answer(goal, judge, result, shares, score, passed=passed)
    adoption = base.AdoptFiles(next(iter(scores)))
    return state, [adoption, replace(answer, needs_acceptance=True) if review_failure else answer]


def parse_ranking(goal: Goal, result: Any) -> dict[str, base.ReviewScore]:
    """Return the scores in a judge's `result` by task key, best first."""
    rows = sorted(result["scores"], key=lambda row: -row["score"])
    return {
        row["task_id"].removeprefix(f"{goal.task_id}-"): base.ReviewScore(row["score"], row["feedback"], rank)
        for rank, row in enumerate(rows, 1)
    }


def describe_low_score(goal: Goal, ranking: Mapping[str, base.ReviewScore], noun: str) -> str | None:
    """Return the review's failure if the best of `ranking` is under the policy's threshold."""
    score, threshold = next(iter(ranking.values())).score, goal.terms.policy.quality_threshold
    return (
        f"The best {noun} scored {score:g}, under the threshold of {threshold:g}."
        if score < threshold
        else None
    )


def compute_solver_shares(candidates: Mapping[str, WorkResult], ranking: Collection[str]) -> list[Share]:
    weights = {key: len(ranking) - index for index, key in enumerate(ranking)}
    parts = steps.split_by_weight(weights, steps.CONTRIBUTORS_SHARE)
    return [Share("solver", candidates[key].node_id, part) for key, part in parts.items()]


def build_ranking_report(
    candidates: dict[str, WorkResult],
    scores: dict[str, base.ReviewScore],
    judge: str | None,
    review_failure: str | None,
) -> base.ModeReport:
    independent = all(work.node_id != judge for work in candidates.values()) if judge else None
    notes = [review_failure] if review_failure else []
    notes += ["The ranking was not independent: the judge also answered."] * (independent is False)
    return base.ModeReport(
        scores=scores,
        candidates=candidates,
        independent=independent,
        notes=notes,
        review_failure=review_failure,
    )


def build_report(state: State) -> base.ModeReport:
    return build_ranking_report(state.answers, state.marks, state.judge, state.review_failure)


MODE = base.Mode(
    name="diverge",
    state=State,
    step=handle_event,
    report=build_report,
    panel=base.Panel(
        lambda _, solver_count: solver_count or _DEFAULT_SOLVER_COUNT,
        values_synergy=False,
        accepts_solver_count=True,
    ),
    label="Diverge and converge",
    step_labels={"solver": "Answer the goal", "judge": "Rank and merge"},
    list_upcoming_roles=lambda phase, _: ("judge",) if phase == base.BLIND_PHASE else (),
)
