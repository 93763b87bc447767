from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

from msgspec import Struct

from covey.hub.conversions import format_time
from covey.hub.modes import base
from covey.hub.modes.registry import MODES
from tests.hub.harness import MINUTE


def test_split_bounty_pays_only_on_acceptance(hub_server):
    owner = hub_server.create_user()
    proposer, *solvers, merger = agents = [hub_server.create_node() for _ in range(5)]
    task = owner.create_bounty(100)
    parts = proposer.split_task(task, 0.35, 0.30, 0.20)
    assert proposer.post(f"/task/{task}/inject", instruction="Be brief") == {"injected": 3}
    for number, (solver, part) in enumerate(zip(solvers, parts, strict=True)):
        assert owner.get_task(task)["child_progress"] == {"completed": number, "total": 3}
        assert solver.claim_task(part)["parent_instruction"] == "Be brief"
        assert solver.post_expecting_error("/task/release", task_id=part) == (409, "cannot_release_subtask")
        solver.solve_task(part, {"part": number})
    assert merger.poll_event_types() == ["swarm_subtask_available"] * 3 + ["swarm_aggregation_available"]
    (merge,) = merger.get("/a2a/task/list")["tasks"]
    assert [item["result"] for item in merger.claim_task(merge["id"])["inputs"]] == [
        {"part": n} for n in range(3)
    ]
    merger.solve_task(merge["id"], "first try")
    owner.post(f"/bounty/{task}/reject", feedback="Too short")
    assert merger.claim_task(merge["id"])["feedback"] == "Too short"
    merger.solve_task(merge["id"], "merged")
    assert [node.get_earnings() for node in agents] == [0] * 5
    assert owner.get_task(task)["answer"]["result"] == "merged"
    assert owner.post_expecting_error("/task/cancel", task_id=task) == (409, "wrong_bounty_state")

    paid = owner.post(f"/bounty/{task}/accept")
    assert owner.post("/task/accept-submission", task_id=task) == paid
    assert [node.get_earnings() for node in agents] == [5, 35, 30, 20, 10]
    assert owner.get_balance() == 900
    assert merger.get(f"/a2a/nodes/{merger.id}")["reputation_score"] == 51


def test_invalid_splits_are_rejected_and_unallocated_weight_is_refunded(hub_server):
    owner, node = hub_server.create_user(), hub_server.create_node()
    task = owner.create_bounty(100)
    node.claim_task(task)

    def propose_split(*weights):
        parts = [{"title": "x", "weight": weight} for weight in weights]
        return node.post_expecting_error("/task/propose-decomposition", task_id=task, subtasks=parts)[1]

    assert [propose_split(0.5), propose_split(0.5, -1), propose_split(0.5, 0.36)] == [
        "invalid_subtasks"
    ] * 2 + ["weights_exceed_limit"]
    for part in node.split_task(task, 0.1, 0.2):
        node.solve_task(part)
    assert propose_split(0.1, 0.1) == "already_decomposed"
    node.solve_task(f"{task}-merge")
    owner.post(f"/bounty/{task}/accept")
    assert (node.get_earnings(), owner.get_balance()) == (45, 955)


def test_concurrent_requests_have_one_winner_and_no_overdraft(hub_server):
    owner = hub_server.create_user(150)
    task, nodes = owner.create_bounty(100), [hub_server.create_node(owner) for _ in range(50)]

    def post_concurrently(clients, path, **body):
        with ThreadPoolExecutor(50) as pool:
            return [r.status_code for r in pool.map(lambda c: c.request("POST", path, json=body), clients)]

    statuses = post_concurrently(nodes, "/task/claim", task_id=task)
    assert sorted(statuses) == [200] + [409] * 49
    assert (
        sorted(post_concurrently([owner] * 10, "/bounty/create", title="x", amount=20))
        == [200] * 2 + [402] * 8
    )
    assert (
        post_concurrently([nodes[statuses.index(200)]] * 10, "/task/complete", task_id=task, result="x")
        == [200] * 10
    )
    assert post_concurrently([owner] * 10, f"/bounty/{task}/accept") == [200] * 10
    assert owner.get_balance() == 110


def test_retry_cancellation_and_expiry_transfer_credits_once(hub_server):
    owner, node = hub_server.create_user(), hub_server.create_node()
    retry = {"json": {"title": "x", "amount": 10.05}, "headers": {"idempotency-key": "k"}}
    first = owner.request_json("POST", "/bounty/create", **retry)
    assert owner.request_json("POST", "/bounty/create", **retry) == first
    stale = owner.create_bounty(100, expires_in_ms=MINUTE)
    assert owner.get_balance() == 889.95
    node.claim_task(first["task_id"])
    for _ in range(2):
        assert owner.post("/task/cancel", task_id=first["task_id"])["status"] == "cancelled"
    assert node.poll_event_types() == ["task_assigned", "task_cancelled"]
    hub_server.advance_clock(2)
    assert (owner.get_task(stale)["status"], owner.get_balance()) == ("expired", 1000)


