"""Plan, do, review, iterate on a repository. Each part is reviewed as soon as its commit passes the check."""

import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from covey.hub import events
from covey.hub.modes import base, pdri, repository_steps, rework, steps
from covey.hub.modes.base import Effect, Goal, Offer, SetPhase, WorkResult, make_task_id
from covey.hub.modes.pdri import REVIEWERS_SHARE, ReviewedResult
from covey.hub.modes.steps import MERGE_KEY
from covey.hubclient.prompts import format_blockquote
from covey.hubclient.runs import PlanDecision

_REVIEW_PREFIX = "review-"


class PartState(Struct, frozen=True):
    """The progress of one part. It is finished once it has `accepted`."""

    is_offered: bool = False
    iteration: int = 1
    latest: WorkResult | None = None
    best: ReviewedResult | None = None
    accepted: WorkResult | None = None
    feedback: str | None = None
    """Why it is built again."""

    @property
    def current_work(self) -> WorkResult | None:
        return self.accepted or self.latest


class State(pdri.PlannedState, frozen=True):
    """The plan, and each part's progress by its task key."""

    progress: dict[str, PartState] = {}
    reviewers: list[str] = []
    owner_feedback: str | None = None
    threshold: float = 0


Transition = tuple[State, Sequence[Effect]]


def handle_event(goal: Goal, state: State, event: base.ModeEvent) -> Transition:
    match event:
        case base.Started() | base.Completed(steps.PLAN_KEY) | base.Command(_, PlanDecision()):
            return pdri.handle_planning(goal, state, event, repository_steps.start_planning, _start_building)
        case base.Completed(key, [work], result) if key == MERGE_KEY:
            return state, [_build_answer(goal, state, work, result)]
        case base.Completed(rework.TRIAGE_KEY, _, result):
            return _start_rework(goal, state, rework.parse_triage(goal, result, state.owner_feedback or ""))
        case base.Completed(key, [work], result) if key.startswith(_REVIEW_PREFIX):
            return _record_review(goal, state, key.removeprefix(_REVIEW_PREFIX), work.node_id, result)
        case base.Completed(key, [work]):
            return _update_part(state, key, latest=work), [_build_review_offer(goal, state, key, work)]
        case base.Failed(key) if key.startswith(_REVIEW_PREFIX):
            key = key.removeprefix(_REVIEW_PREFIX)
            state = _update_part(state, key, accepted=state.progress[key].latest, best=None)
            return _offer_next_tasks(goal, state)
        case base.Failed(rework.TRIAGE_KEY):
            return _start_rework(goal, state, dict.fromkeys(state.parts, state.owner_feedback or ""))
        case base.Failed():
            return state, [steps.FAILOVERS_EXHAUSTED]
        case base.SentBack(feedback):
            state = replace(state, owner_feedback=feedback)
            if named_parts := rework.select_named_parts(state.parts, event):
                state, effects = _start_rework(goal, state, named_parts)
            else:
                results = {
                    key: part.current_work for key, part in state.progress.items() if part.current_work
                }
                effects = rework.start_triage(goal, state.parts, results)
            return state, [base.Delegate(), *effects]
    return state, []


def _update_part(state: State, key: str, **changes: object) -> State:
    return replace(state, progress=state.progress | {key: replace(state.progress[key], **changes)})


def _build_part_offer(goal: Goal, state: State, key: str) -> Offer:
    weight = float(pdri.compute_weights(state.parts)[key])
    return repository_steps.build_part_offer(goal, state.plan, state.parts[key], weight)


def _start_building(goal: Goal, state: State) -> Transition:
    progress = {key: PartState() for key in state.parts}
    state = replace(state, progress=progress, threshold=goal.terms.policy.quality_threshold)
    drafts = [
        base.Draft(_build_part_offer(goal, state, key))
        for key, part in state.parts.items()
        if part.depends_on
    ]
    state, effects = _offer_next_tasks(goal, state)
    return state, [SetPhase("building"), *drafts, *effects]


def _offer_next_tasks(goal: Goal, state: State) -> Transition:
    """Offer the parts whose dependencies are accepted or, when all are, the merge."""
    accepted = {key: part.accepted for key, part in state.progress.items() if part.accepted}
    if len(accepted) == len(state.plan):
        return state, [SetPhase("merging"), _build_merge_offer(goal, state, accepted)]
    offers = []
    for key, progress in state.progress.items():
        dependencies = [steps.make_part_key(number) for number in state.parts[key].depends_on]
        if progress.is_offered or not accepted.keys() >= set(dependencies):
            continue
        inputs = [*(accepted[dependency] for dependency in dependencies), progress.latest]
        offer = replace(
            _build_part_offer(goal, state, key), inputs=[work.submission_id for work in inputs if work]
        )
        if progress.feedback is not None:
            offer = replace(offer, feedback=progress.feedback, announcement="swarm_rework_required")
        offers.append(offer)
        state = _update_part(state, key, is_offered=True)
    return state, offers


