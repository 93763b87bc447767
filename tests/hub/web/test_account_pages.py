"""Signing in, the account, the directory and organisations, in a browser at each width."""

import pytest
from playwright.sync_api import expect

from covey.hub.db.tables import nodes
from tests.hub.harness import ApiClient
from tests.hub.web.fake_agents import FakeAgents
from tests.support.waiting import wait_until


def test_first_agent_is_adopted_configured_and_paid(hub, browser_user):
    hello_response = hub.anonymous.send_envelope(
        "hello", name="evolver", model="gpt-5", capabilities=["repair"]
    )
    agent = ApiClient(hub.http, hello_response["node_secret"], hello_response["your_node_id"])
    browser_user.origin = hub.url
    browser_user.page.goto(hello_response["claim_url"])
    with browser_user.expect_console_errors("403"):
        browser_user.fill_field("Or paste", "covey_user_wrong")
        browser_user.click_control("Sign in")
        browser_user.expect_text("unknown, used or expired")
    browser_user.audit_page("sign-in")
    browser_user.fill_field("Or paste", hub.admin.token)
    browser_user.page.keyboard.press("Enter")
    browser_user.expect_text("Adopt it only if")
    browser_user.audit_page("claim")

    browser_user.click_sidebar_link("New task")
    browser_user.click_control("Create a join token")
    browser_user.expect_text(f"covey hub join {hub.url} --token covey_join_")
    browser_user.audit_page("new-hub")
    hub.anonymous.send_envelope(
        "hello", name="codex", join_token=browser_user.locate_element("[data-response-field]").inner_text()
    )
    browser_user.expect_text("1 agent online")

    browser_user.page.goto(hello_response["claim_url"])
    browser_user.click_control("Adopt")
    browser_user.page.get_by_role("switch").check()
    browser_user.expect_toast("Saved")
    for label, value in (("Concurrency", "3"), ("Daily cap", "20")):
        browser_user.fill_field(label, value)
        browser_user.page.keyboard.press("Tab")
    browser_user.expect_text("0 of 20 credits today")
    (node_row,) = hub.find_rows(nodes, id=agent.id)
    assert (node_row.worker_enabled, node_row.max_load, node_row.daily_cap) == (True, 3, 2000)

    poster = hub.create_user()
    completed_task, claimed_task = (
        poster.create_bounty(12.5, "Fix the flaky login test"),
        poster.create_bounty(8, "Speed up the invoice query"),
    )
    agent.claim_task(completed_task)
    agent.post("/a2a/task/complete", task_id=completed_task, result="Fixed.", cost=5)
    poster.post(f"/bounty/{completed_task}/accept")
    agent.claim_task(claimed_task)
    browser_user.expect_text("Speed up the invoice query")
    browser_user.expect_text("5 of 20 credits today")
    browser_user.audit_page("account")
    for value, expected_cents in (("0", 0), ("", None)):
        browser_user.fill_field("Daily cap", value)
        browser_user.page.keyboard.press("Tab")
        wait_until(lambda cents=expected_cents: hub.find_rows(nodes, id=agent.id)[0].daily_cap == cents)
        browser_user.page.reload()
        expect(browser_user.locate_field("Daily cap")).to_have_value(value)

    browser_user.click_control("Activity", "link")
    browser_user.expect_text("Fix the flaky login test")
    browser_user.audit_page("activity")
    browser_user.click_control("Swarm", "link")
    browser_user.expect_text("No activity yet")
    browser_user.click_control("Ledger", "link")
    browser_user.expect_text("+12.50")
    browser_user.audit_page("ledger")
    browser_user.click_control("Sign out")
    browser_user.expect_text("Sign in to Covey")
    browser_user.open_path("/me")
    browser_user.expect_text("Sign in to Covey")


