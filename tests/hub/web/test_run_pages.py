"""Browser tests of correcting a run: files, plan edits, instructions, failures, recipes and diffs."""

import re

import pytest
from playwright.sync_api import expect

from tests.hub.modes.test_repository_modes import BASE, Team, build_outcome
from tests.hub.web.fake_agents import GOAL, PLAN, FakeAgents
from tests.hub.web.seed_data import format_diff

desktop_only = pytest.mark.parametrize("screen", ["desktop"])


def attach_files(browser_user, contents_by_name):
    files = [{"name": name, "mimeType": "", "buffer": content} for name, content in contents_by_name.items()]
    browser_user.locate_field("Attach files").set_input_files(files)


def download_files(agent, task):
    return {
        file["filename"]: agent.request(
            "GET", f"/a2a/workspace/artifact/{file['artifact_id']}/download"
        ).content
        for file in task["files"]
    }


def test_files_plan_edits_and_instructions_reach_the_agents(hub, browser_user):
    fake_agents = FakeAgents(hub)
    browser_user.sign_in(hub)
    browser_user.fill_field("Describe the goal", "   ")
    browser_user.click_control("Send")
    browser_user.expect_text("Fill this in.", "#composer")
    attach_files(browser_user, {"load.csv": b"day,jobs", "mistake.txt": b"x"})
    attach_files(browser_user, {"chart é.png": b"\x89PNG\0\xff", "empty": b""})
    attach_files(browser_user, {"film": bytes(16 * 2**20)})
    browser_user.expect_text("exceed 16 MiB", "#composer")
    browser_user.click_control("Remove mistake.txt")
    browser_user.fill_field("Describe the goal", "Fix __init__.py, in *one* step")
    browser_user.audit_page("attachments")
    browser_user.click_control("Send")
    browser_user.expect_text("The planner is thinking")
    fake_agents.run_task("planner")

    browser_user.fill_field("Title of subtask 1", "Porto, not Lisbon")
    browser_user.page.get_by_role("button", name="Remove subtask 3").dblclick()
    browser_user.click_control("Remove subtask 4")
    browser_user.fill_field("Reward", "5")
    browser_user.click_control("Add a subtask")
    browser_user.page.keyboard.type("Tell finance")
    browser_user.page.reload()
    browser_user.click_control("Undo the removal of subtask 4")
    browser_user.audit_page("edited-plan")
    browser_user.fill_field("Reply to the planner", "Is that too much?")
    browser_user.click_control("Send")
    browser_user.expect_text("With your edits to the plan.")
    claim = fake_agents.claim_task("planner")
    assert "> 1. Porto, not Lisbon" in claim[1]["body"]
    fake_agents.complete_task(claim, {"type": "clarify", "content": "No. Shall I keep __init__.py?"})
    browser_user.expect_text("Shall I keep __init__.py?")
    expect(browser_user.locate_field("Reward")).to_have_value("5")
    attach_files(browser_user, {"late.txt": b"Late"})
    browser_user.click_control("Confirm and start")

    browser_user.fill_field("Steer this run", "Use <b>only</b> the standard library")
    task = browser_user.page.url.rpartition("/")[2]
    assert [(part["title"], part["depends_on"]) for part in hub.admin.get_run(task)["plan"]] == [
        ("Porto, not Lisbon", []),
        *((PLAN[index]["title"], PLAN[index].get("depends_on", [])) for index in (1, 3, 4)),
        ("Tell finance", []),
    ]
    browser_user.page.keyboard.press("Enter")
    browser_user.expect_text("Instruction\nUse <b>only</b> the standard library")
    browser_user.audit_page("steered")
    agent, step = fake_agents.claim_task("builder")
    assert step["instructions"] == [{"text": "Use <b>only</b> the standard library", "from_owner": True}]
    expected_files = {"load.csv": b"day,jobs", "chart é.png": b"\x89PNG\0\xff", "empty": b""}
    assert download_files(agent, step) == expected_files | {"late.txt": b"Late"}


