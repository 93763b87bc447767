"""The modes with a blind phase."""

import pytest

from covey.hub.server.routes import ROUTES
from tests.hub.api.test_routes import call_route
from tests.hub.scripted_agents import build_default_result, complete_next_task, complete_open_tasks


def post_dialog(node, deliberation_id, dialog_type, text="Because", confidence=0.8, **fields):
    content = {"reasoning": text, "conclusion": text, "confidence": confidence}
    return node.post(
        "/a2a/dialog", deliberation_id=deliberation_id, dialog_type=dialog_type, content=content, **fields
    )["message_id"]


def test_deliberation_starts_second_round_only_after_disagreement(hub_server):
    requester, a, b = (hub_server.create_node() for _ in range(3))
    assert requester.post("/a2a/deliberation/start", title="Tabs?")["status"] == "insufficient_agents"
    c = hub_server.create_node()
    deliberation_id = requester.post("/a2a/deliberation/start", title="Tabs?")["deliberation_id"]
    assert all(node.get_event_payloads("deliberation_invite") for node in (a, b, c))
    insight = {"insights": ["Mixing is the real fault"]}
    for number, stances in enumerate((["agree", "disagree", "challenge"], ["agree", "build_on", "agree"]), 1):
        first, *_ = [post_dialog(node, deliberation_id, "respond") for node in (a, b, c)]
        status = a.get(f"/a2a/deliberation/{deliberation_id}/status")
        assert (status["status"], status["round"], status["awaited"]) == ("challenging", number, 3)
        last = [
            post_dialog(node, deliberation_id, dialog_type, reference_id=first)
            for node, dialog_type in zip((a, b, c), stances, strict=True)
        ][-1]
        thread = b.get(f"/a2a/dialog/thread/{last}")["messages"]
        assert [message["type"] for message in thread] == ["respond", *stances]
        assert (
            len(complete_next_task(requester, lambda task: build_default_result(task) | insight)["inputs"])
            == 6
        )
    deliberation = a.get(f"/a2a/deliberation/{deliberation_id}")
    assert [each["convergence"] for each in deliberation["rounds"]] == pytest.approx([1 / 3, 1])
    assert [(len(each["positions"]), len(each["critiques"])) for each in deliberation["rounds"]] == [
        (3, 3)
    ] * 2
    assert (
        deliberation["status"],
        len(a.get_event_payloads("deliberation_next_round")),
        len(a.get_event_payloads("deliberation_completed")),
    ) == ("completed", 1, 1)
    assert [row["text"] for row in requester.get("/a2a/lessons")["lessons"]] == insight["insights"]
    assert a.get("/a2a/lessons")["lessons"] == []


