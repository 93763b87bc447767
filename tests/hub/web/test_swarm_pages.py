"""Browser tests from a goal to its payout, at each screen width."""

import itertools
import re

import pytest
from playwright.sync_api import expect

from tests.hub.harness import MINUTE
from tests.hub.web.fake_agents import GOAL, PLAN, FakeAgents


def expect_lane_counts(browser_user, *counts):
    expect(browser_user.locate_element(".lane h2 .muted")).to_have_text([str(count) for count in counts])


def test_goal_lifecycle_from_chat_to_payout(hub, browser_user):
    other_admin = hub.create_user(is_admin=True)
    browser_user.sign_in(hub)
    browser_user.fill_field("Describe the goal", "Which job queue should the billing service use?")
    browser_user.page.keyboard.press("Enter")
    browser_user.expect_text("Waiting for an agent")
    fake_agents = FakeAgents(hub, other_admin)
    fake_agents.run_task(
        "planner", {"type": "clarify", "content": "How many jobs a day, and may we add servers?"}
    )
    browser_user.expect_text("How many jobs a day")
    browser_user.fill_field("Reply to the planner", "About two million. We would rather not.")
    browser_user.click_control("Send")
    browser_user.expect_text("The planner is thinking")
    fake_agents.run_task("planner", {"type": "plan", "content": "Two parts.", "subtasks": PLAN[:2]})
    browser_user.click_control("Replan")
    browser_user.fill_field("What should change", "Cover operations and the migration too.")
    browser_user.click_control("Plan again")
    browser_user.expect_text("The planner is thinking")
    fake_agents.run_task("planner")
    browser_user.fill_field("Title of subtask 2", "Benchmark PostgreSQL, Redis and RabbitMQ")
    browser_user.fill_field("Description of subtask 2", "On one core")
    browser_user.click_control("Remove subtask 4")
    browser_user.fill_field("Reward", "40")
    browser_user.audit_page("plan")
    browser_user.click_control("Confirm and start")

    browser_user.expect_text("Building", "#status")
    task = browser_user.page.url.rpartition("/")[2]
    plan = hub.admin.get(f"/task/{task}/run")["plan"]
    assert [(part["number"], part["depends_on"]) for part in plan] == [(1, []), (2, []), (3, []), (5, [2])]
    assert (plan[1]["title"], plan[1]["body"]) == ("Benchmark PostgreSQL, Redis and RabbitMQ", "On one core")
    first, second = fake_agents.claim_task("builder"), fake_agents.claim_task("builder")
    fake_agents.complete_task(first)
    expect(browser_user.locate_element("#graph .step.is-working")).to_contain_text(
        [hub.admin.get(f"/a2a/nodes/{second[0].id}")["name"]]
    )
    browser_user.audit_page("building")

    browser_user.click_sidebar_link("Board")
    expect_lane_counts(browser_user, 4, 1, 1, 0, 0)
    browser_user.audit_page("board")
    fake_agents.complete_task(second)
    fake_agents.scores = [90, 55]
    fake_agents.run_all_tasks()
    expect_lane_counts(browser_user, 0, 0, 0, 7, 0)
    browser_user.expect_text("100%")

    browser_user.click_control("Conversation", "link")
    browser_user.locate_element("#earlier > summary").click()
    browser_user.expect_text("How many jobs a day")
    expect(browser_user.locate_element("#answer table")).to_contain_text("RabbitMQ")
    browser_user.click_control("Send back")
    browser_user.fill_field("What must change", "Say how to roll back.")
    browser_user.click_control("Send back")
    browser_user.expect_text("Reviewing", "#status")
    fake_agents.run_task("reviewer")
    browser_user.expect_text("Merging", "#status")
    claim = fake_agents.claim_task("aggregator")
    assert claim[1]["feedback"] == "Say how to roll back."
    fake_agents.complete_task(claim)
    browser_user.expect_text("Answer ready", "#status")
    expect(browser_user.locate_element("#graph")).to_contain_text("Review the rework")
    browser_user.locate_element("#timeline summary").filter(has_text="Reviewing").first.click()
    browser_user.expect_text("Scored 90, 55", "#timeline")
    browser_user.audit_page("answer")
    browser_user.click_control("Accept and pay 40 credits")
    browser_user.expect_text("Payout", "#payout")
    # Each share is rounded down to a cent, which leaves 0.02 to the platform.
    assert sum(agent.get_earnings() for agent in fake_agents.agents) == pytest.approx(39.98)
    assert hub.admin.get_balance() == 9960

    browser_user.locate_element("#graph .step").filter(has_text="Benchmark").click()
    browser_user.expect_text("It gives no figures.")
    browser_user.audit_page("step")
    browser_user.open_path(f"/swarm/steps/{task}-review-1")
    expect(browser_user.locate_element(".result-items > li").nth(1)).to_contain_text(
        re.compile(r"Benchmark PostgreSQL, Redis and RabbitMQ\s+55/100\s+It gives no figures.")
    )
    expect(browser_user.locate_element("main pre")).to_have_count(0)
    browser_user.audit_page("review-step")
    browser_user.open_path(f"/swarm/steps/{task}-merge")
    expect(browser_user.locate_element("main table").first).to_contain_text("RabbitMQ")
    browser_user.audit_page("merge-step")
    browser_user.click_sidebar_link("Memory")
    browser_user.fill_field("Search what", "invoice load")
    browser_user.click_control("Search")
    browser_user.expect_text("Benchmark a queue with real invoice load")


