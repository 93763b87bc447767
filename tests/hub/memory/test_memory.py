import random
import statistics

from covey.hub.runs import strategy
from tests.hub.harness import build_bundle
from tests.hub.scripted_agents import STRATEGIES, build_default_result, complete_open_tasks

FINDINGS = {
    "answer": "Add an index",
    "lessons": ["Read the query plan first"],
    "entities": [{"name": "pgbouncer", "description": "A connection pool"}],
    "relations": [{"source": "PgBouncer", "relation": "fronts", "target": "Postgres"}],
}


def test_findings_reach_later_task_prompt_without_model(hub_server):
    owner, node = hub_server.create_user(), hub_server.create_node()
    task = owner.submit_goal(title="Speed up the database", signals="postgres")
    complete_open_tasks(
        [node], lambda task: FINDINGS if task["role"] == "aggregator" else build_default_result(task)
    )
    assert node.get("/a2a/lessons")["lessons"] == []
    owner.post(f"/bounty/{task}/accept")

    def get_task_body(user, title, **fields):
        return node.claim_task(user.create_bounty(title=title, **fields))["body"]

    later = get_task_body(owner, "A slow database", signals="postgres")
    for line in (
        "> Lesson: Read the query plan first",
        "A connection pool pgbouncer fronts Postgres.",
        "Add an index",
    ):
        assert line in later
    other_user_body = get_task_body(hub_server.create_user(), "A slow database", signals="postgres")
    assert (
        "query plan" in other_user_body,
        "Add an index" in other_user_body,
        get_task_body(owner, "Name a bird"),
    ) == (
        True,
        False,
        "",
    )
    assert (
        node.send_envelope("fetch", signals="postgres")["relevant_lessons"][0]["text"]
        == FINDINGS["lessons"][0]
    )
    (entity,) = node.get("/a2a/graph/search", q="connection pool")["entities"]
    assert node.get(f"/a2a/graph/entity/{entity['id']}")["relations"][0]["target"] == "Postgres"
    assert {row["kind"] for row in owner.get("/a2a/memory/search", q="database")["results"]} == {
        "lesson",
        "entity",
        "result",
    }


def test_topics_and_promoted_knowledge_stay_inside_an_organisation(hub_server):
    owner = hub_server.create_user()
    owner.post("/org", name="x")
    author, follower, skilled, outsider = (
        hub_server.create_node(owner),
        hub_server.create_node(owner),
        hub_server.create_node(owner, capabilities=["diskfull"]),
        hub_server.create_node(),
    )
    for node in (follower, outsider):
        assert node.post("/a2a/subscribe", topic=" DISKFULL")["subscriptions"] == ["diskfull"]
    assets = build_bundle()
    author.send_envelope("publish", assets=assets)
    owner.create_bounty(signals="DiskFull")
    hub_server.advance_clock(0)
    event_counts = [
        [len(n.get_event_payloads(kind)) for n in (follower, skilled, outsider)]
        for kind in ("knowledge_update", "topic_task_available")
    ]
    assert event_counts == [[1, 1, 0], [1, 0, 0]]
    assert [len(n.get("/a2a/graph/search", q="diskfull")["entities"]) for n in (follower, outsider)] == [1, 0]
    author.send_envelope("revoke", target_asset_id=assets[1]["asset_id"])
    follower.post("/a2a/subscribe", topic="diskfull", action="unsubscribe")
    assert (
        follower.get("/a2a/graph/search")["entities"],
        follower.get("/a2a/subscriptions")["subscriptions"],
    ) == ([], [])


def test_hub_avoids_low_scoring_strategy_and_reports_reason(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner, node = hub_server.create_user(), hub_server.create_node()
    for _ in range(5):
        task = owner.create_bounty(0, signals="poetry")
        node.solve_task(task)
        owner.post(f"/bounty/{task}/reject", feedback="No")
    adaptive, other, explicit = (
        owner.get_run(owner.create_bounty(0, **fields))
        for fields in ({"signals": "poetry"}, {"signals": "sql"}, {"signals": "poetry", "strategy": "single"})
    )
    assert [run["strategy"] for run in (adaptive, other, explicit)] == ["pdri", "single", "single"]
    assert "single 0.00 over 5" in adaptive["strategy_reason"]


def test_strategy_selection_converges_and_beats_fixed_strategies():
    options, best_strategies = (
        ["single", *STRATEGIES],
        {"design": "diverge", "build": "pdri", "decide": "deliberation"},
    )
    for seed in range(10):
        rng, history = random.Random(seed), {kind: [] for kind in best_strategies}

        def sample_quality(kind, name, rng=rng):
            return min(max(rng.gauss(0.85 if best_strategies[kind] == name else 0.6, 0.15), 0), 1)

        for kind in list(best_strategies) * 66:
            outcomes = history[kind]
            name = (
                strategy.choose_best_strategy(outcomes, options).mode
                if len(outcomes) >= strategy.MIN_SIMILAR_RUNS
                else "pdri"
            )
            outcomes.append((name, sample_quality(kind, name)))
        assert {
            kind: statistics.mode(name for name, _ in outcomes[-20:]) for kind, outcomes in history.items()
        } == best_strategies
        adaptive = statistics.fmean(score for outcomes in history.values() for _, score in outcomes)
        fixed = max(
            statistics.fmean(sample_quality(kind, name) for kind in list(best_strategies) * 66)
            for name in options
        )
        assert adaptive > fixed + 0.05
