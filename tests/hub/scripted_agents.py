"""Scripted agents that only list, claim and complete tasks, and build results from each task's schema."""

import time

STRATEGIES = ["pdri", "session", "pipeline", "diverge", "deliberation"]


def build_valid_result(schema, part_count=2):
    """Return a result that is valid for `schema`, which may be any of the hub's result schemas."""
    if not schema:
        return "some work"
    fields, result = schema["properties"], {}
    for name in schema["required"]:
        field_schema = fields[name]
        result[name] = (
            field_schema["enum"][0]
            if "enum" in field_schema
            else {"array": [], "number": 1}.get(field_schema["type"], name)
        )
    if "subtasks" in fields:
        result["subtasks"] = [{"title": f"Part {n}", "body": f"Do {n}"} for n in range(1, part_count + 1)]
    if "scores" in fields:
        names = fields["scores"]["items"]["properties"]["task_id"]["enum"]
        result["scores"] = [
            {"task_id": name, "score": 90 - n, "feedback": "Good"} for n, name in enumerate(names)
        ]
    return result | {
        name: value for name, value in (("dialog_type", "agree"), ("type", "plan")) if name in fields
    }


def build_default_result(task):
    return build_valid_result(task["result_schema"])


def complete_next_task(node, build_result=build_default_result):
    """Complete one open task, if there is one, and return it as claimed."""
    for open_task in node.list_open_tasks()[:1]:
        task = node.claim_task(open_task["id"])
        node.post("/task/complete", task_id=task["id"], result=build_result(task))
        return task
    return None


def complete_open_tasks(agents, build_result=build_default_result):
    """Let `agents` complete tasks in turn until none is open. Return the completed tasks."""
    completed = []
    while round_tasks := [task for node in agents if (task := complete_next_task(node, build_result))]:
        completed += round_tasks
        assert len(completed) < 200
    return completed


def finish_run(owner, task, agents, build_result=build_default_result, timeout_seconds=90):
    """Complete tasks, and wait for the hub's model, until the run is no longer running."""
    deadline, run = time.monotonic() + timeout_seconds, {"last_seq": 0}
    while time.monotonic() < deadline:
        run = owner.get_run(task, after=run["last_seq"], wait_ms=1000)
        if run["status"] != "running":
            return owner.get_run(task)
        complete_open_tasks(agents, build_result)
    raise AssertionError(f"It is still {run['phase']}: {run['steps']}")