def _build_review_offer(goal: Goal, state: State, key: str, work: WorkResult) -> Offer:
    part, best = state.parts[key], state.progress[key].best
    earlier_review = (
        f"\n\nAn earlier version scored {best.score:g}:\n{format_blockquote(best.feedback)}" if best else ""
    )
    return Offer(
        key=_REVIEW_PREFIX + key,
        role="reviewer",
        title=f"Review: {part.title}",
        brief="Review the change in this worktree, and score it from 0 to 100: whether it does what was "
        "asked, is correct, is tested, and weakens no test. Verify its author's account against the code. "
        f"Score under {state.threshold:g} if anything must change, and say exactly what in `feedback`: it "
        "then goes back to a builder. Otherwise `feedback` goes into the summary for the goal's owner."
        f"\n\nIt was to implement this:\n{repository_steps.format_part(part)}"
        f"{repository_steps.format_context(goal, state.plan, part)}"
        f"{earlier_review}",
        result_schema=repository_steps.REVIEW_SCHEMA,
        weight=float(REVIEWERS_SHARE / len(state.plan)),
        inputs=[work.submission_id],
        depends_on=[key],
        avoided=[work.node_id],
        announcement="swarm_review_available",
    )


def _record_review(goal: Goal, state: State, key: str, reviewer: str, result: Any) -> Transition:
    progress, score = state.progress[key], result["score"]
    assert progress.latest
    review = ReviewedResult(progress.latest, score, result["feedback"], reviewer != progress.latest.node_id)
    best = progress.best if progress.best and progress.best.score > score else review
    state = _update_part(replace(state, reviewers=[*state.reviewers, reviewer]), key, best=best)
    if score < state.threshold and progress.iteration < goal.terms.policy.max_iterations:
        feedback = f"A reviewer scored it {score:g} of 100. {review.feedback}"
        state = _update_part(
            state, key, is_offered=False, iteration=progress.iteration + 1, feedback=feedback
        )
    else:
        state = _update_part(state, key, accepted=best.work)
    event = events.ReviewCompleted(goal.task_id, progress.iteration, {make_task_id(goal.task_id, key): score})
    state, effects = _offer_next_tasks(goal, state)
    return state, [base.Notify(event), *effects]


def _start_rework(goal: Goal, state: State, feedback: rework.FeedbackByKey) -> Transition:
    """Build the parts in `feedback` again, with their dependents and those that a failed rework left."""
    unfinished = {key: part.feedback or "" for key, part in state.progress.items() if not part.accepted}
    progress = {
        key: PartState(latest=state.progress[key].current_work, feedback=text)
        for key, text in rework.add_dependents(state.parts, unfinished | feedback).items()
    }
    state, effects = _offer_next_tasks(goal, replace(state, progress=state.progress | progress))
    return state, [SetPhase("reworking"), *effects]


def _build_merge_offer(goal: Goal, state: State, accepted: dict[str, WorkResult]) -> Offer:
    reviews = "\n\n".join(
        f"{make_task_id(goal.task_id, key)} "
        + (
            f"scored {best.score:g}. Its reviewer wrote:\n{format_blockquote(best.feedback or 'Nothing.')}"
            if (best := progress.best)
            else "was not reviewed."
        )
        for key, progress in state.progress.items()
    )
    return replace(
        steps.build_merge_offer(goal, accepted),
        title=f"Merge the parts of: {goal.title}",
        brief=f"{steps.SUMMARY_INSTRUCTIONS} Mention any reviewer's point that remains open.\n\n"
        f"{steps.describe_goal(goal)}\n\n"
        f"The reviews of the parts:\n\n{reviews}",
        result_schema=repository_steps.make_answer_schema(),
        feedback=state.owner_feedback,
        depends_on=[_REVIEW_PREFIX + key for key in accepted],
    )


def _build_answer(goal: Goal, state: State, merge_result: WorkResult, result: Any) -> base.Answer:
    accepted = {key: part.accepted for key, part in state.progress.items() if part.accepted}
    shares = pdri.compute_shares(state.parts, state.planner, accepted, state.reviewers)
    report = build_report(state)
    score = statistics.fmean(review.score for review in report.scores.values()) if report.scores else None
    answer = steps.build_answer(goal, merge_result, result, shares, score, passed=not report.notes)
    return replace(answer, needs_acceptance=True) if report.review_failure else answer


def build_report(state: State) -> base.ModeReport:
    reviews = {key: part.best for key, part in state.progress.items() if part.best}
    finished = [part for part in state.progress.values() if part.accepted]
    failures = []
    if count := sum(part.best is None for part in finished):
        failures.append(f"No reviewer finished for {count} of its parts.")
    if count := sum(part.best.score < state.threshold for part in finished if part.best):
        failures.append(f"{count} of its parts stayed under the threshold. Their best attempts were merged.")
    iteration = max((part.iteration for part in state.progress.values()), default=1)
    return replace(
        pdri.build_review_report(state.plan, iteration, reviews, failures),
        unscored_keys=[key for key, part in state.progress.items() if part.is_offered and not part.accepted],
    )


def _list_upcoming_roles(phase: str, roles: Collection[str]) -> Sequence[str]:
    if phase not in ("building", "reworking"):
        return ()
    counts = Counter(roles)
    return ["reviewer"] * (counts["builder"] - counts["reviewer"]) + ["aggregator"]


MODE = base.Mode(
    name=pdri.MODE.name,
    state=State,
    step=handle_event,
    commands=(PlanDecision,),
    report=build_report,
    list_upcoming_roles=_list_upcoming_roles,
)