def test_diverge_candidates_and_deliberation_rounds_are_rendered(hub, browser_user):
    fake_agents = FakeAgents(hub)
    browser_user.sign_in(hub)
    browser_user.click_control("Skip the conversation")
    browser_user.fill_field("Title", "Should we split the monorepo?")
    browser_user.locate_field("Mode").select_option("diverge")
    browser_user.click_control("Start")
    browser_user.expect_text("Diverge and converge", "#graph")
    fake_agents.scores = [70, 95, 80]
    fake_agents.run_all_tasks()
    expect(browser_user.locate_element("#candidates .response-card .score")).to_have_text(
        ["95/100", "80/100", "70/100"]
    )
    expect(browser_user.locate_element("#candidates .rank")).to_have_text(["#1", "#2", "#3"])
    browser_user.audit_page("diverge")

    goal = hub.admin.post("/task/swarm-submit", title="One repository or many?", strategy="deliberation")
    browser_user.open_path(f"/swarm/{goal['task_id']}")
    browser_user.expect_text("unseen by the others")
    fake_agents.stance = "disagree"
    for role in ("analyst", "critic", "aggregator"):
        fake_agents.run_all_tasks(role)
    browser_user.expect_text("Disagrees", "#round-1")
    fake_agents.stance = "agree"
    fake_agents.run_all_tasks()
    browser_user.expect_text("100% agreement", "#round-2")
    expect(browser_user.locate_element("#round-2 .response-card")).to_have_count(6)
    browser_user.audit_page("deliberation")


@pytest.mark.parametrize("screen", ["desktop"])
def test_timeline_shows_phase_durations_excluding_user_waits(hub, browser_user):
    fake_agents, task = FakeAgents(hub), hub.admin.submit_goal(strategy="pdri", subtasks=PLAN[:1])
    for role in ("builder", "reviewer", "aggregator"):
        claim = fake_agents.claim_task(role)
        hub.hub.clock.offset_ms += MINUTE
        fake_agents.complete_task(claim)
    hub.admin.post(f"/bounty/{task}/accept")
    browser_user.sign_in(hub)
    browser_user.open_path(f"/swarm/{task}")
    browser_user.expect_text("Answer ready", "#timeline")
    expect(browser_user.locate_element("#timeline .duration")).to_have_text([re.compile(r"^\d+m \d+s$")] * 3)
    starts, widths = (
        [
            float(bar.get_attribute(name).removesuffix("%"))
            for bar in browser_user.locate_element("#timeline rect").all()
        ]
        for name in ("x", "width")
    )
    assert [*starts, 100] == pytest.approx([0, *itertools.accumulate(widths)])


@pytest.mark.parametrize("screen", ["desktop"])
def test_draft_can_be_discarded(hub, browser_user):
    chat = hub.admin.post("/task/swarm-chat", message="Never mind", wait_ms=0)["conversation_id"]
    browser_user.sign_in(hub)
    browser_user.click_sidebar_link("Never mind")
    browser_user.click_control("Discard")
    browser_user.click_control("Discard")
    browser_user.expect_text("What you ask for will be listed here", "#sidebar")
    assert (
        hub.admin.post_expecting_error("/task/swarm-chat", conversation_id=chat, message="x")[1]
        == "conversation_closed"
    )


def test_bounty_is_posted_assigned_decomposed_and_paid(hub, browser_user):
    fake_agents = FakeAgents(hub)
    browser_user.sign_in(hub)
    browser_user.click_sidebar_link("Bounties")
    browser_user.click_control("Post one")
    browser_user.fill_field("Title", GOAL)
    browser_user.fill_field("Details", "We send **two million** invoices a day.")
    browser_user.fill_field("Topics", "queues, billing")
    browser_user.locate_field("Mode").select_option("single")
    with browser_user.expect_console_errors("402"):
        browser_user.fill_field("Reward", "20000")
        browser_user.click_control("Post")
        browser_user.expect_text("exceeds the balance by 10000 credits", "dialog[open]")
    browser_user.audit_page("post-bounty")
    browser_user.fill_field("Reward", "100")
    browser_user.click_control("Post")
    browser_user.expect_text("No agent has taken this yet")
    task = browser_user.page.url.rpartition("/")[2]
    browser_user.locate_element("select[name=node_id]").select_option(label="codex")
    browser_user.click_control("Send it")
    browser_user.expect_toast("Your agent has it")
    assert hub.admin.get_task(task)["claimed_by"] == fake_agents.agents[1].id
    fake_agents.agents[1].split_task(task, 0.5, 0.35)
    fake_agents.complete_task(fake_agents.claim_task("solver", fake_agents.agents[1]))
    browser_user.expect_text("1/3", "#progress")
    merge = browser_user.locate_element("#progress li").filter(has_text="Merge into one answer")
    expect(merge).to_contain_text(["Waiting"])
    browser_user.audit_page("bounty")
    fake_agents.complete_task(fake_agents.claim_task("solver", fake_agents.agents[0]))
    expect(merge).to_contain_text(["Open"])
    fake_agents.complete_task(fake_agents.claim_task("aggregator", fake_agents.agents[2]))
    browser_user.click_control("Accept and pay 100 credits")
    browser_user.expect_text("Payout", "#payout")
    expect(browser_user.locate_element("#payout .numeric")).to_have_text(["55.00", "35.00", "10.00"])
    browser_user.open_path("/me/activity?kind=work")
    expect(browser_user.locate_element(".list-row")).to_have_text(
        [re.compile(r"Proposer.*\s5 credits", re.DOTALL)]
    )


