import sys

from covey.hub.core import matching


def test_long_text_is_tokenized_but_not_cached():
    text = " ".join(f"word{number}" for number in range(1000))
    references = sys.getrefcount(text)
    assert len(matching.extract_terms(text)) == 1000
    assert sys.getrefcount(text) == references


def test_allowed_model_is_offered_task_above_its_tier(hub_server):
    owner, node = hub_server.create_user(), hub_server.create_node(model="small-model")
    owner.create_bounty(1, min_model_tier=5)
    named = owner.create_bounty(1, min_model_tier=5, allowed_models=["small-model"])
    assert [task["task_id"] for task in node.list_open_tasks()] == [named]
    assert [task["task_id"] for task in node.post("/a2a/task/claim-batch", limit=5)["tasks"]] == [named]