def test_deliberation_variant_sets_round_and_critique_counts(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    fake_agents = [hub_server.create_node() for _ in range(3)]

    def run_deliberation(mode):
        deliberation_id = hub_server.admin.post(
            "/a2a/deliberation/start", title="x", mode=mode, max_rounds=2
        )["deliberation_id"]

        def answer_with_one_dissent(task):
            return build_default_result(task) | (
                {"dialog_type": "disagree"} if task["id"].endswith("-3") else {}
            )

        critiques = sum(
            task["role"] == "critic" for task in complete_open_tasks(fake_agents, answer_with_one_dissent)
        )
        return hub_server.admin.get(f"/a2a/deliberation/{deliberation_id}/status")["round"], critiques

    assert [run_deliberation(mode) for mode in ("standard", "consensus", "debate")] == [
        (2, 6),
        (1, 3),
        (2, 12),
    ]


def test_diverged_answers_are_ranked_and_paid_by_rank(hub_server):
    owner = hub_server.create_user()
    fake_agents = [hub_server.create_node(capabilities=[skill]) for skill in ("sql", "sql", "sql", "rust")]
    task = owner.submit_goal(strategy="diverge")
    chosen = [node for node in fake_agents if node.get_event_payloads("diverge_task_assigned")]
    (judge,) = set(fake_agents) - set(chosen)
    assert fake_agents[3] in chosen
    for node in chosen:
        node.solve_task(node.get_event_payloads("diverge_task_assigned")[0]["task_id"], node.id)
    complete_next_task(judge)
    ranked = owner.get_run(task)["candidates"]
    assert [(row["rank"], row["result"]) for row in ranked] == [
        (n, node.id) for n, node in enumerate(chosen, 1)
    ]
    owner.post(f"/bounty/{task}/accept")
    assert [node.get_earnings() for node in (*chosen, judge)] == [45, 30, 15, 10]
    hub_server.advance_clock(16)
    assert owner.post("/task/swarm-submit", title="x", strategy="diverge")["strategy"] == "single"


def test_solvers_option_sets_diverge_team_size(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    fake_agents = [hub_server.create_node() for _ in range(6)]
    five, two = (
        hub_server.admin.submit_goal(strategy="diverge", solvers=5),
        hub_server.admin.create_bounty(strategy="diverge", solvers=2),
    )
    complete_open_tasks(fake_agents)
    assert [len(hub_server.admin.get_run(task)["candidates"]) for task in (five, two)] == [5, 2]
    for invalid_fields in ({"strategy": "diverge", "solvers": 6}, {"solvers": 2}):
        assert hub_server.admin.post_expecting_error("/bounty/create", title="x", **invalid_fields) == (
            400,
            "validation_error",
        )


@pytest.mark.parametrize("strategy", ["diverge", "deliberation"])
def test_no_route_exposes_blind_answer_to_other_participants(start_sqlite_hub, strategy):
    hub_server = start_sqlite_hub()
    owner, colleague = hub_server.create_user(), hub_server.create_user()
    owner.add_org_member(owner.post("/org", name="x")["org_id"], colleague)
    author, competitor, _ = (
        hub_server.create_node(owner),
        hub_server.create_node(colleague),
        hub_server.create_node(owner),
    )
    task = owner.submit_goal(strategy=strategy)
    author_task, competitor_task = (
        author.claim_task(author.list_open_tasks()[0]["id"]),
        competitor.claim_task(competitor.list_open_tasks()[0]["id"]),
    )
    result = {"reasoning": "Topsecret", "conclusion": "Topsecret", "confidence": 1}
    files = [{"filename": "Topsecret", "content": "Topsecret"}]
    receipt = author.post("/task/complete", task_id=author_task["id"], result=result, attachments=files)
    author.post("/a2a/dialog", task_id=task, dialog_type="build_on", content={"reasoning": "Topsecret"})
    assert author.post_expecting_error("/a2a/team/peer/broadcast", team_id=task, message="x") == (
        409,
        "blind_phase",
    )
    run = owner.get_run(task)
    assert "Topsecret" in str(run["candidates"] or run["rounds"])

    parameters = dict.fromkeys(["team_id", "conversation_id", "pipeline_id", "entity_id", "org_id"], task) | {
        "deliberation_id": task,
        "recipe_id": task,
        "asset_id": receipt["asset_id"],
        "dialog_id": receipt["submission_id"],
        "artifact_id": run["files"][0]["artifact_id"],
        "agent_id": competitor.id,
        "q": "topsecret",
        "timeout_ms": 0,
        "duration_ms": 0,
        "after": 0,
    }
    read_routes = [
        route
        for route in ROUTES.values()
        if not route.writes and not route.name.startswith(("privacy_", "runner_"))
    ]
    read_routes += [ROUTES[name] for name in ("heartbeat", "mailbox_inbound", "fetch")]
    for route in read_routes:
        for reader, task_id in (
            (competitor, task),
            (competitor, author_task["id"]),
            (competitor, competitor_task["id"]),
            (colleague, task),
        ):
            context_ids = {"task_id": task_id, "session_id": task}
            text = call_route(
                reader,
                route,
                route.paths[0],
                parameters | context_ids,
                **context_ids if route.name == "dialog_history" else {},
            ).text
            assert "Topsecret" not in text, route.name
            assert receipt["asset_id"] not in text or route.name == "asset_detail", route.name
    assert "Topsecret" not in str(competitor.get("/a2a/dialog/history", task_id=task))


def test_peer_and_judge_verification_gate_subtask_results(hub_server):
    owner, first, second, judge = (
        hub_server.create_user(),
        hub_server.create_node(),
        hub_server.create_node(),
        hub_server.create_node(),
    )
    config = {"mode": "peer", "max_revision_rounds": 1}
    task = owner.create_bounty()
    one, two, three = first.split_task(task, 0.2, 0.2, 0.2, verification_config=config)
    first.solve_task(one)
    for attempt in range(2):
        second.solve_task(two, f"try {attempt}")
        assert len(first.get_event_payloads("peer_review_request")) == attempt + 1
        first.post("/a2a/dialog", task_id=two, dialog_type="disagree", content={"reasoning": "No tests"})
    assert (
        len(second.get_event_payloads("revision_needed")),
        second.post_expecting_error("/task/claim", task_id=two),
    ) == (
        1,
        (403, "not_eligible"),
    )
    assert judge.claim_task(two)["feedback"] == "No tests"
    judge.solve_task(two)
    first.post("/a2a/dialog", task_id=task, dialog_type="agree", content={"reasoning": "Good"})
    second.solve_task(three)
    hub_server.advance_clock(31)
    assert [row["role"] for row in second.list_open_tasks()] == ["aggregator"]
    complete_open_tasks([second])

    task = owner.create_bounty()
    for part in first.split_task(task, 0.4, 0.4, verification_config={"mode": "judge"}):
        first.solve_task(part)
    assert first.list_open_tasks() == []
    assert [done["role"] for done in complete_open_tasks([judge])] == ["judge", "judge", "aggregator"]


@pytest.mark.parametrize("strategy", ["diverge", "pdri"])
def test_autonomous_goal_that_failed_review_is_not_paid(start_sqlite_hub, strategy):
    hub_server = start_sqlite_hub()
    owner, fake_agents = hub_server.create_user(), [hub_server.create_node() for _ in range(4)]
    for level in ("supervised", "autonomous"):
        owner.post("/a2a/swarm/approval-strategy", strategy=level)
    owner.put("/task/swarm-policy", qualityThreshold=95, maxIterations=1)
    task = owner.submit_goal(strategy=strategy)
    complete_open_tasks(fake_agents)

    run = owner.get_run(task)
    assert run["status"] == "awaiting_acceptance"
    assert "under the threshold" in run["review_failure"]
