"""Best of N on a repository. Candidates that fail the check are out, and a judge picks one of the rest."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from covey.hub.modes import base, diverge, repository_steps, schemas, steps
from covey.hub.modes.base import Effect, Goal, Offer, SetPhase, WorkResult, make_task_id


class State(Struct, frozen=True):
    """The pending candidates, those that passed the check, and the judge's ranking, best first."""

    waiting: list[str] = []
    candidates: dict[str, WorkResult] = {}
    eliminated: dict[str, WorkResult] = {}
    is_overdue: bool = False
    scores: dict[str, base.ReviewScore] = {}
    judge: str | None = None
    review_failure: str | None = None
    owner_feedback: str | None = None


Transition = tuple[State, Sequence[Effect]]


def handle_event(goal: Goal, state: State, event: base.ModeEvent) -> Transition:
    match event:
        case base.Started():
            offers = [
                replace(_build_solver_offer(goal, state, f"answer-{number}"), preferred=node_id)
                for number, node_id in enumerate(goal.terms.team, 1)
            ]
            timer = base.SetTimer("converge", goal.terms.assignment_ms)
            effects: list[Effect] = [base.Delegate(), SetPhase(base.BLIND_PHASE), *offers, timer]
            return State([offer.key for offer in offers]), effects
        case base.Completed(steps.MERGE_KEY, [work], result):
            return _record_ranking(goal, state, work, result)
        case base.Completed(key, [work]):
            if work.git and work.git.check and not work.git.check.passed:
                state = replace(state, eliminated=state.eliminated | {key: work})
            else:
                state = replace(state, candidates=state.candidates | {key: work})
            return _start_judging_if_ready(goal, state, key)
        case base.Failed(steps.MERGE_KEY):
            return state, [steps.FAILOVERS_EXHAUSTED]
        case base.Failed(key):
            return _start_judging_if_ready(goal, state, key)
        case base.TimerFired() if state.waiting:
            return _start_judging_if_ready(goal, replace(state, is_overdue=True))
        case base.SentBack(feedback):
            winner_key = next(iter(state.scores))
            state = State([winner_key], scores=state.scores, owner_feedback=feedback)
            return state, [
                base.Delegate(),
                SetPhase("reworking"),
                _build_solver_offer(goal, state, winner_key),
            ]
    return state, []


def _build_solver_offer(goal: Goal, state: State, key: str) -> Offer:
    introduction = (
        "Your worktree has the winning implementation of the goal below. Change it as the owner says."
        if state.owner_feedback
        else "Implement the whole goal below, with tests. Other agents do so too, and a judge picks one of "
        "the changes that pass the check."
    )
    return Offer(
        key=key,
        role="solver",
        brief=f"{introduction}\n\n{steps.describe_goal(goal)}",
        weight=float(steps.CONTRIBUTORS_SHARE / len(goal.terms.team)),
        feedback=state.owner_feedback,
        panel="answers",
        # When the winner is sent back, the authors of the other candidates may take it too.
        excluded=[],
        announcement="diverge_task_assigned",
    )


def _start_judging_if_ready(goal: Goal, state: State, finished_key: str = "") -> Transition:
    state = replace(state, waiting=[key for key in state.waiting if key != finished_key])
    if state.waiting and not (state.is_overdue and state.candidates):
        return state, []
    if not state.candidates:
        return state, [
            base.Fail("No candidate passed the check.") if state.eliminated else steps.FAILOVERS_EXHAUSTED
        ]
    task_ids = [make_task_id(goal.task_id, key) for key in state.candidates]
    offer = replace(
        steps.build_merge_offer(goal, state.candidates),
        role="judge",
        title=f"Pick the best change for: {goal.title}",
        brief="Each candidate implements the goal below, and passed the project's check. "
        "Score each from 0 to 100 by its diff: whether it does all that was asked, is correct, is tested and "
        "is simple. The one with the highest score becomes the result, unchanged. In `answer`, tell the "
        f"owner what that one does, and why it won.\n\n{steps.describe_goal(goal)}",
        result_schema=repository_steps.make_answer_schema(scores=schemas.make_scores_schema(task_ids)),
        avoided=[work.node_id for work in state.candidates.values()],
    )
    return replace(state, waiting=[]), [*map(base.Withdraw, state.waiting), SetPhase("converging"), offer]


def _record_ranking(goal: Goal, state: State, judge: WorkResult, result: Any) -> Transition:
    scores = diverge.parse_ranking(goal, result)
    review_failure = diverge.describe_low_score(goal, scores, "change")
    state = replace(state, scores=scores, judge=judge.node_id, review_failure=review_failure)
    shares, winner_key = diverge.compute_solver_shares(state.candidates, scores), next(iter(scores))
    winner = replace(judge, git=state.candidates[winner_key].git)
    passed = bool(build_report(state).independent)
    answer = steps.build_answer(goal, winner, result, shares, scores[winner_key].score, passed=passed)
    return state, [replace(answer, needs_acceptance=True) if state.review_failure else answer]


def build_report(state: State) -> base.ModeReport:
    scores = state.scores | dict.fromkeys(state.eliminated, base.ReviewScore(0, "It failed the check."))
    return diverge.build_ranking_report(state.candidates, scores, state.judge, state.review_failure)


MODE = base.Mode(
    name=diverge.MODE.name,
    state=State,
    step=handle_event,
    report=build_report,
    panel=diverge.MODE.panel,
    list_upcoming_roles=diverge.MODE.list_upcoming_roles,
)
