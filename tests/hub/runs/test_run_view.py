"""The figures in a run's view: its progress, its failures and its money."""

from tests.hub.scripted_agents import build_default_result, complete_next_task, complete_open_tasks

PLAN = [{"title": "One"}, {"title": "Two"}]


def test_progress_counts_every_step_and_no_part_under_the_threshold(hub_server):
    owner, node = hub_server.create_user(), hub_server.create_node()
    owner.put("/task/swarm-policy", maxIterations=1)
    task = owner.submit_goal(strategy="pdri", subtasks=PLAN)

    def get_progress():
        run = owner.get_run(task)
        return *run["step_progress"].values(), [step["review"] for step in run["steps"][:2]]

    def fail_first_part(claim):
        result = build_default_result(claim)
        if claim["role"] == "reviewer":
            result["scores"][0]["score"] = 0
        return result

    assert get_progress() == (0, 4, [None, None])
    for _ in PLAN:
        complete_next_task(node)
    assert get_progress() == (0, 4, ["pending", "pending"])
    complete_open_tasks([node], fail_first_part)
    assert get_progress() == (3, 4, ["failed", "passed"])


def test_refund_is_not_counted_as_spent(hub_server):
    owner = hub_server.create_user()
    owner.put("/task/swarm-policy", maxFailoverRetries=0)
    poster, worker = hub_server.create_node(owner), hub_server.create_node()
    poster.post("/a2a/worker/register", enabled=False, daily_credit_cap=100)

    def get_spending():
        cost = owner.get(f"/account/agents/{poster.id}/cost")
        assert cost["total_spent"] == 1000 - cost["credit_balance"]
        return cost["daily_spent"], cost["total_spent"]

    task = poster.submit_goal(100, strategy="pdri", subtasks=PLAN)
    worker.solve_task(f"{task}-part-01")
    worker.post("/a2a/work/fail", assignment_id=worker.claim_task(f"{task}-part-02")["assignment_id"])
    assert get_spending() == (0, 0)
    poster.post(f"/task/{task}/retry")
    assert get_spending() == (100, 100)
    hub_server.advance_clock(24 * 60)
    poster.post("/a2a/task/cancel", task_id=task)
    assert get_spending() == (0, 40)


def test_planner_gets_the_edited_plan_and_the_goal_gets_the_files(hub_server):
    owner = hub_server.create_user()
    planner, files = hub_server.create_node(owner), [{"filename": "load.csv", "content": "day,jobs"}]
    chat_id = owner.post("/task/swarm-chat", message="Plan", attachments=files, wait_ms=0)["conversation_id"]
    assert complete_next_task(planner)["files"][0]["filename"] == "load.csv"
    edited_plan = [{"title": "Porto, not Lisbon", "body": "Do 1"}]
    owner.post(
        "/task/swarm-chat", conversation_id=chat_id, message="Shorter", subtasks=edited_plan, wait_ms=0
    )
    claim = complete_next_task(planner, lambda _: {"type": "clarify", "content": "How short?"})
    assert "> 1. Porto, not Lisbon" in claim["body"]

    task = owner.submit_goal(conversation_id=chat_id, strategy="pdri")
    claim = planner.claim_task(f"{task}-part-01")
    assert (claim["title"], claim["files"][0]["filename"]) == ("Porto, not Lisbon", "load.csv")
    assert "removed this part" in claim["body"]