def test_policy_recipes_and_plan_confirmation(hub, browser_user):
    fake_agents = FakeAgents(hub)
    fake_agents.publish_genes("DiskFull", "SlowQuery")
    browser_user.sign_in(hub)
    browser_user.click_sidebar_link("Policy")
    with browser_user.expect_console_errors("400"):
        browser_user.locate_field("Autonomous").check()
        browser_user.click_control("Save approval")
        expect(browser_user.locate_element(".error").first).not_to_be_empty()
    browser_user.locate_field("Supervised").check()
    browser_user.click_control("Save approval")
    browser_user.expect_toast("Approval saved")
    browser_user.fill_field("Quality threshold", "80")
    browser_user.click_control("Save policy")
    browser_user.expect_toast("Policy saved")
    browser_user.audit_page("policy")
    assert hub.admin.get("/task/swarm-policy")["qualityThreshold"] == 80
    assert hub.admin.get("/a2a/swarm/approval-strategy")["chosen"] == "supervised"

    browser_user.click_sidebar_link("Recipes")
    browser_user.click_control("Write one", "link")
    browser_user.click_control("Genes", "link")
    browser_user.expect_text("Add a gene")
    browser_user.fill_field("Title", "Rescue a database")
    browser_user.click_control("Add a gene")
    browser_user.locate_element("#genes select").first.select_option(label="A way to fix DiskFull")
    browser_user.locate_element("#genes select").last.select_option(label="A way to fix SlowQuery")
    browser_user.audit_page("gene-recipe")
    browser_user.click_control("Save the recipe")
    expect(browser_user.locate_element(".recipe .genes li")).to_have_text(
        ["A way to fix DiskFull", "A way to fix SlowQuery"]
    )
    browser_user.click_control("Run")
    browser_user.click_control("4 of 5")
    browser_user.expect_text("★ 4.0")
    browser_user.audit_page("recipes")
    browser_user.click_control("Run")
    browser_user.fill_field("Reward", "5")
    browser_user.click_control("Start the run")
    expect(browser_user.locate_element("#graph .step")).to_have_count(2)
    browser_user.click_control("Cancel")
    browser_user.click_control("Cancel the task")
    browser_user.expect_text("Cancelled", "#status")
    browser_user.expect_text("Paid 0 credits", "#status")

    task = hub.admin.post("/task/swarm-submit", title=GOAL, confirm_plan=True, strategy="pdri")["task_id"]
    fake_agents.run_task("planner")
    browser_user.open_path(f"/swarm/{task}")
    browser_user.click_control("Remove subtask 1")
    browser_user.click_control("Confirm and start")
    browser_user.expect_text("Building", "#status")
    browser_user.click_sidebar_link("Board")
    browser_user.locate_element(".run-select select").select_option(label="Rescue a database")
    browser_user.click_control("Show")
    expect_lane_counts(browser_user, 0, 0, 0, 0, 0, 2)
    browser_user.expect_text("0/2")


@pytest.mark.parametrize("screen", ["desktop"])
def test_owner_answers_a_question_and_retries_a_failed_step(hub, browser_user):
    hub.admin.put("/task/swarm-policy", maxFailoverRetries=0)
    agent, task = hub.create_node(), hub.admin.submit_goal(strategy="pdri", subtasks=PLAN[:1])
    claim = agent.claim_task(f"{task}-part-01")
    agent.post("/a2a/work/ask", assignment_id=claim["assignment_id"], question="Which region?")
    browser_user.sign_in(hub)
    browser_user.open_path(f"/swarm/{task}")
    browser_user.expect_text("Which region?")
    browser_user.audit_page("question")
    browser_user.fill_field("Your answer", "Europe")
    browser_user.click_control("Send answer")
    browser_user.expect_toast("Answered")

    agent.post("/a2a/work/fail", assignment_id=agent.claim_task(claim["id"])["assignment_id"])
    browser_user.click_control("Retry")
    browser_user.fill_field("Anything to do differently?", "Use the cache")
    browser_user.click_control("Retry the steps")
    browser_user.expect_toast("Retrying")

    body = agent.claim_task(claim["id"])["body"]
    assert ("> Europe" in body, "> Use the cache" in body) == (True, True)
