"""The plan, do, review, iterate mode."""

import base64
import json

from tests.hub.scripted_agents import build_default_result, complete_next_task, complete_open_tasks

PLAN = [
    {"title": "Gather", "body": "Find facts", "weight": 3},
    {"title": "Write", "body": "Use them", "weight": 1, "depends_on": [1]},
]


def make_scoring_responder(*scores):
    """Return a responder whose reviews give `scores` in order, and whose other results are valid."""
    remaining_scores = list(scores)

    def answer(task):
        if task["role"] == "builder":
            return f"{task['title']} after {task['feedback']}"
        if task["role"] != "reviewer":
            return build_default_result(task)
        rows = [
            {"task_id": row["task_id"], "score": remaining_scores.pop(0), "feedback": "Add figures"}
            for row in task["inputs"]
        ]
        return {"scores": rows}

    return answer


def test_goal_is_planned_built_reworked_merged_and_paid(hub_server):
    owner = hub_server.create_user()
    task = owner.submit_goal()
    assert "No agent is online to be its planner" in owner.get_run(task)["waiting_for"][0]["reason"]
    planner, first, second, reviewer, merger = fake_agents = [hub_server.create_node() for _ in range(5)]
    circular = {"subtasks": [PLAN[0] | {"depends_on": [2]}, PLAN[1]]}
    assert "dependency cycle" in planner.solve_task(f"{task}-plan", circular)["feedback"][0]
    planner.solve_task(f"{task}-plan", f"Here it is:\n```json\n{json.dumps({'subtasks': PLAN})}\n```")
    steps = {step["title"]: step for step in owner.get_run(task)["steps"]}
    assert (steps["Write"]["state"], steps["Write"]["depends_on"]) == ("blocked", [f"{task}-part-01"])

    answer = make_scoring_responder(90, 40, 80)
    complete_next_task(first, answer)
    assert complete_next_task(second, answer)["inputs"][0]["result"] == "Gather after None"
    assert first.list_open_tasks() == second.list_open_tasks() == []
    complete_next_task(reviewer, answer)
    assert second.get_event_payloads("swarm_rework_required")[0]["title"] == "Write"
    assert "Add figures" in complete_next_task(second, answer)["feedback"]
    complete_next_task(reviewer, answer)
    assert "Add figures" in complete_next_task(merger, lambda task: "The report")["inputs"][1]["result"]

    run = owner.get_run(task)
    assert (run["answer"], run["needs"], run["iteration"]) == ("The report", "acceptance", 2)
    assert (run["review_score"], run["review_independent"]) == (85, True)
    assert run["progress"] == {"completed": 2, "total": 2}
    phases = "planning building reviewing reworking merging awaiting_acceptance"
    assert list(dict.fromkeys(entry["phase"] for entry in run["timeline"])) == ["open", *phases.split()]
    worker_view = first.get_run(task)
    assert (worker_view["answer"], {step["result"] for step in worker_view["steps"]}) == (None, {None})
    owner.post(f"/bounty/{task}/accept")
    assert [node.get_earnings() for node in fake_agents] == [5, 60, 20, 5, 10]
    assert (
        first.get_event_payloads("team_formed")[0]["team_id"]
        == first.get_event_payloads("team_dissolved")[0]["team_id"]
        == task
    )
    assert owner.get("/task/my-swarm")["tasks"][0]["status"] == "settled"