@desktop_only
def test_failed_run_shows_its_cause_and_keeps_its_finished_part(hub, browser_user):
    hub.admin.put("/task/swarm-policy", maxFailoverRetries=0)
    agent = hub.create_node()
    task = hub.admin.submit_goal(100, GOAL, body="Keep __init__.py", strategy="pdri", subtasks=PLAN[:3])
    agent.solve_task(f"{task}-part-01")
    browser_user.sign_in(hub)
    browser_user.open_path(f"/swarm/{task}")
    browser_user.expect_text("Keep __init__.py")

    assignment_id = agent.claim_task(f"{task}-part-02")["assignment_id"]
    agent.post("/a2a/heartbeat", takes_work=False)
    agent.post("/a2a/work/release", assignment_id=assignment_id, reason="Not logged in")
    browser_user.expect_text("Its last agent stopped with:\nNot logged in")
    browser_user.audit_page("stalled")
    assignment_id = agent.claim_task(f"{task}-part-02")["assignment_id"]
    agent.post("/a2a/work/fail", assignment_id=assignment_id, reason="API key <expired>")
    browser_user.expect_text("Benchmark the three candidates ended with:\n\nAPI key <expired>")
    expect(browser_user.locate_element("#graph .step.is-failed")).to_have_count(1)
    browser_user.audit_page("failed")
    browser_user.click_control("Edit the goal and start over", "link")
    expect(browser_user.locate_field("Describe the goal")).to_have_value(f"{GOAL}\n\nKeep __init__.py")

    browser_user.open_path(f"/swarm/{task}")
    browser_user.click_control("Retry")
    browser_user.click_control("Retry the steps")
    browser_user.expect_toast("Retrying")
    browser_user.expect_text("Retried", "#timeline")
    assert [step["id"] for step in agent.list_open_tasks()] == [f"{task}-part-02", f"{task}-part-03"]
    browser_user.click_control("Cancel")
    browser_user.expect_text("are paid 20 credits, and its owner gets 80 credits back", "dialog[open]")
    browser_user.click_control("Cancel the task")
    browser_user.expect_text("Paid 20 credits", "#status")
    assert agent.get_earnings() == 20

    # An admin who cancels another user's task overrules it, which pays nobody.
    task = hub.create_user().submit_goal(100, strategy="pdri", subtasks=PLAN[:3])
    agent.solve_task(f"{task}-part-01")
    browser_user.open_path(f"/bounties/{task}")
    browser_user.click_control("Cancel")
    browser_user.expect_text("No agent is paid, and its owner gets 100 credits back", "dialog[open]")
    browser_user.click_control("Cancel the task")
    browser_user.expect_toast("Cancelled")
    assert agent.get_earnings() == 20


def test_every_page_shows_one_progress_and_nothing_that_waits_is_hidden(hub, browser_user):
    hub.admin.put("/task/swarm-policy", maxIterations=1)
    fake_agents, task = FakeAgents(hub), hub.admin.submit_goal(0, GOAL, strategy="pdri", subtasks=PLAN[:3])
    fake_agents.scores = [0, 90, 0]
    fake_agents.run_all_tasks()
    hub.admin.submit_goal(0, "Has a plan", strategy="pdri", confirm_plan=True)
    fake_agents.run_task("planner")
    hub.admin.submit_goal(0, "Has a question", strategy="single")
    agent, claim = fake_agents.claim_task("solver")
    agent.post("/a2a/work/ask", assignment_id=claim["assignment_id"], question="Which?")
    hub.admin.post("/bounty/create-batch", bounties=[{"title": f"Newer {n}"} for n in range(30)])
    browser_user.sign_in(hub)
    expect(browser_user.locate_element(".recent-tasks ul").first.locator(".truncate")).to_have_text(
        ["Has a question", "Has a plan", GOAL]
    )

    browser_user.click_sidebar_link(GOAL)
    browser_user.expect_text("3/5", "#status")
    expect(browser_user.locate_element("#graph .step.is-failed")).to_have_count(2)
    accept_button = browser_user.page.get_by_role("button", name="Accept")
    answer_box = browser_user.locate_element("#answer").bounding_box()
    assert accept_button.bounding_box()["y"] > answer_box["y"] + answer_box["height"]
    browser_user.audit_page("under-threshold")
    for path in (f"/swarm/board/{task}", f"/bounties/{task}"):
        browser_user.open_path(path)
        browser_user.expect_text("3/5")
    browser_user.open_path("/bounties?show=waiting")
    expect(browser_user.locate_element("a.list-row")).to_have_count(3)


