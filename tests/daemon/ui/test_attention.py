"""Resolving each kind of item on the Needs you page, with real workers, a peer and a hub."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from playwright.sync_api import expect

from covey.operations import table
from covey.operations.delivery import SuspendTask
from covey.operations.supervision import RequestPermission
from covey.operations.usage import RecordUsage
from covey.protocol.usage import AttemptRecord, Usage
from tests.daemon.ui.node_user import NodeUser
from tests.hub.web.browser_user import SCREENS
from tests.hub_connector.harness import HUB_SETTINGS, run_fake_agents
from tests.hub_connector.test_work_list import plan_goal
from tests.support.acp import add_acp_task, start_acp_worker
from tests.support.workers import wait_for_log


def click_in_card(user, text, button_name):
    card = user.locate_element("article").filter(has_text=text)
    card.get_by_role("button", name=button_name, exact=True).click()


def test_user_on_another_machine_decides_a_workers_requests(project, user, machine):
    # Pairing restarts the node that the page shows.
    user.page.goto("about:blank")
    desktop = machine("desktop")
    desktop.pair_with(project.machine)
    user.sign_in(desktop)
    script = """
        commands = ("make a", "make b\\u202e", "make c", "make c", "make d")
        if run == 1:
            (scratch / "decisions").write_text(str([ask_permission(command) for command in commands]))
            wait_for_cancel()
        else:
            send_outcome(prompt)
    """
    add_acp_task(project, "t", script)
    worker = start_acp_worker(project, "--until-empty", "--worktree", "--as", "builder")
    user.expect_text("make a")
    user.click_sidebar_link("Agents and machines")
    user.expect_text("Waiting for permission to run `make a`", "section:has-text('Connected')")
    user.audit_page("node-agents-peer")
    user.page.keyboard.press("1")
    click_in_card(user, "make a", "Allow once")
    click_in_card(user, r"make b\u202e", "Deny")
    click_in_card(user, "make c", "Always allow")
    user.expect_text("make d")
    user.fill_field("Or say what to do instead", "Use the script")
    user.click_control("Send")
    wait_for_log(worker)
    assert (project.scratch / "decisions").read_text() == "[True, False, True, True, False]"
    assert "Use the script" in project.get_task("t").result
    user.expect_text("Nothing needs you")
    user.page.close()


def test_decision_on_a_stale_page_does_not_apply_to_the_next_request(project, user):
    project.add_task("t", "")
    with project.machine.open_client("builder", attach=True, is_worker=True) as agent:
        agent.call(table.NextTask())
        agent.call(RequestPermission(task_id="t", digest="0" * 16, description="run `ls`"))
        user.expect_text("run `ls`")
        # The page closes its stream on this event.
        user.page.evaluate("dispatchEvent(new Event('pagehide'))")
        agent.call(RequestPermission(task_id="t", digest="0" * 16, description="run `ls`", close=True))
        agent.call(request := RequestPermission(task_id="t", digest="1" * 16, description="run `rm`"))
        with user.expect_console_errors("400"):
            user.click_control("Allow once")
            user.expect_text("has changed, since the page showed it")
        assert agent.call(request).choice is None


def test_failures_budgets_and_stuck_tasks_are_resolved_in_place(project, user):
    for task_id in ("again", "hopeless", "costly", "unclear", "dropped"):
        project.add_task(task_id, "")
    project.run_covey("task", "edit", "costly", "--max-cost", "1")
    project.add_task("stranded", "", deps="dropped")
    with project.machine.open_client("builder", attach=True, is_worker=True) as agent:
        for task_id in ("again", "hopeless", "costly", "unclear"):
            agent.call(table.ClaimTask(task_id=task_id))
        for task_id in ("again", "hopeless"):
            agent.call(table.FailTask(task_id=task_id, reason="No disk", requeue=False))
        agent.call(SuspendTask(task_id="costly", question="It has used $1 of $1", is_over_budget=True))
        agent.call(SuspendTask(task_id="unclear", question="What?"))
    project.run_covey("task", "cancel", "dropped")
    user.expect_text("Needs you (5)", "h1")
    user.audit_page("node-attention-kinds")

    user.fill_field("Feedback", "Free some space")
    click_in_card(user, "Do again", "Retry")
    click_in_card(user, "Do hopeless", "Dismiss")
    user.locate_element("article input[type=number]").fill("2.5")
    user.click_control("Raise the limit")
    click_in_card(user, "Do unclear", "Cancel…")
    user.click_dialog_control("Cancel the task")
    click_in_card(user, "Do stranded", "Edit the task")
    user.wait_for_dialog()
    user.fill_field("After", "")
    user.click_dialog_control("Save")
    user.expect_text("0 running, 3 to do")

    assert "Free some space" in project.run_covey("task", "show", "again-retry")
    assert project.get_task("costly").budget.max_cost_usd == 2.5
    assert [project.get_task(each).status for each in ("hopeless", "unclear")] == ["failed", "cancelled"]


def test_budget_card_follows_the_limit_that_is_still_exceeded(project, user):
    project.run_covey("task", "add", "--id", "t", "--max-cost", "1", "--max-tokens", "100", "Do it")
    with project.machine.open_client("builder", attach=True, is_worker=True) as agent:
        agent.call(table.ClaimTask(task_id="t"))
        record = AttemptRecord(started_at=1, agent="claude", days={"2027-01-01": Usage(140, 10, 2)})
        agent.call(RecordUsage(task_id="t", attempt_id="0" * 16, record=record))
        agent.call(SuspendTask(task_id="t", question="It has used $2 of $1", is_over_budget=True))
    # A limit that is already used up would leave the task waiting, and 0 would remove the limit.
    for amount in ("0", "0.5", "2"):
        user.fill_field("New limit in dollars", amount)
        expect(user.locate_element("article input:invalid")).to_have_count(1)
    user.fill_field("New limit in dollars", "5")
    user.click_control("Raise the limit")

    user.expect_text("It has used 150 of 100 tokens.")
    expect(user.page.get_by_label("New limit in tokens")).to_have_value("")
    expect(user.page.get_by_label("New limit in tokens")).to_have_attribute("min", "151")
    assert project.get_task("t").question.endswith("covey task edit t --max-tokens N")


def test_question_is_rendered_as_markdown(project, user):
    project.add_task("t", "")
    with project.machine.open_client("builder", attach=True, is_worker=True) as agent:
        agent.call(table.ClaimTask(task_id="t"))
        agent.call(SuspendTask(task_id="t", question="Which unit?\n\n1. `metric`\n2. <b>imperial</b>"))
    expect(user.page.locator("article ol li")).to_have_text(["metric", "<b>imperial</b>"])


def test_hub_run_is_decided_in_place_and_one_navigation_joins_both_sites(machine, browser):
    host = machine("host", **HUB_SETTINGS)
    host.run_command("up", "--hub", "--work")
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(browser.new_context(**SCREENS["desktop"], reduced_motion="reduce"))
        user = NodeUser(context.new_page(), "desktop")
        user.sign_in(host)
        # Playwright's event loop is running on this thread.
        stack.enter_context(ThreadPoolExecutor()).submit(plan_goal, host).result()
        user.expect_text("2. Porto Go by train")
        user.audit_page("node-plan")
        user.click_control("Confirm the plan")
        user.expect_text("Nothing needs you")

        host.run_command("task", "add", "Pack", "--id", "pack", "--needs", "hands")
        user.open_path("/board")
        for title in ("Lisbon", "Porto", "Pack"):
            user.expect_text(title, "#lane-todo")
        user.audit_page("node-board-hub")
        user.open_path("/board/graph")
        user.expect_text("Lisbon", "#graph")
        user.audit_page("node-graph-hub")

        user.click_control("Swarm", "link")
        user.expect_text("What should the swarm do?")
        user.audit_page("node-links-on-hub")
        user.click_sidebar_link("Memory")
        user.click_sidebar_link("Needs you")
        assert user.page.url == f"{user.origin}/"

        stack.enter_context(run_fake_agents(host, ["bob", "cy"]))
        user.expect_text("Answer ready")
        user.audit_page("node-answer")
        first_id = user.locate_element("article").get_attribute("id")
        user.fill_field("What should change", "Shorter")
        user.click_control("Send back")
        expect(user.locate_element("article")).not_to_have_attribute("id", first_id)
        user.click_control("Accept the answer")
        user.expect_text("Nothing needs you")
        user.open_path("/board")
        user.expect_text("Trip", "#lane-finished")
        assert user.errors == []