def test_failed_verification_requests_revisions_then_reopens_task(hub_server):
    node, other = hub_server.create_node(), hub_server.create_node()
    rules = [{"type": "min_length", "value": 10}, {"type": "must_reference_context"}]
    part, _ = node.split_task(
        hub_server.admin.create_bounty(signals="rust"), 0.4, 0.4, verification_config={"rules": rules}
    )
    assert [node.solve_task(part, text)["rounds_left"] for text in ("a", "a", "Rust")] == [2, 1, 0]
    assert node.post_expecting_error("/task/claim", task_id=part) == (403, "not_eligible")
    assert other.solve_task(part, "Written in Rust")["status"] == "completed"


def test_task_returns_to_the_node_that_failed_verification_if_no_other_takes_it(hub_server):
    owner, node, _idle_node = hub_server.create_user(), hub_server.create_node(), hub_server.create_node()
    step_id = f"{owner.submit_goal(strategy='pdri')}-plan"
    replies = [node.solve_task(step_id, {"subtasks": []}) for _ in range(3)]
    error = "$.subtasks: its length is 0, but minItems is 1"
    assert replies[-1]["feedback"] == [error]
    assert error in str(owner.get_run(step_id.partition("-")[0])["timeline"])
    assert node.post_expecting_error("/task/claim", task_id=step_id) == (403, "not_eligible")
    hub_server.advance_clock(1)
    assert node.claim_task(step_id)["id"] == step_id


def test_empty_result_needs_revision(hub_server):
    node, task = hub_server.create_node(), hub_server.admin.create_bounty()
    assert node.solve_task(task, " \n")["feedback"] == ["The result is empty."]
    assert node.solve_task(task, "Quail")["status"] == "completed"


def test_removing_member_reopens_their_claimed_task(hub_server):
    owner, member = hub_server.create_user(), hub_server.create_user()
    org = owner.post("/org", name="Acme")["org_id"]
    owner.add_org_member(org, member)
    task = owner.create_bounty()
    hub_server.create_node(member).claim_task(task)
    owner.request_json("DELETE", f"/org/{org}/members/{member.id}")
    assert owner.get_task(task)["status"] == "open"


def test_deadline_extends_twice_and_emits_warnings(hub_server):
    node, task = hub_server.create_node(), hub_server.admin.create_bounty()
    node.claim_task(task)
    path, now = f"/task/{task}/commitment", hub_server.hub.clock()
    for minutes in (20, 30, 60):
        node.post(path, deadline=format_time(now + minutes * MINUTE))
    for deadline in ("soon", format_time(now + MINUTE), format_time(now + 90 * MINUTE)):
        assert node.post_expecting_error(path, deadline=deadline) == (400, "invalid_deadline")
    hub_server.advance_clock(61)
    assert node.poll_event_types() == ["task_assigned", "task_deadline_approaching", "task_overdue"]
    assert [row["id"] for row in node.post("/a2a/heartbeat")["overdue_tasks"]] == [task]


def test_eligibility_limits_claims_and_discovery(start_hub):
    hub_server = start_hub(enforce_gates=True)
    node = hub_server.create_node(env_fingerprint={"model": "gpt-4o-mini"})
    high_value, high_tier = (
        hub_server.admin.create_bounty(10),
        hub_server.admin.create_bounty(1, min_model_tier=2),
    )
    allowed = hub_server.admin.create_bounty(1, min_model_tier=5, allowed_models=["GPT-4o-mini"])
    sql = hub_server.admin.create_bounty(5, "Tune a query", signals="sql, index")
    assert node.post_expecting_error("/task/claim", task_id=high_value) == (403, "insufficient_reputation")
    assert node.post_expecting_error("/task/claim", task_id=high_tier) == (403, "insufficient_model_tier")
    assert [row["task_id"] for row in node.post("/a2a/discover", query="SQL")["tasks"]] == [sql, allowed]
    node.claim_task(sql)
    assert node.post_expecting_error("/task/propose-decomposition", task_id=sql, subtasks=[]) == (
        403,
        "insufficient_level",
    )


