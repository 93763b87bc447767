"""The usage that assignees report for a run, and its budget."""


def test_run_withholds_its_tasks_while_it_is_over_its_budget(hub_server):
    owner = hub_server.create_user()
    worker, other_worker = hub_server.create_worker(owner), hub_server.create_worker(owner)
    run_id = owner.submit_goal(0, strategy="single", budget={"maxCostUsd": 1})
    assignment_id = worker.claim_task(run_id)["assignment_id"]
    usage_path, budget_path = f"/a2a/task/{run_id}/usage", f"/a2a/task/{run_id}/budget"

    for cost_usd in (0.3, 0.6, 0.6):
        worker.post(usage_path, attempt_id="a" * 16, usage={"costUsd": cost_usd})
    worker.post("/a2a/work/release", assignment_id=assignment_id)
    assert other_worker.list_open_tasks()
    reply = worker.post(usage_path, attempt_id="b" * 16, usage={"costUsd": 0.4, "inputTokens": 5})

    assert reply == {"budget": {"maxCostUsd": 1}, "usage": {"costUsd": 0.6}}
    assert owner.get_run(run_id)["spending"]["usage"] == {"inputTokens": 5, "costUsd": 1}
    assert not other_worker.list_open_tasks()
    report = {"attempt_id": "c" * 16, "usage": {"costUsd": 1}}
    refusals = [
        other_worker.request("POST", "/a2a/work/claim", json={"task_id": run_id}),
        other_worker.request("POST", usage_path, json=report),
        worker.request("POST", usage_path, json=report | {"usage": {"costUsd": -1}}),
        worker.request("POST", budget_path, json={"max_cost_usd": 0}),
    ]
    assert [response.status_code for response in refusals] == [409, 404, 400, 403]
    assert owner.post(budget_path, max_tokens=100)["budget"] == {"maxCostUsd": 1, "maxTokens": 100}
    assert not other_worker.list_open_tasks()
    owner.post(budget_path, max_cost_usd=2)
    assert other_worker.claim_task(run_id)


def test_reservations_are_disjoint_and_end_with_their_turn_or_assignment(hub_server):
    owner = hub_server.create_user()
    workers = [hub_server.create_worker(owner) for _ in range(3)]
    parts = [{"title": title} for title in ("First", "Second", "Third")]
    run_id = owner.submit_goal(0, strategy="pdri", subtasks=parts, budget={"maxCostUsd": 6})
    task_ids = [f"{run_id}-part-0{number}" for number in (1, 2, 3)]
    assignments = [worker.claim_task(task_id) for worker, task_id in zip(workers, task_ids, strict=True)]

    def report_usage(index, reservation, cost_usd=0, attempt_id="a" * 16):
        report = {"attempt_id": attempt_id, "usage": {"costUsd": cost_usd}, "reservation": reservation}
        return workers[index].post(f"/a2a/task/{task_ids[index]}/usage", **report).get("allowance_usd")

    assert [report_usage(index, "request") for index in (0, 0, 1, 2)] == [2, 2, 2, 2]
    report_usage(0, "keep", 0.5)
    assert report_usage(1, "request", 2) == 0
    report_usage(0, "none", 1)
    assert [report_usage(0, "request", 1), report_usage(1, "request", 2)] == [0.5, 0.5]
    # A new attempt replaces a killed one's reservation.
    assert report_usage(2, "request", attempt_id="b" * 16) == 2
    workers[2].post("/a2a/work/fail", assignment_id=assignments[2]["assignment_id"])
    # The reopened step is left a share of what it had reserved.
    assert report_usage(1, "request", 2) == 1.25
