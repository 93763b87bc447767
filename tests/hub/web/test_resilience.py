"""Browser tests for a killed hub, markup escaping and keyboard-only use."""

import contextlib
import os
import re
import subprocess

import httpx2
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

from covey.cli.commands.hub import admin as commands
from tests.hub.harness import run_hub
from tests.hub.web import seed_data
from tests.hub.web.fake_agents import GOAL, FakeAgents
from tests.hub.web.tunnel import open_tunnel
from tests.support.programs import COVEY_EXECUTABLE

MARKUP = """ "'></textarea></title><img src=x data-markup onerror=alert(1)>"""


@contextlib.contextmanager
def run_hub_process():
    """Run `covey hub serve` on the `hub` fixture's database. Yield its port and sign-in link."""
    with subprocess.Popen(
        [COVEY_EXECUTABLE, "hub", "serve", "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            link = next(line for line in server.stdout if line.startswith("Sign in at")).split()[-1]
            yield httpx2.URL(link).port, link
        finally:
            server.kill()


def test_tunnelled_page_catches_up_after_hub_is_killed(hub, browser_user, tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_CONFIG_DIR", os.fspath(tmp_path))
    monkeypatch.setenv("COVEY_HUB_DATABASE", hub.hub.settings.hub_database)
    monkeypatch.setenv("COVEY_HUB_EMBEDDINGS", "off")
    fake_agents = FakeAgents(hub)
    task = hub.admin.post("/task/swarm-submit", title=GOAL, amount=10, strategy="pdri")["task_id"]
    fake_agents.run_task("planner")
    with open_tunnel() as tunnel, browser_user.expect_console_errors("net::ERR_"):
        with run_hub_process() as (tunnel.target_port, link):
            browser_user.open_sign_in_link(link.replace(f"http://127.0.0.1:{tunnel.target_port}", tunnel.url))
            browser_user.open_path(f"/swarm/{task}")
            expect(browser_user.locate_element("#connection")).to_have_attribute("data-state", "live")
            browser_user.expect_text("1/8", "#status")
        browser_user.expect_text(re.compile("Reconnecting|Offline"), "#connection")
        browser_user.click_control("Cancel")
        browser_user.click_control("Cancel the task")
        browser_user.expect_text("The hub did not answer", "dialog[open]")
        browser_user.click_control("Go back")
        fake_agents.run_all_tasks("builder")
        # Switch to a hub process that has never served this browser.
        tunnel.target_port = httpx2.URL(hub.url).port
        expect(browser_user.locate_element("#connection")).to_have_attribute("data-state", "live")
        expect(browser_user.locate_element("#timeline li").filter(has_text="finished")).to_have_count(6)
        fake_agents.run_all_tasks()
        browser_user.click_control("Accept and pay 10 credits")
        browser_user.expect_text("Done", "#status")
        CliRunner().invoke(commands.hub_group, ["token", "--revoke"], catch_exceptions=False)
        hub.hub.notifier.publish_topics({task: 0})
        browser_user.expect_text("Sign in to Covey")
        browser_user.open_sign_in_link(
            CliRunner().invoke(commands.hub_group, ["link", "--url", tunnel.url]).output.strip()
        )
        browser_user.page.close()


def test_start_of_a_hub_ends_only_the_sessions_of_loopback_origins(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("COVEY_CONFIG_DIR", os.fspath(tmp_path))
    monkeypatch.setenv("COVEY_HUB_DATABASE", hub.hub.settings.hub_database)
    monkeypatch.setenv("COVEY_HUB_EMBEDDINGS", "off")
    keys = [
        hub.http.post("/sign-in", json={"secret": hub.admin.token}, headers={"origin": origin}).json()["key"]
        for origin in (hub.url, hub.url.replace("http:", "https:"))
    ]

    def list_signed_in():
        pages = [hub.http.get("/me", headers={"authorization": f"Bearer {key}"}).text for key in keys]
        return ["Sign out" in page for page in pages]

    assert list_signed_in() == [True, True]
    with run_hub_process():
        assert list_signed_in() == [False, True]


@pytest.mark.parametrize("screen", ["desktop"])
def test_markup_is_escaped_on_every_page(hub, browser_user):
    pages = seed_data.seed_hub(hub, MARKUP)
    downloads = [path for path in pages if path.endswith(("answer", "{submission_id}", "{artifact_id}"))]
    browser_user.sign_in(hub)
    for url in (url for path in pages if path not in downloads for url in pages[path]):
        browser_user.open_path(url)
        # "Live" implies that the page has also been re-rendered from the stream.
        expect(browser_user.locate_element("#connection")).to_have_text("Live")
        assert "<img src=x" in browser_user.locate_element("body").text_content(), url
        assert browser_user.locate_element("[data-markup], [onerror]").count() == 0, url
    browser_user.open_path(pages["/swarm/{task_id}"][0])
    browser_user.expect_text(f"load{MARKUP}.csv", "#files")
    with browser_user.page.expect_download() as download:
        browser_user.locate_element("#files a").click()
    assert download.value.path().read_text() == "day,jobs"
    with browser_user.page.expect_download() as download:
        browser_user.open_path(pages["/swarm/{task_id}/answer"][0])
    assert download.value.suggested_filename == "answer.md"


@pytest.mark.parametrize("screen", ["desktop"])
def test_server_on_another_port_receives_no_credential(hub, browser_user, tmp_path):
    browser_user.sign_in(hub)
    with run_hub(tmp_path / "other", "") as other_server:
        request_headers = browser_user.page.goto(f"{other_server.url}/sign-in").request.all_headers()
        assert browser_user.page.evaluate("localStorage.length") == 0
    assert not request_headers.keys() & {"cookie", "authorization"}
    browser_user.open_path("/me")
    browser_user.expect_text("Sign out")


@pytest.mark.parametrize("screen", ["desktop"])
def test_keyboard_navigation_works_and_live_updates_preserve_input(hub, browser_user):
    browser_user.sign_in(hub)
    browser_user.open_path("/bounties")
    keyboard = browser_user.page.keyboard
    # Activate the skip link, then the page's first button.
    for key in ("Tab", "Enter", "Tab", "Enter"):
        keyboard.press(key)
    keyboard.type("Typed ")
    hub.admin.create_bounty(1, "News")
    browser_user.expect_text("News")
    keyboard.type("by hand")
    keyboard.press("Enter")
    browser_user.expect_text("Typed by hand", "h1")
    browser_user.locate_field("Switch between light and dark").press("Enter")
    browser_user.page.reload()
    expect(browser_user.locate_element("main")).to_have_css("background-color", "rgb(19, 20, 23)")