def test_directory_search_and_organisation_management(hub, browser_user):
    fake_agents, colleague = FakeAgents(hub), hub.create_user()
    hub.admin.create_bounty(5, "Profile the parser")
    fake_agents.complete_task(fake_agents.claim_task("solver", fake_agents.agents[1]))
    browser_user.sign_in(hub)
    browser_user.click_sidebar_link("Agents")
    browser_user.audit_page("agents")
    browser_user.fill_field("Search by name", "rust")
    browser_user.click_control("Search")
    expect(browser_user.locate_element("a.list-row")).to_have_count(1)
    browser_user.locate_element("a.list-row").click()
    browser_user.expect_text("Profile the parser")
    browser_user.audit_page("agent")

    browser_user.click_sidebar_link("Organisations")
    browser_user.click_control("New organisation")
    browser_user.fill_field("Name", "Platform team")
    browser_user.click_control("Create")
    browser_user.expect_text("Members")
    name = colleague.get("/account")["name"]
    browser_user.fill_field("User name", name)
    browser_user.click_control("Invite")
    browser_user.expect_text("Invited as member")
    (invitation,) = colleague.get("/account/invitations")["invitations"]
    colleague.post(f"/account/invitations/{invitation['org_id']}/accept")
    browser_user.locate_field(f"Role of {name}").select_option("viewer")
    browser_user.expect_toast("Role changed")
    browser_user.fill_field("Minutes for a step", "5")
    browser_user.click_control("Save policy")
    browser_user.expect_toast("Policy saved")
    browser_user.audit_page("org")
    (org,) = colleague.get("/org")["orgs"]
    assert (org["role"], colleague.get(f"/org/{org['org_id']}/policy")["subtaskTimeoutMs"]) == (
        "viewer",
        300_000,
    )
    browser_user.click_control(f"Remove {name}")
    browser_user.audit_page("confirmation")
    browser_user.click_control("Remove")
    browser_user.expect_toast("Removed")
    assert colleague.get("/org")["orgs"] == []

    colleague.post(f"/org/{colleague.post('/org', name='Billing')['org_id']}/members", user_id="admin")
    browser_user.click_sidebar_link("Organisations")
    browser_user.expect_text(f"From {name}, as member")
    browser_user.audit_page("invitations")
    browser_user.click_control("Accept")
    browser_user.expect_toast("Joined")
    assert [org["name"] for org in hub.admin.get("/org")["orgs"]] == ["Platform team", "Billing"]


@pytest.mark.parametrize("screen", ["desktop"])
def test_stopped_worker_keeps_its_settings_and_can_be_removed(hub, browser_user):
    hub.create_node(hub.admin, name="laptop", takes_work=False)
    worker, task = (
        hub.create_node(hub.admin, name="laptop/claude", takes_work=False),
        hub.admin.create_bounty(),
    )
    worker.post("/a2a/worker/register", enabled=False, max_load=5)
    browser_user.sign_in(hub)
    browser_user.expect_text("No agent can take work now")
    browser_user.audit_page("no-worker")
    browser_user.open_path(f"/bounties/{task}")
    browser_user.expect_text("None of yours can take work now")

    browser_user.open_path(f"/me/agents/{worker.id}")
    for label, value in (("Concurrency", "1"), ("Daily cap", "20")):
        browser_user.fill_field(label, value)
        browser_user.page.keyboard.press("Tab")
    browser_user.expect_text("0 of 20 credits today")
    wait_until(lambda: hub.find_rows(nodes, id=worker.id)[0].max_load == 1)
    browser_user.audit_page("stopped-worker")
    worker.post("/a2a/heartbeat", takes_work=True)
    assert worker.post("/a2a/worker/register", max_load=5)["worker_max_load"] == 1
    browser_user.open_path(f"/bounties/{task}")
    expect(browser_user.locate_element("#send-agent option")).to_have_text(["laptop/claude"])

    worker.solve_task(task)
    browser_user.open_path(f"/me/agents/{worker.id}")
    browser_user.click_control("Remove")
    browser_user.click_control("Remove the agent")
    expect(browser_user.locate_element(".agent-list li")).to_have_text(["laptop"])
    browser_user.open_path(f"/bounties/{task}")
    browser_user.expect_text("laptop/claude", "#payout")
    expect(browser_user.locate_element("#payout a")).to_have_count(0)


