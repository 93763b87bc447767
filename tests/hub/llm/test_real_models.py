"""Opt-in tests with real models. docs/internals/testing.md says how to run them."""

import os
import time

import pytest

from covey.hub.core import embeddings
from tests.hub import fake_model
from tests.hub.scripted_agents import finish_run


def require_variable(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


@pytest.mark.timeout(900)
def test_real_model_completes_goal_and_is_billed_by_reported_usage(start_sqlite_hub):
    with fake_model.serve_fake_model() as relay:
        relay.upstream = require_variable("REAL_LLM_URL")
        hub_server = start_sqlite_hub(
            **relay.build_settings(), llm_context_tokens=8000, llm_output_tokens=700
        )
        owner = hub_server.create_user()
        owner.put("/task/swarm-policy", maxSubtasks=2, maxIterations=1)
        task = owner.submit_goal(title="Say what tea and coffee are made from")

        def build_result(step):
            assert step["role"] == "builder", owner.get_run(task)["timeline"]
            return "Tea is made from leaves, and coffee from roasted beans."

        run = finish_run(owner, task, [hub_server.create_node()], build_result, timeout_seconds=800)
    input_tokens, output_tokens = (
        sum(usage[name] for usage in relay.usage) for name in ("prompt_tokens", "completion_tokens")
    )
    print(len(relay.usage), "calls", run["cost"], run["plan"], run["answer"])
    assert run["answer"]
    assert [step["role"] for step in run["steps"] if step["holder"] == "hub"] == [
        "planner",
        "reviewer",
        "aggregator",
    ]
    assert (run["cost"]["input_tokens"], run["cost"]["output_tokens"]) == (input_tokens, output_tokens)
    assert 900 - owner.get_balance() == pytest.approx(
        (0.1 * input_tokens + 0.4 * output_tokens) / 1000, abs=0.01
    )


def test_real_embeddings_match_what_keywords_cannot(start_sqlite_hub, monkeypatch):
    monkeypatch.setattr(embeddings, "active_embedder", None)
    hub_server = start_sqlite_hub(hub_embeddings=require_variable("REAL_EMBEDDINGS"))
    title_by_skills = {
        "postgres, sql, indexes": "Make this database query faster",
        "css, react, html": "Fix the layout of the web page",
        "cooking, baking": "Suggest a recipe for dinner",
        "law, contracts": "Check the legal terms of this agreement",
        "kubernetes, docker": "Deploy the service in containers",
    }
    for title in title_by_skills.values():
        hub_server.admin.create_bounty(0, title)
    agents, deadline = (
        {skills: hub_server.create_node(capabilities=skills) for skills in title_by_skills},
        time.monotonic() + 60,
    )
    while hub_server.admin.post("/a2a/discover")["matched_by"] == "keywords":
        assert time.monotonic() < deadline
        hub_server.admin.request("GET", "/events/account?duration_ms=100")
    assert {
        skills: node.post("/a2a/discover")["tasks"][0]["title"] for skills, node in agents.items()
    } == title_by_skills
