"""Recipes that a user writes, saves from a run, edits and deletes."""

from tests.hub.scripted_agents import complete_open_tasks

STEPS = [{"title": "Draft", "body": "In short."}, {"title": "Proofread"}]


def test_written_recipe_is_private_until_shared_and_only_its_author_edits_it(hub_server):
    author, reader = hub_server.create_user(), hub_server.create_user()
    recipe_id = author.post("/a2a/recipe", title="Write", steps=STEPS)["recipe_id"]
    path = f"/a2a/recipe/{recipe_id}"
    for user in (reader, hub_server.admin):
        assert user.get("/a2a/recipe/list")["recipes"] == []
        assert user.post_expecting_error(f"{path}/run") == (404, "recipe_not_found")

    author.put(path, title="Publish", steps=[*STEPS, {"title": "Upload"}], is_private=False)
    assert reader.request("PUT", path, json={"title": "Mine", "steps": STEPS}).status_code == 403
    assert reader.request("DELETE", path).status_code == 403
    attachments = [{"filename": "notes.md", "content": "Notes"}]
    run = reader.get_run(reader.post(f"{path}/run", body="A guide", attachments=attachments)["task_id"])
    assert (run["title"], run["strategy"], run["files"][0]["filename"]) == ("Publish", "pipeline", "notes.md")
    assert [step["title"] for step in run["steps"]] == ["Draft", "Proofread", "Upload"]

    author.request_json("DELETE", path)
    assert author.get("/a2a/recipe/list")["recipes"] == []
    assert author.post_expecting_error("/a2a/recipe", title="Empty") == (400, "validation_error")


def test_saved_run_keeps_its_mode_and_dependencies(hub_server):
    owner = hub_server.create_user()
    task = owner.submit_goal(0, strategy="pdri", subtasks=[*STEPS, {"title": "Join", "depends_on": [1, 2]}])
    complete_open_tasks([hub_server.create_node()])
    assert hub_server.create_user().post_expecting_error("/a2a/recipe", title="x", task_id=task)[0] == 404
    recipe_id = owner.post("/a2a/recipe", title="Again", task_id=task)["recipe_id"]
    run = owner.get_run(owner.post(f"/a2a/recipe/{recipe_id}/run")["task_id"])
    assert (run["strategy"], run["plan"]) == ("pdri", owner.get_run(task)["plan"])
