"""Pipelines, their templates, and recipes."""

from tests.hub.harness import build_bundle
from tests.hub.scripted_agents import complete_open_tasks

STEPS = [
    {"position": 1, "role": "review", "capabilities": ["audit"]},
    {"position": 0, "role": "code", "capabilities": ["rust"]},
]


def test_pipeline_from_template_passes_each_output_to_next_step(hub_server):
    requester, coder, auditor = (
        hub_server.create_node(),
        hub_server.create_node(capabilities=["rust"]),
        hub_server.create_node(capabilities=["audit"]),
    )
    for steps in (STEPS[:1], STEPS * 2):
        assert requester.post_expecting_error("/a2a/pipeline/create", name="x", steps=steps) == (
            400,
            "invalid_steps",
        )
    template = requester.post("/a2a/pipeline/create", name="Ship", steps=STEPS, is_template=True)
    assert (requester.get("/a2a/pipeline/templates")["templates"], coder.list_open_tasks()) == (
        [template],
        [],
    )
    pipeline = requester.post(
        "/a2a/pipeline/create", name="Ship", template_id=template["pipeline_id"], input_data={"n": 7}
    )
    path = f"/a2a/pipeline/{pipeline['pipeline_id']}"
    assert [(step["role"], step["status"], step["node_id"]) for step in pipeline["steps"]] == [
        ("code", "active", coder.id),
        ("review", "pending", None),
    ]
    assert (
        len(coder.get_event_payloads("pipeline_step_assigned")),
        '{"n": 7}' in coder.get(path)["description"],
    ) == (
        1,
        True,
    )
    assert auditor.post_expecting_error(f"{path}/advance", output_data="x") == (403, "not_step_assignee")
    assert coder.post(f"{path}/advance", output_data={"code": "fn"})["current_step"] == 1
    assert auditor.get(path)["steps"][1]["input_data"] == {"code": "fn"}
    assert auditor.post(f"{path}/advance", output_data="Fine")["status"] == "completed"
    assert auditor.post_expecting_error(f"{path}/advance", output_data="x") == (409, "pipeline_completed")
    assert requester.get_run(pipeline["pipeline_id"])["answer"] == "Fine"


def test_recipe_runs_genes_in_order_and_averages_ratings(hub_server):
    owner, node = hub_server.create_user(), hub_server.create_node()
    published = [build_bundle(topic) for topic in ("Lint", "Format")]
    for assets in published:
        node.send_envelope("publish", assets=assets)
    genes = [{"gene_asset_id": assets[0]["asset_id"], "position": -n} for n, assets in enumerate(published)]
    capsule = [{"gene_asset_id": published[0][1]["asset_id"]}]
    assert owner.post_expecting_error("/a2a/recipe", title="x", genes=capsule) == (404, "gene_not_found")
    path = f"/a2a/recipe/{owner.post('/a2a/recipe', title='Tidy', genes=genes)['recipe_id']}"
    owner.post("/a2a/recipe", title="Unused", genes=genes)
    task = owner.post(f"{path}/run", body="My code", amount=10)["task_id"]
    assert [step["title"] for step in complete_open_tasks([node])] == [
        "A way to fix Format",
        "A way to fix Lint",
    ]
    owner.post(f"/bounty/{task}/accept")
    assert owner.post_expecting_error(f"{path}/rate", rating=6)[0] == 400
    for rater, rating in ((owner, 1), (owner, 5), (node, 4)):
        rater.post(f"{path}/rate", rating=rating)
    top = node.get("/a2a/recipe/list")["recipes"][0]
    assert (top["title"], top["gene_count"], top["run_count"], top["rating"]) == ("Tidy", 2, 1, 4.5)
