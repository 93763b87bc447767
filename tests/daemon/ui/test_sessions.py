"""Signing in to a node's pages, their request protections, and a restart of the node."""

import contextlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import quote

import httpx2
import pytest

from covey.daemon.ui.loopback import bind_loopback_addresses
from covey.web.sse import MOVED_EVENT
from tests.daemon.ui.node_user import create_link, open_http_client
from tests.support.projects import write_executable
from tests.support.waiting import wait_until


def ask_question(project, task_id="t"):
    project.add_task(task_id, 'echo "Which port?"; echo "COVEY_OUTCOME: needs_input"')
    project.run_worker()


@contextlib.contextmanager
def run_other_server(port):
    """Serve a page on `port`, and the event that reloads one. Yield each request's Accept header."""
    accept_headers = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            accept_headers.append(self.headers["accept"])
            is_stream = self.headers["accept"] == "text/event-stream"
            self.send_response(200)
            self.send_header("content-type", "text/event-stream" if is_stream else "text/html")
            self.end_headers()
            self.wfile.write(MOVED_EVENT if is_stream else b"<main>Another program</main>")

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield accept_headers
        finally:
            server.shutdown()


def test_open_page_keeps_its_session_and_input_across_a_restart(project, user):
    ask_question(project)
    user.open_path("/")
    user.wait_until_live()
    user.locate_element("main textarea").fill("8080")
    with user.expect_console_errors("net::ERR_"):
        project.machine.kill_node()
        user.expect_text(re.compile("Reconnecting|Offline"), "#connection")
        user.click_control("Answer")
        user.expect_text("The node did not answer. Run covey up")
        with run_other_server(httpx2.URL(user.origin).port) as accept_headers:
            wait_until(lambda: len(accept_headers) >= 2)
        assert set(accept_headers) == {"text/event-stream"}
        project.machine.start_node()
        user.wait_for_new_origin()

    user.click_control("New task")
    user.wait_for_dialog()
    user.fill_field("Title", "Typed before the restart")
    user.fill_field("For other tasks", "typed")
    user.locate_field("Priority").select_option("9")
    user.restart_node(project.machine)
    user.click_dialog_control("Add the task")
    user.click_control("Answer")
    user.expect_text("Nothing needs you")
    assert project.get_task("t").answers[0].answer == "8080"
    assert project.get_task("typed").priority == 9
    session_id = user.page.evaluate("localStorage['covey-key']").partition(".")[0]
    assert session_id in (project.machine.path / "ui.json").read_text()
    user.page.goto("about:blank")
    project.machine.stop_node()
    assert "Traceback" not in (project.machine.path / "node.log").read_text()

    # If another program has the port, the sessions end, and `covey ui` chooses another.
    port = httpx2.URL(user.origin).port
    with socket.create_server(("127.0.0.1", port)):
        assert httpx2.URL(create_link(project.machine)).port != port
    assert session_id not in (project.machine.path / "ui.json").read_text()


def test_program_that_serves_a_reload_gets_nothing_that_a_later_node_accepts(project, user):
    ask_question(project)
    user.wait_until_live()
    old_origin, other_tab = user.origin, user.page.context.new_page()
    other_tab.goto(old_origin)
    other_tab.locator("#connection[data-state=live]").wait_for()
    with user.expect_console_errors("net::ERR_"):
        project.machine.kill_node()
        user.expect_text(re.compile("Reconnecting|Offline"), "#connection")
        with run_other_server(httpx2.URL(old_origin).port):
            other_tab.reload()
            assert other_tab.inner_text("main") == "Another program"
        project.machine.start_node()
        user.wait_for_new_origin()
    user.expect_text("Which port?")

    # This is all that the other program's page can read, even now that the first tab has its session again.
    storage = other_tab.evaluate(
        "async () => [{...localStorage}, {...sessionStorage}, await indexedDB.databases(), document.cookie]"
    )
    old_key = storage[0].pop("covey-key")
    assert storage == [{}, {}, [], ""]
    for origin, expected_status in ((old_origin, 204), (user.origin, 401)):
        with open_http_client(origin, old_key) as http:
            response = http.post("/drafts", json={"task_id": "t"}, headers={"covey-nonce": "1"})
        assert (response.status_code, "covey-secret" in response.headers) == (expected_status, False)
    other_tab.goto(f"{user.origin}/board#resume={quote(json.dumps({'key': old_key, 'values': []}))}")
    other_tab.locator("#connection[data-state=live]").wait_for()
    assert other_tab.evaluate("localStorage['covey-key']") != old_key

    # A bookmark leads to the current origin.
    other_tab.goto(f"{old_origin}/board/list?lane=attention")
    assert other_tab.url == f"{user.origin}/board/list?lane=attention"


def test_port_is_bound_on_both_loopback_addresses():
    listeners = bind_loopback_addresses(0)
    addresses = [listener.getsockname()[:2] for listener in listeners]
    listeners[0].close()
    if len(listeners) == 1:
        pytest.skip("The system has no IPv6 loopback")
    with listeners[1], pytest.raises(OSError, match="::1"):
        bind_loopback_addresses(addresses[0][1])
    assert addresses == [("127.0.0.1", addresses[0][1]), ("::1", addresses[0][1])]


def test_only_a_signed_in_browser_on_the_same_origin_is_served(project, user):
    ask_question(project)
    url, answer = "/operations/answer_task", {"task_id": "t", "answer": "80"}
    key = user.page.evaluate("localStorage['covey-key']")
    assert user.page.context.cookies() == []
    with open_http_client(user.origin) as http:
        signed_out = http.get("/")
        assert "Sign in to Covey" in signed_out.text
        assert "default-src 'none'" in signed_out.headers["content-security-policy"]
        assert http.post(url, json=answer).status_code == 401
    with open_http_client(user.origin, key) as http:
        for foreign in (
            {"origin": "http://127.0.0.1:1"},
            {"host": "example.invalid"},
            {"sec-fetch-site": "same-site"},
        ):
            assert http.post(url, json=answer, headers=foreign).status_code == 403
        assert http.post("/operations/stop", json={}).status_code == 404
        assert http.post(url, content="[").status_code == 400
    assert project.get_task("t").question

    # `covey ui` passes its link to the browser, and that link works once.
    write_executable(launcher := project.scratch / "browser", '#!/bin/sh\necho "$1" > "$SCRATCH/link"\n')
    project.machine.env["BROWSER"] = str(launcher)
    link = project.run_covey("ui")
    assert (project.scratch / "link").read_text() == link
    user.page.goto(link)
    user.expect_text("Which port?")
    user_key = user.page.evaluate("localStorage['covey-key']")
    user.click_control("Sign out")
    user.expect_text("Sign in to Covey")
    user.audit_page("node-sign-in")
    with open_http_client(user.origin, user_key) as http:
        assert http.post(url, json=answer).status_code == 401
    with user.expect_console_errors("403"):
        user.page.goto(link)
        user.expect_text("That link is unknown, used or expired. Run covey ui")


def test_agent_of_a_worker_gets_no_link(project):
    project.add_task("t", f'env -u COVEY_WORKER "{project.covey_executable}" ui --no-browser 2>&1 || true')
    project.run_worker()
    assert "Only a user can open the pages" in project.get_task("t").result
