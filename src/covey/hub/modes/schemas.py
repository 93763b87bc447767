"""JSON Schemas for the results of steps that modes share, and the checks that a schema cannot express."""

import graphlib
from collections import Counter
from typing import Any

import msgspec

from covey.hubclient.runs import PlanPart

Schema = dict[str, Any]


def make_string(max_length: int, description: str = "", min_length: int = 0) -> Schema:
    annotation = {"description": description} if description else {}
    return {"type": "string", "minLength": min_length, "maxLength": max_length} | annotation


def make_number(maximum: int) -> Schema:
    return {"type": "number", "minimum": 0, "maximum": maximum}


def make_enum(*options: str) -> Schema:
    return {"type": "string", "enum": list(options)}


def make_array(item: Schema, max_items: int, min_items: int = 0) -> Schema:
    return {"type": "array", "items": item, "minItems": min_items, "maxItems": max_items}


def make_object(required: dict[str, Schema], **optional: Schema) -> Schema:
    return {"type": "object", "properties": required | optional, "required": list(required)}


def make_subtasks_schema(max_items: int, min_items: int = 1) -> Schema:
    position_schema = {"type": "integer", "minimum": 1, "maximum": max_items}
    part = make_object(
        {
            "title": make_string(200, min_length=1),
            "body": make_string(20_000, "What to do, for a worker who also gets the goal"),
        },
        weight={"type": "number", "minimum": 0.01, "maximum": 100, "description": "Relative effort"},
        signals=make_string(500, "The skills needed, separated by commas"),
        role=make_string(50),
        depends_on=make_array(position_schema, max_items)
        | {"description": "Positions, from 1, of subtasks that it needs"},
    )
    return make_array(part, max_items, min_items)


def make_scores_schema(task_ids: list[str]) -> Schema:
    row = make_object(
        {"task_id": make_enum(*task_ids), "score": make_number(100), "feedback": make_string(4000)}
    )
    return make_array(row, len(task_ids), len(task_ids))


_NAME_SCHEMA = make_string(100, min_length=1)
GRAPH_PROPERTIES = {
    "entities": make_array(make_object({"name": _NAME_SCHEMA, "description": make_string(500)}), 10),
    "relations": make_array(
        make_object({"source": _NAME_SCHEMA, "relation": _NAME_SCHEMA, "target": _NAME_SCHEMA}), 10
    ),
}


def make_merge_schema(**required: Schema) -> Schema:
    lesson = make_string(500, "Advice for later, similar tasks. Other agents will read it", 1)
    return make_object(
        required | {"answer": {"type": "string", "minLength": 1}},
        lessons=make_array(lesson, 5),
        **GRAPH_PROPERTIES,
    )


def number_parts(plan: list[PlanPart]) -> list[PlanPart]:
    """Return `plan` with each unnumbered part given its one-based position."""
    return [msgspec.structs.replace(part, number=part.number or n) for n, part in enumerate(plan, 1)]


def validate_plan(plan: list[PlanPart]) -> list[str]:
    """Return error messages for duplicate numbers, unknown dependencies and cycles in `plan`."""
    dependencies = {part.number: part.depends_on for part in number_parts(plan)}
    if len(dependencies) < len(plan):
        return ["Two subtasks have the same number."]
    if unknown := [
        n for part_dependencies in dependencies.values() for n in part_dependencies if n not in dependencies
    ]:
        return [f"depends_on names subtask {unknown[0]}, which is not in the plan."]
    try:
        graphlib.TopologicalSorter(dependencies).prepare()
    except graphlib.CycleError as error:
        return [f"These subtasks form a dependency cycle: {' -> '.join(map(str, error.args[1]))}."]
    return []


def get_semantic_errors(schema: Schema, result: Any) -> list[str]:
    """Return the errors in `result` that `schema` cannot express. `result` must already match `schema`."""
    fields = schema.get("properties", {})
    if "scores" in fields:
        score_counts = Counter(row["task_id"] for row in result["scores"])
        return [f"Score {task_id} only once." for task_id, count in score_counts.items() if count > 1]
    if "subtasks" in fields:
        try:
            plan = msgspec.convert(result.get("subtasks", []), list[PlanPart])
        except (msgspec.ValidationError, UnicodeError) as error:
            return [f"subtasks: {error}"]
        if result.get("type") == "plan" and not plan:
            return ["A plan needs subtasks."]
        return validate_plan(plan)
    return []
