"""Decides which parts of a plan are done again after the owner sends the answer back."""

import graphlib
from collections.abc import Mapping
from typing import Any

from covey.hub.modes import base, schemas, steps
from covey.hub.modes.base import Effect, Goal, WorkResult, make_task_id
from covey.hubclient.runs import PlanPart

TRIAGE_KEY = "triage"
_MIN_UNCONCERNED_SCORE = 50

type FeedbackByKey = dict[str, str]
"""The task keys of the parts to do again, each with what must change."""


def start_triage(
    goal: Goal, parts: Mapping[str, PlanPart], results: Mapping[str, WorkResult]
) -> list[Effect]:
    """Return the effects that ask a reviewer which of `results` the owner's feedback concerns."""
    offer = base.Offer(
        key=TRIAGE_KEY,
        role="reviewer",
        title=f"Find the parts to redo: {goal.title}",
        brief="The owner rejected the answer to the goal below. Decide which parts must be done again to "
        "satisfy the owner's latest feedback, which is at the end of the owner's instructions. Give such a "
        "part the score 0, and say in its feedback what its author must change. Give every other part 100. "
        "The final answer is written again in any case. Change no file. "
        f"{steps.UNTRUSTED_INPUT_NOTICE}\n\n{steps.describe_goal(goal)}\n\n"
        f"{steps.format_parts(goal, {key: parts[key] for key in results})}",
        result_schema=schemas.make_object(
            {"scores": schemas.make_scores_schema([make_task_id(goal.task_id, key) for key in results])}
        ),
        weight=0,
        inputs=[work.submission_id for work in results.values()],
        depends_on=list(results),
        thinking=True,
        announcement="swarm_review_available",
    )
    return [base.SetPhase("reviewing"), offer]


def parse_triage(goal: Goal, result: Any, owner_feedback: str) -> FeedbackByKey:
    """Return the parts that the triage's `result` selects."""
    return {
        row["task_id"].removeprefix(f"{goal.task_id}-"): (
            f"{owner_feedback}\n\nA reviewer adds, about this part: {row['feedback']}"
        )
        for row in result["scores"]
        if row["score"] < _MIN_UNCONCERNED_SCORE
    }


def select_named_parts(parts: Mapping[str, PlanPart], event: base.SentBack) -> FeedbackByKey:
    """Return the parts that the owner named or, if the plan has only one, that part."""
    return {
        key: event.feedback
        for key, part in parts.items()
        if part.number in event.part_numbers or len(parts) == 1
    }


def add_dependents(parts: Mapping[str, PlanPart], feedback: FeedbackByKey) -> FeedbackByKey:
    """Return `feedback` with each part that depends on one of its parts, directly or not, in plan order."""
    dependencies = {key: list(map(steps.make_part_key, part.depends_on)) for key, part in parts.items()}
    feedback = dict(feedback)
    for key in graphlib.TopologicalSorter(dependencies).static_order():
        if titles := [repr(parts[other].title) for other in dependencies[key] if other in feedback]:
            notice = f"This part builds on {' and '.join(titles)}, which was done again. Update it to match."
            feedback[key] = "\n\n".join(filter(None, [feedback.get(key), notice]))
    return {key: feedback[key] for key in parts if key in feedback}