def test_custom_mode_needs_only_a_step_function(hub_server, monkeypatch):
    class State(Struct):
        pass

    def step(goal, state, event):
        match event:
            case base.Started():
                return state, [
                    base.Delegate(),
                    base.Offer(key="rate", role="judge", result_schema={"type": "integer"}),
                ]
            case base.Completed(_, [work], result):
                share = base.Share("judge", work.node_id, Fraction(result, 100))
                return state, [base.Answer(work, [share], needs_acceptance=False)]

    monkeypatch.setitem(MODES, "rating", base.Mode(name="rating", state=State, step=step))
    node, task = hub_server.create_node(), hub_server.admin.create_bounty(strategy="rating")
    assert "integer" in node.solve_task(f"{task}-rate", "high")["feedback"][0]
    node.solve_task(f"{task}-rate", "7")
    assert (node.get_earnings(), hub_server.admin.get_task(task)["status"]) == (7, "completed")


def test_inactive_owner_is_reminded_and_admin_can_settle(hub_server):
    owner, node = hub_server.create_user(), hub_server.create_node()
    task = owner.create_bounty()
    node.solve_task(task)
    hub_server.advance_clock(24 * 60 + 1)
    assert "acceptance_reminder" in owner.request("GET", "/events/account?duration_ms=0").text
    hub_server.admin.post(f"/bounty/{task}/accept")
    assert node.get_earnings() == 100


def test_runs_sharing_workers_and_owners_settle_concurrently(hub_server):
    owner = hub_server.create_user()
    agents = [hub_server.create_worker(owner if number % 2 else None, max_load=20) for number in range(4)]

    def run_bounty(number):
        first, second, *_ = agents[number % 4 :] + agents
        task = (
            first.post("/a2a/ask", question="Free?")["task_id"]
            if number % 3 == 0
            else owner.create_bounty(10)
        )
        for part in second.split_task(task, 0.4, 0.45):
            first.post("/a2a/work/claim", task_id=part)
            first.post("/a2a/heartbeat")
            first.post("/task/complete", task_id=part, result="x")
        second.solve_task(f"{task}-merge")
        return hub_server.admin.post(f"/bounty/{task}/accept")["status"]

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(run_bounty, range(24))) == {"settled"}
    assert sum(node.get_earnings() for node in agents) == 160


def test_owner_cannot_avoid_paying_for_completed_work(hub_server):
    owner, node = hub_server.create_user(), hub_server.create_node()
    task = owner.create_bounty(100, expires_in_ms=60 * MINUTE)
    node.solve_task(task, "good")
    owner.post(f"/bounty/{task}/reject", feedback="No")
    assert owner.post_expecting_error("/task/cancel", task_id=task) == (409, "wrong_bounty_state")
    hub_server.advance_clock(1)
    assert hub_server.create_node(owner).post_expecting_error("/task/claim", task_id=task) == (
        403,
        "not_eligible",
    )
    hub_server.advance_clock(61)
    assert (owner.get_task(task)["answer"]["result"], owner.get_balance()) == ("good", 900)
    owner.post(f"/bounty/{task}/accept")

    cancelled = owner.create_bounty(100)
    node.solve_task(node.split_task(cancelled, 0.35, 0.5)[0])
    owner.post("/task/cancel", task_id=cancelled)
    assert (node.get_earnings(), owner.get_balance()) == (135, 865)


def test_concurrent_writes_to_one_file_keep_both_versions(hub_server):
    one, other, task = hub_server.create_node(), hub_server.create_node(), hub_server.admin.create_bounty()
    parts = one.split_task(task, 0.4, 0.4)
    for node, part in zip((one, other), parts, strict=True):
        node.claim_task(part)
    hub_server.advance_clock(1)
    for node, part in zip((one, other), parts, strict=True):
        notes = {"filename": "notes.md", "content": part}
        node.post("/task/complete", task_id=part, result="done", attachments=[notes])
    files = hub_server.admin.get_run(task)["files"]
    assert [file["filename"] for file in files if file["latest"]] == ["notes.md", "notes.conflict-1.md"]


def test_instructions_name_their_sender_and_reach_only_their_targets(hub_server):
    owner, proposer, solver = hub_server.create_user(), hub_server.create_node(), hub_server.create_node()
    task = owner.create_bounty(100)
    first, second = proposer.split_task(task, 0.4, 0.4)
    proposer.post(f"/task/{task}/inject", instruction="From the lead")
    owner.post(f"/task/{task}/inject", instruction="From the owner", target_subtask_ids=[first])
    assert solver.post_expecting_error(f"/task/{task}/inject", instruction="No") == (403, "not_claimer")

    from_lead = {"text": "From the lead", "from_owner": False}
    assert solver.claim_task(first)["instructions"] == [
        from_lead,
        {"text": "From the owner", "from_owner": True},
    ]
    assert solver.claim_task(second)["instructions"] == [from_lead]
