"""Sending back, questions, retries and the owner's instructions, in every mode that takes a goal."""

import pytest

from tests.hub.scripted_agents import (
    STRATEGIES,
    build_default_result,
    complete_next_task,
    complete_open_tasks,
)

PLAN = [
    {"title": "Route", "body": "Go to Lisbon"},
    {"title": "Budget", "body": "Count the cost"},
    {"title": "Savings", "body": "Save for it", "depends_on": [2]},
]


def list_steps(tasks):
    return [task["id"].partition("-")[2] for task in tasks]


def get_owner_instructions(task):
    return task["body"].partition("## The owner's instructions")[2]


def score_parts(step_key, failing_suffix):
    """Return an agent that, in the step `step_key`, fails the part whose id ends with `failing_suffix`."""

    def build_result(task):
        result = build_default_result(task)
        for row in result["scores"] if task["id"].endswith(step_key) else []:
            if row["task_id"].endswith(failing_suffix):
                row |= {"score": 0, "feedback": "Use euros"}
        return result

    return build_result


@pytest.mark.parametrize(
    ("strategy", "expected_steps"),
    [
        ("pdri", ["part-02", "part-03", "review-2", "merge"]),
        ("session", ["part-02", "part-03", "merge"]),
        ("pipeline", ["step-02", "step-03"]),
    ],
)
@pytest.mark.parametrize("named_parts", [[], [2]])
def test_sending_back_rebuilds_the_concerned_part_and_its_dependents(
    start_sqlite_hub, strategy, expected_steps, named_parts
):
    hub_server = start_sqlite_hub()
    owner, agent = hub_server.create_user(), hub_server.create_node()
    owner.put("/task/swarm-policy", maxIterations=1)
    goal = owner.submit_goal(strategy=strategy, subtasks=PLAN)
    complete_open_tasks([agent])
    assert owner.post_expecting_error(f"/bounty/{goal}/reject", feedback="No", parts=[4])[0] == 400

    owner.post(f"/bounty/{goal}/reject", feedback="The budget part is wrong", parts=named_parts)
    tasks = complete_open_tasks([agent], score_parts("triage", "-02"))

    assert list_steps(tasks) == ["triage"] * (not named_parts) + expected_steps
    assert all("> The budget part is wrong" in get_owner_instructions(task) for task in tasks)
    rebuilt = tasks[-len(expected_steps)]
    assert ("Use euros" in rebuilt["feedback"]) == (not named_parts)
    assert rebuilt["earlier_result"]["result"] == "some work"
    assert owner.post(f"/bounty/{goal}/accept")["status"] == "settled"