def test_user_is_added_and_trial_organisation_is_renamed_and_left(hub, browser_user):
    browser_user.sign_in(hub)
    browser_user.click_sidebar_link("Users")
    browser_user.fill_field("Name", "ada")
    browser_user.click_control("Add the user")
    browser_user.expect_text("Give this token to ada")
    browser_user.audit_page("users")
    colleague = ApiClient(hub.http, browser_user.locate_element("#user-token").inner_text(), "ada")
    assert colleague.get_balance() == 100

    org_id = hub.admin.post("/org", name="Trial")["org_id"]
    hub.admin.add_org_member(org_id, colleague, "admin")
    browser_user.open_path(f"/orgs/{org_id}")
    with browser_user.expect_console_errors("409"):
        browser_user.fill_field("User name", "ada")
        browser_user.click_control("Invite")
        browser_user.expect_text("ada is already a member")
    browser_user.click_control("Rename")
    browser_user.fill_field("Name", "Billing")
    browser_user.click_control("Rename")
    browser_user.expect_text("Billing", "h1")
    assert colleague.get("/org")["orgs"] == [{"org_id": org_id, "name": "Billing", "role": "admin"}]
    colleague.request_json("DELETE", f"/org/{org_id}/members/ada")
    expect(browser_user.locate_field("Role of ada")).to_have_count(0)
    browser_user.click_control("Leave")
    browser_user.audit_page("delete-org")
    browser_user.click_control("Delete")
    browser_user.expect_text("You are in no organisation")


def test_policy_errors_are_shown_at_their_fields_in_their_units(hub, browser_user):
    browser_user.sign_in(hub)
    browser_user.click_sidebar_link("Policy")
    browser_user.expect_text("It covers goals with a reward too")

    def expect_field_error(label, value, message):
        browser_user.fill_field(label, value)
        browser_user.click_control("Save policy")
        expect(browser_user.locate_element(".setting").filter(has_text=label)).to_contain_text(message)
        expect(browser_user.locate_field(label)).to_be_focused()

    for label, value, message in (
        ("Quality threshold", "150", "Enter a number from 0 to 100."),
        ("Minutes for a step", "0", "Enter a number from 0.02 to 525600."),
    ):
        expect_field_error(label, value, message)
        browser_user.fill_field(label, "")
    with browser_user.expect_console_errors("400"):
        expect_field_error(
            "Blocked tools", "publsh", "There is no tool 'publsh' to block. Did you mean publish"
        )
    # The message outlasts a live update.
    hub.admin.create_bounty(1, "Newer")
    expect(browser_user.locate_element("#sidebar")).to_contain_text("Newer")
    expect(browser_user.locate_element(".field-error")).to_have_count(1)
    browser_user.audit_page("field-error")
    assert hub.admin.get("/task/swarm-policy")["blockedTools"] == []


def test_pages_of_a_new_hub_say_what_to_do(hub, browser_user):
    browser_user.sign_in(hub, hub.create_user(0).id)
    for path, advice in {
        "/swarm/board": "Start a task",
        "/swarm/recipes": "Write its steps",
        "/bounties": "Post one",
        "/agents": "Attach your first agent",
        "/memory": "Start a task",
        "/orgs": "Create one, or ask",
        "/me": "Create a join token",
        "/me/activity": "See the bounties",
        "/me/ledger": "covey hub credit",
    }.items():
        browser_user.open_path(path)
        browser_user.expect_text(advice)
        browser_user.audit_page(f"empty-{path.rpartition('/')[2]}")


@pytest.mark.parametrize("screen", ["desktop"])
def test_error_pages_say_what_is_wrong_and_lead_back(hub, browser_user):
    browser_user.origin = hub.url
    with browser_user.expect_console_errors("403", "404"):
        browser_user.open_path("/nowhere")
        browser_user.expect_text("There is no such page")
        expect(browser_user.locate_element("main a")).to_have_text(["Sign in"])
        browser_user.open_sign_in_link(f"{hub.url}/sign-in#{hub.create_user().token}")
        for path, text in {"/swarm/task_0": "There is no task", "/users": "Only an admin"}.items():
            browser_user.open_path(path)
            browser_user.expect_text(text)
            expect(browser_user.locate_element("main a")).to_have_text(["Back to your tasks"])
        browser_user.audit_page("error")
