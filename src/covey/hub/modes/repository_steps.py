"""The planning, building and summarising tasks of a repository run."""

from collections.abc import Iterable
from typing import Any

from msgspec.structs import replace

from covey.hub.modes import schemas, steps
from covey.hub.modes.base import Effect, Goal, Offer, SetPhase
from covey.hubclient.prompts import format_blockquote, join_title
from covey.hubclient.runs import PlanPart

REVIEW_SCHEMA = schemas.make_object(
    {
        "score": schemas.make_number(100),
        "feedback": schemas.make_string(4000, "What must change, if anything"),
    }
)


def start_planning(goal: Goal, weight: float, feedback: str | None = None) -> list[Effect]:
    max_parts = goal.terms.policy.max_subtasks
    offer = Offer(
        key=steps.PLAN_KEY,
        role="planner",
        title=f"Plan: {goal.title}",
        brief=f"Read the code, and plan the goal below as 1 to {max_parts} parts. Do not implement it.\n\n"
        "Each part is built by a separate agent, in parallel, and then reviewed, so use the fewest parts "
        f"that are worth that: a small change is one part. {steps.CHECK_INSTRUCTIONS} Give `depends_on` "
        "where a part needs another's code, or changes the same lines. State in each `body` the names and "
        f"signatures that parts share.\n\n{steps.describe_goal(goal)}",
        result_schema=schemas.make_object({"subtasks": _make_parts_schema(max_parts)}),
        weight=weight,
        feedback=feedback,
        announcement="swarm_plan_available",
    )
    return [SetPhase("planning"), offer]


def make_answer_schema(**required: schemas.Schema) -> schemas.Schema:
    """Return the schema of a final answer, without the knowledge graph of other runs."""
    schema = schemas.make_merge_schema(**required)
    properties = {
        name: each for name, each in schema["properties"].items() if name not in schemas.GRAPH_PROPERTIES
    }
    return schema | {"properties": properties}


def format_part(part: PlanPart) -> str:
    """Return the description, the files and the acceptance criteria of `part`."""
    paragraphs = [format_blockquote(join_title(part.title, part.body))]
    if part.files:
        paragraphs.append(
            f"The files that it is expected to change:\n{format_blockquote(', '.join(part.files))}"
        )
    if part.criteria:
        paragraphs.append(f"Its acceptance criteria:\n{_format_list(part.criteria)}")
    return "\n\n".join(paragraphs)


def format_context(goal: Goal, plan: list[PlanPart], part: PlanPart) -> str:
    """Return the goal, and the parts of `plan` other than `part`."""
    other_parts = [
        other.title
        + f" ({', '.join(other.files[:5])})" * bool(other.files)
        + ". Its code is in this worktree" * (other.number in part.depends_on)
        for other in plan
        if other is not part
    ]
    if not other_parts and part.title == goal.title and part.body == goal.description:
        return ""
    text = f"\n\nIt serves this goal:\n{steps.format_goal(goal)}"
    return text + f"\n\nOther agents do the other parts:\n{_format_list(other_parts)}" * bool(other_parts)


def build_part_offer(goal: Goal, plan: list[PlanPart], part: PlanPart, weight: float) -> Offer:
    offer = steps.build_part_offer(goal, part, "builder", weight, "swarm_build_available")
    return replace(offer, brief=f"Implement this:\n{format_part(part)}{format_context(goal, plan, part)}")


def _format_list(items: Iterable[str]) -> str:
    return format_blockquote("\n".join(f"- {item}" for item in items))


def _make_parts_schema(max_parts: int) -> dict[str, Any]:
    schema = schemas.make_subtasks_schema(max_parts, min_items=1)
    properties = schema["items"]["properties"]
    schema["items"] = schemas.make_object(
        {"title": properties["title"], "body": properties["body"]},
        files=schemas.make_array(schemas.make_string(500), 100)
        | {"description": "The paths that it is likely to change. It may change others"},
        criteria=schemas.make_array(schemas.make_string(1000), 20)
        | {"description": "Statements by which a reviewer can tell that it is done"},
        depends_on=properties["depends_on"],
    )
    return schema