def test_part_that_passed_is_rebuilt_on_its_reworked_dependency(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner, agent = hub_server.create_user(), hub_server.create_node()
    owner.submit_goal(strategy="pdri", subtasks=PLAN)

    tasks = complete_open_tasks([agent], score_parts("review-1", "part-02"))

    assert list_steps(tasks)[4:] == ["part-02", "part-03", "review-2", "merge"]
    *_, dependent, review, merge = tasks
    rebuilt_ids = [item["submission_id"] for item in review["inputs"]]
    assert dependent["inputs"][0]["submission_id"] == rebuilt_ids[0]
    assert [item["submission_id"] for item in merge["inputs"][1:]] == rebuilt_ids
    assert [item["title"] for item in merge["inputs"]] == ["Route", "Budget", "Savings"]
    assert merge["body"].count("of 100, and passed its review") == 3


@pytest.mark.parametrize("is_own_agent", [False, True])
def test_retry_keeps_finished_parts_and_pays_the_bounty_once(hub_server, is_own_agent):
    owner = hub_server.create_user()
    agent = hub_server.create_node(owner if is_own_agent else None)
    owner.put("/task/swarm-policy", maxFailoverRetries=0)
    goal = owner.submit_goal(strategy="pdri", subtasks=PLAN)
    assert owner.post_expecting_error(f"/task/{goal}/retry") == (409, "not_retryable")
    agent.solve_task(f"{goal}-part-01")
    for _ in range(2):
        agent.post("/a2a/work/fail", assignment_id=agent.claim_task(f"{goal}-part-02")["assignment_id"])
        run = owner.get_run(goal)
        assert (run["status"], run["can_retry"]) == ("failed", True)
        assert agent.post_expecting_error(f"/task/{goal}/retry") == (403, "not_owner")
        run = owner.post(f"/task/{goal}/retry", feedback="Ask the bank")
        assert [step["state"] for step in run["steps"]] == ["completed", "open", "blocked"]

    tasks = complete_open_tasks([agent])

    assert list_steps(tasks) == ["part-02", "part-03", "review-1", "merge"]
    assert "> Ask the bank" in get_owner_instructions(tasks[0])
    owner.post(f"/bounty/{goal}/accept")
    # No planner took part, so its 5 credits are refunded.
    assert agent.get_earnings() == pytest.approx(95, abs=0.05)
    assert owner.get_balance() == pytest.approx(1000 if is_own_agent else 905, abs=0.05)


@pytest.mark.parametrize("strategy", ["single", *STRATEGIES])
def test_question_suspends_a_step_and_an_expired_run_is_retried(start_sqlite_hub, strategy):
    hub_server = start_sqlite_hub()
    owner, agents = hub_server.create_user(), [hub_server.create_node(), hub_server.create_node()]
    owner.put("/task/swarm-policy", maxFailoverRetries=0)
    goal = owner.submit_goal(strategy=strategy)

    def ask_question():
        agent, task = next((agent, row) for agent in agents for row in agent.list_open_tasks())
        assignment_id = agent.claim_task(task["id"])["assignment_id"]
        for _ in range(2):
            agent.post("/a2a/work/ask", assignment_id=assignment_id, question="Which year?")
        run = owner.get_run(goal)
        assert (run["status"], [each["question"] for each in run["questions"]]) == (
            "running",
            ["Which year?"],
        )
        assert task["id"] not in [row["id"] for row in agent.list_open_tasks()]
        assert agent.post_expecting_error(f"/task/{task['id']}/answer", answer="1999")[0] == 403
        return task["id"]

    ask_question()
    hub_server.advance_clock(8 * 24 * 60)
    assert owner.get_run(goal)["status"] in ("expired", "failed")
    owner.post(f"/task/{goal}/retry")
    step_id = ask_question()
    owner.post(f"/task/{step_id}/answer", answer="2027")
    assert owner.post_expecting_error(f"/task/{step_id}/answer", answer="2028") == (
        409,
        "no_question_waiting",
    )
    tasks = []
    while owner.get_run(goal)["status"] == "running":
        tasks += complete_open_tasks(agents) or hub_server.advance_clock(1) or []

    assert all("> Which year?\nThe owner answered:\n> 2027" in get_owner_instructions(task) for task in tasks)
    assert owner.post(f"/bounty/{goal}/accept")["status"] == "settled"


def test_question_about_a_plain_bounty_is_a_failover(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    agent, bounty = hub_server.create_node(), hub_server.create_user().create_bounty()
    reply = agent.post(
        "/a2a/work/ask", assignment_id=agent.claim_task(bounty)["assignment_id"], question="Why?"
    )
    assert (reply["task"]["phase"], reply["task"]["metadata"]) == ("open", {"failoverRetries": 1})


def test_conversation_and_edits_reach_every_step(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner = hub_server.create_user()
    agent = hub_server.create_node(owner)
    conversation = owner.post("/task/swarm-chat", message="Plan a trip", wait_ms=0)["conversation_id"]
    complete_next_task(agent, lambda _: {"type": "clarify", "content": "1. By (a) rail? 2. With the dog?"})
    owner.post("/task/swarm-chat", conversation_id=conversation, message="1: a. 2: yes", wait_ms=0)
    complete_next_task(agent, lambda _: {"type": "plan", "content": "Here", "subtasks": PLAN})
    edited = [PLAN[0] | {"title": "Porto, not Lisbon"}, PLAN[1] | {"body": "Count it in euros"}]

    owner.submit_goal(title="Plan a trip", strategy="pdri", conversation_id=conversation, subtasks=edited)
    tasks = complete_open_tasks([agent])

    assert [task["role"] for task in tasks] == ["builder", "builder", "reviewer", "aggregator"]
    for instructions in map(get_owner_instructions, tasks):
        assert "> 1. By (a) rail? 2. With the dog?\nThe owner replied:\n> 1: a. 2: yes" in instructions
        assert "overrides its description:\n> Porto, not Lisbon" in instructions
        assert "> Count it in euros" in instructions
        assert "no step is to do it:\n> Savings" in instructions
    for task in (tasks[0], tasks[2]):
        assert "> Porto, not Lisbon\n> \n> Go to Lisbon" in task["body"]
        assert task["body"].count("Plan a trip") == 1