def test_recipe_is_written_edited_deleted_and_saved_from_a_run(hub, browser_user):
    browser_user.sign_in(hub)
    browser_user.click_sidebar_link("Recipes")
    browser_user.click_control("Write one", "link")
    browser_user.fill_field("Title of step 1", "Draft the notes")
    browser_user.click_control("Add a step")
    browser_user.page.keyboard.type("Proofread")
    browser_user.click_control("Save the recipe")
    browser_user.expect_text("Fill this in.", ".field:has([name=title])")
    browser_user.page.keyboard.type("Release notes")
    browser_user.audit_page("new-recipe")
    browser_user.click_control("Save the recipe")
    browser_user.click_control("Edit", "link")
    browser_user.fill_field("Title of step 2", "Shorten")
    browser_user.click_control("Save the recipe")
    expect(browser_user.locate_element(".recipe li")).to_have_text(["Draft the notes", "Shorten"])

    browser_user.click_control("Run")
    attach_files(browser_user, {"log.txt": b"Fixed it"})
    browser_user.audit_page("run-recipe")
    browser_user.click_control("Start the run")
    browser_user.expect_text("log.txt", "#files")
    FakeAgents(hub).run_all_tasks()
    browser_user.click_control("Accept")
    browser_user.click_control("Save as recipe")
    browser_user.fill_field("Title", "From a run")
    browser_user.click_control("Save")
    browser_user.expect_text("From a run", "h1")
    expect(browser_user.locate_field("Title of step 2")).to_have_value("Shorten")
    browser_user.click_control("Delete")
    browser_user.click_control("Delete the recipe")
    expect(browser_user.locate_element(".recipe > .padded h2")).to_have_text(["Release notes"])


@desktop_only
def test_plan_shows_the_files_and_criteria_that_confirming_approves(hub, browser_user):
    team = Team(hub)
    task = team.submit_goal(amount=0, title="Parse dates", confirm_plan=True)
    browser_user.sign_in(hub, team.owner.id)
    browser_user.open_path(f"/swarm/{task}")
    browser_user.expect_text("has had covey init and")
    part = {"title": "Parse", "body": "", "files": ["dates.py"], "criteria": ["It reads <ISO> dates"]}
    team.add_worker().solve_task(f"{task}-plan", {"subtasks": [part]})
    browser_user.expect_text("Files: dates.py", "#subtasks")
    browser_user.expect_text("Done when: It reads <ISO> dates", "#subtasks")
    browser_user.audit_page("repository-plan")


def test_repository_run_shows_its_diffs_checks_and_cost(hub, browser_user):
    team = Team(hub)
    worker = team.add_worker()
    task = team.submit_goal(amount=0, title="Parse dates", subtasks=PLAN[:2], budget={"maxCostUsd": 1})
    browser_user.sign_in(hub, team.owner.id)
    browser_user.open_path(f"/swarm/{task}")
    browser_user.expect_text("0/5", "#status")

    def submit_commit(key, commit, cost, **fields):
        worker.claim_task(step_id := f"{task}-{key}")
        usage = {"inputTokens": 1000, "outputTokens": 200, "costUsd": cost}
        worker.post(f"/a2a/task/{step_id}/usage", attempt_id="0" * 16, usage=usage)
        outcome = build_outcome(step_id, commit) | fields
        name, diff = f"diffs/{step_id}-{BASE[:12]}-{commit[:12]}.diff", format_diff(f"{key}.py", "x = '<b>'")
        outcome["attachments"].append({"filename": name, "artifact_type": "git-diff", "content": diff})
        worker.post("/a2a/task/complete", **outcome)

    submit_commit("part-01", "1" * 40, 1.25)
    browser_user.expect_text("have used $1.25 of $1.00", "#budget")
    browser_user.audit_page("over-budget")
    browser_user.open_path("/bounties?show=waiting")
    browser_user.expect_text("Parse dates")
    browser_user.open_path(f"/swarm/{task}")
    browser_user.fill_field("Cost limit", "5")
    browser_user.click_control("Save the budget")
    browser_user.expect_toast("Budget saved")
    submit_commit("part-02", "2" * 40, 0.5)
    for number in (1, 2):
        worker.solve_task(f"{task}-review-part-0{number}", {"score": 90, "feedback": "Sound."})
    submit_commit("merge", "3" * 40, 0.25, result={"answer": "It parses dates."})
    browser_user.expect_text(re.compile(r"Agents\s+\$2.00"), "#status")
    expect(browser_user.locate_element("#changes")).to_contain_text(
        re.compile(r"Check passed\s+make test.*merge.py.*x = '<b>'", re.DOTALL)
    )
    browser_user.audit_page("repository-run")
    browser_user.locate_element("#graph .step").first.click()
    browser_user.expect_text("part-01.py", "#changes")
    browser_user.expect_text("$1.25", ".properties")
    browser_user.audit_page("repository-step")