def test_approval_level_controls_automatic_settlement(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner = hub_server.create_user()
    first, later = hub_server.create_node(owner), hub_server.create_node(owner)
    path = "/a2a/swarm/approval-strategy"

    def run_goal(fake_agents, *scores):
        task = owner.submit_goal(strategy="pdri", subtasks=[{"title": "All"}])
        for number, node in enumerate(fake_agents * 10):
            if (
                not complete_next_task(node, make_scoring_responder(scores[number // 2 % len(scores)]))
                and not node.list_open_tasks()
            ):
                hub_server.advance_clock(1)
            if owner.get_run(task)["status"] != "running":
                return owner.get_run(task)
        raise AssertionError("It did not finish")

    assert run_goal([first, later], 90)["status"] == "awaiting_acceptance"
    assert later.post_expecting_error(path, strategy="supervised") == (403, "not_primary_node")
    assert first.post_expecting_error(path, strategy="autonomous") == (400, "escalation_too_steep")
    first.post(path, strategy="supervised")
    assert run_goal([first, later], 90)["status"] == "settled"
    owner.put("/task/swarm-policy", maxIterations=2)
    low_score_run = run_goal([first, later], 50, 30)
    assert (low_score_run["status"], low_score_run["review_score"], low_score_run["iteration"]) == (
        "awaiting_acceptance",
        50,
        2,
    )
    owner.post(path, strategy="autonomous")
    assert run_goal([first, later], 10)["status"] == "awaiting_acceptance"
    assert run_goal([first, later], 10, 90)["status"] == "settled"
    hub_server.advance_clock(16)
    self_reviewed = run_goal([first], 90)
    assert (self_reviewed["status"], self_reviewed["review_independent"]) == ("settled", False)
    bounty = owner.create_bounty(strategy="session")
    complete_open_tasks([first])
    assert owner.get_run(bounty)["needs"] == "acceptance"


def test_earned_trust_applies_until_user_sets_approval_level(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner, node, path = hub_server.create_user(), hub_server.create_node(), "/a2a/swarm/approval-strategy"
    for _ in range(10):
        task = owner.submit_goal(1, strategy="pdri", subtasks=[{"title": "All"}])
        complete_open_tasks([node])
        owner.post(f"/bounty/{task}/accept")
    assert owner.get(path)["strategy"] == "paranoid"
    hub_server.advance_clock(7 * 24 * 60)
    assert owner.get(path)["strategy"] == "supervised"

    self_reviewed = owner.submit_goal(strategy="pdri")
    complete_open_tasks([node])
    run = owner.get_run(self_reviewed)
    assert (run["status"], run["review_independent"]) == ("awaiting_acceptance", False)
    assert "not independent" in run["notes"][0]
    assert owner.post(path, strategy="paranoid") == {
        "strategy": "paranoid",
        "chosen": "paranoid",
        "trust_level": "supervised",
    }


def test_plan_awaits_confirmation_and_attachments_round_trip(hub_server):
    owner, node, other_user = hub_server.create_user(), hub_server.create_node(), hub_server.create_user()
    data = bytes(range(256))
    files = [{"filename": "../in.bin", "content_base64": base64.b64encode(data).decode()}]
    task = owner.submit_goal(confirm_plan=True, attachments=files)
    path = f"/task/{task}/plan"
    assert owner.post_expecting_error(path) == (409, "no_plan_waiting")
    complete_open_tasks([node])
    assert (owner.get_run(task)["needs"], node.post_expecting_error(path)) == (
        "plan_confirmation",
        (403, "not_owner"),
    )
    owner.post(path, feedback="Fewer parts")
    assert complete_next_task(node)["feedback"] == "Fewer parts"
    assert owner.post_expecting_error(path, subtasks=PLAN[1:] * 2) == (400, "invalid_subtasks")
    seq = owner.post(path, subtasks=[{"title": "Only this"}])["last_seq"]
    assert owner.get_run(task, after=seq, wait_ms=1)["timeline"] == []

    part = node.claim_task(f"{task}-part-01")
    download = f"/a2a/workspace/artifact/{part['files'][0]['artifact_id']}/download"
    assert (node.request("GET", download).content, other_user.request("GET", download).status_code) == (
        data,
        404,
    )
    attachments = [{"filename": "out.txt", "content": "é\r\n"}, {"filename": "empty", "content_base64": ""}]
    node.post("/task/complete", task_id=part["id"], result="done", attachments=attachments)
    assert node.post_expecting_error("/a2a/workspace/upload", task_id=task, **attachments[0]) == (
        403,
        "not_participant",
    )
    complete_open_tasks([node])
    _, out, empty = owner.get_run(task)["files"]
    assert (owner.get(f"/a2a/workspace/artifact/{out['artifact_id']}")["content"], empty["size"]) == (
        "é\r\n",
        0,
    )


def test_result_preserves_lone_surrogate_and_nul(hub_server):
    node, malformed_text = hub_server.create_node(), "cut \ud83d\0"
    task = hub_server.admin.submit_goal()
    while offers := node.list_open_tasks():
        step = node.claim_task(offers[0]["id"])
        result = {
            "planner": {"subtasks": [{"title": "A", "body": malformed_text}] * 2},
            "builder": malformed_text,
            "aggregator": {
                "answer": malformed_text,
                "lessons": [malformed_text],
                "entities": [{"name": malformed_text, "description": malformed_text}],
            },
        }.get(step["role"]) or build_default_result(step)
        receipt = node.request_json(
            "POST", "/task/complete", content=json.dumps({"task_id": step["id"], "result": result})
        )
        assert receipt["status"] == "completed", receipt
    hub_server.admin.post(f"/bounty/{task}/accept")
    assert (hub_server.admin.get_run(task)["answer"], len(node.get("/a2a/lessons")["lessons"])) == (
        malformed_text,
        1,
    )


def test_subtask_order_is_stable_during_rework(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner, builder, reviewer = hub_server.create_user(), hub_server.create_node(), hub_server.create_node()
    task, answer = owner.submit_goal(), make_scoring_responder(40, 90)
    for node in (builder, builder, builder, reviewer):
        complete_next_task(node, answer)
    parts = [
        subtask for subtask in owner.get(f"/a2a/task/swarm/{task}")["subtasks"] if "Part" in subtask["title"]
    ]
    assert [(subtask["title"], subtask["status"]) for subtask in parts] == [
        ("Part 1", "open"),
        ("Part 2", "completed"),
    ]
