"""The pages over plain HTTP, on both databases."""

import json
import re

import pytest

from covey.hub.db.tables import runs
from covey.hub.identity.users import hash_secret
from covey.hub.web import sse
from covey.hub.web.routing import PAGE_SIZE, PAGES
from covey.web import markdown
from tests.hub.harness import ApiClient, build_envelope
from tests.hub.scripted_agents import STRATEGIES
from tests.hub.web import seed_data
from tests.hub.web.fake_agents import FakeAgents


def test_every_page_renders_for_owner_and_leaks_nothing_to_others(hub_server):
    pages = seed_data.seed_hub(hub_server, " Topsecret")
    assert {*pages, "/", "/sign-in"} == set(PAGES)
    with (
        seed_data.create_page_client(hub_server) as owner,
        seed_data.create_page_client(hub_server) as outsider,
        seed_data.create_page_client(hub_server) as anonymous_client,
    ):
        seed_data.sign_in(owner, seed_data.create_sign_in_link(hub_server))
        seed_data.sign_in(outsider, hub_server.create_user().token)
        for path, url in ((name, page_url) for name in pages for page_url in pages[name]):
            page = owner.get(url)
            assert page.status_code == 200, url
            if "attachment" not in page.headers.get("content-disposition", ""):
                assert "Topsecret" in page.text, url
                assert "default-src 'none'" in page.headers["content-security-policy"]
                assert "unsafe" not in page.headers["content-security-policy"]
                assert not re.search(r' (href|src|action)="(?![/?#])', page.text), url
            assert "Sign in to Covey" in anonymous_client.get(url).text, url
            outsider_response = outsider.get(url)
            assert outsider_response.status_code in (200, 403, 404), url
            # Agent names are visible hub-wide, and a claim code itself authorizes its page.
            leak_pattern = r"(queue|service|Platform|Rescue)\.? Topsecret" if "agent" in path else "Topsecret"
            assert not re.search(leak_pattern, outsider_response.text), url


def test_invalid_urls_return_error_page(hub_server):
    with seed_data.create_page_client(hub_server) as browser:
        seed_data.sign_in(browser, hub_server.admin.token)
        for path in PAGES:
            if "{" in path:
                assert browser.get(re.sub(r"{\w+}", "%00%F0%9F%90%A6", path)).status_code == 404, path
            for value in ("\0²", "9" * 30):
                names = ("q", "kind", "show", "before", "limit", "task", "claim_code")
                assert browser.get(path, params=dict.fromkeys(names, value)).status_code < 500, path
        assert "There is no such page" in browser.get("/nowhere").text


def test_pagination_returns_every_row(hub_server):
    posted_ids = [hub_server.admin.create_bounty(0, f"Number {n}") for n in range(PAGE_SIZE + 3)]
    hub_server.hub.run_transaction(lambda tx: tx.connection.execute(runs.table.update().values(created_at=5)))
    with seed_data.create_page_client(hub_server) as browser:
        seed_data.sign_in(browser, hub_server.admin.token)
        for path in ("/bounties", "/me/activity"):
            first = browser.get(path).text
            second = browser.get(
                path + re.search(r'href="(\?[^"]+)">Older', first)[1].replace("&amp;", "&")
            ).text
            assert sorted(re.findall(r'href="/bounties/(\w+)"', first + second)) == sorted(posted_ids)


def test_session_and_live_updates_are_shared_between_hub_processes(start_hub, monkeypatch):
    monkeypatch.setattr(sse, "POLL_INTERVAL_SECONDS", 0.1)
    first, second = start_hub(), start_hub()
    with seed_data.create_page_client(first) as browser:
        key = seed_data.sign_in(browser, seed_data.create_sign_in_link(second))
        with browser.stream("GET", "/bounties", headers={"accept": "text/event-stream"}) as stream:
            lines = stream.iter_lines()
            pages = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
            assert "No bounties here" in next(pages)
            ApiClient(second.http, key).create_bounty(1, "From elsewhere")
            # A render concurrent with the new bounty may show only part of the change.
            assert any("From elsewhere" in page for page in pages)
            browser.post("/web/sign-out")
            assert "event: moved" in lines
        assert ApiClient(second.http, key).post_expecting_error("/org", name="x") == (401, "signed_out")


def test_sign_in_link_is_single_use_and_sets_no_cookie(hub):
    link, expiring_link = seed_data.create_sign_in_link(hub), seed_data.create_sign_in_link(hub)
    with seed_data.create_page_client(hub) as browser:
        key = seed_data.sign_in(browser, link)
        assert hub.anonymous.post_expecting_error("/sign-in", secret=link) == (403, "sign_in_invalid")
        assert not browser.cookies
        # An earlier version sent this value as a cookie, so other servers may have received it.
        cookie = hash_secret(key)
        cookie_name = f"covey_{hash_secret(hub.url.removeprefix('http://'))[:8]}"
        assert "Sign in to Covey" in hub.http.get("/me", headers={"cookie": f"{cookie_name}={cookie}"}).text
        for secret in (cookie, expiring_link.partition("#")[2]):
            assert ApiClient(hub.http, secret).post_expecting_error("/org", name="x")[0] == 403
            assert (
                hub.anonymous.post_expecting_error(
                    "/a2a/hello", **build_envelope("hello", {"join_token": secret})
                )[0]
                == 403
            )
        assert hub.anonymous.post_expecting_error("/sign-in", secret=cookie)[0] == 403
        for path in ("/web/invite", "/web/link"):
            assert hub.create_node(hub.admin).post_expecting_error(path) == (403, "user_token_required")
        foreign_node_fields = {"node_id": hub.create_node().id, "enabled": True}
        assert ApiClient(hub.http, key).post_expecting_error(
            "/a2a/worker/register", **foreign_node_fields
        ) == (403, "not_owner")
        hub.hub.clock.offset_ms += 16 * 60_000
        assert hub.anonymous.post_expecting_error("/sign-in", secret=expiring_link) == (
            403,
            "sign_in_invalid",
        )
        assert "Sign in to Covey" not in browser.get("/me").text
        hub.hub.clock.offset_ms += 30 * 86_400_000
        assert "Sign in to Covey" in browser.get("/me").text


def test_foreign_origins_and_hosts_are_rejected(hub):
    with seed_data.create_page_client(hub) as browser:
        key = seed_data.sign_in(browser, hub.admin.token)
        for headers in (
            {"host": "other.example"},
            {"origin": "http://other.example"},
            {"origin": "http://127.0.0.1:1"},
            {"origin": "null"},
            {"sec-fetch-site": "same-site", "sec-fetch-dest": "iframe"},
            {"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"},
        ):
            options = {"headers": headers | {"authorization": f"Bearer {key}"}}
            assert browser.get("/me", **options).status_code == 403
            for path in ("/org", "/sign-in", "/web/invite", "/web/link", "/web/sign-out"):
                assert (
                    browser.post(path, json={"name": "x", "secret": hub.admin.token}, **options).status_code
                    == 403
                )
        followed_link = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
        assert "Sign out" in browser.get("/me", headers=followed_link).text


def test_open_registration_makes_only_profiles_public(start_hub):
    hub_server = start_hub(open_registration=True)
    node = hub_server.create_node(name="Quail")
    node.claim_task(hub_server.admin.create_bounty(1, "Topsecret"))
    with seed_data.create_page_client(hub_server) as anonymous_client:
        for path in ("/agents", f"/agent/{node.id}"):
            assert "Quail" in (page := anonymous_client.get(path).text)
            assert "Topsecret" not in page
        assert "Sign in to Covey" in anonymous_client.get("/bounties").text


def test_long_result_with_lone_surrogate_is_truncated_and_downloadable(hub):
    task, node, long_text = (
        hub.admin.create_bounty(),
        hub.create_node(),
        "word " * markdown.MAX_RENDERED_CHARACTERS,
    )
    node.claim_task(task)
    node.request_json(
        "POST", "/task/complete", content=json.dumps({"task_id": task, "result": f"\ud83d{long_text}END"})
    )
    with seed_data.create_page_client(hub) as browser:
        seed_data.sign_in(browser, hub.admin.token)
        page = browser.get(f"/swarm/{task}").text
        assert "Download all of it" in page
        assert "END" not in page
        assert browser.get(f"/swarm/{task}/answer").text == f"?{long_text}END"


@pytest.mark.parametrize(
    ("result", "html"),
    [
        ("<b>x</b>", "<p>&lt;b&gt;x&lt;/b&gt;</p>"),
        ("[x](javascript:alert(1))", "<p>[x](javascript:alert(1))</p>"),
        ("![x](/a)", '<p>!<a href="/a" rel="noopener noreferrer nofollow" target="_blank">x</a></p>'),
        ("__init__.py, **x**", "<p>__init__.py, <strong>x</strong></p>"),
        ("# x", "<h3>x</h3>"),
        (["<b>"], "<pre><code>[\n  &#34;&lt;b&gt;&#34;\n]</code></pre>"),
    ],
)
def test_markdown_rendering_is_sanitized(result, html):
    assert markdown.render_result(result).strip() == html


def test_public_run_shows_an_outsider_its_steps_and_no_result(hub):
    agents = FakeAgents(hub)
    task_ids = [hub.admin.submit_goal(strategy=strategy) for strategy in STRATEGIES]
    agents.run_all_tasks()
    with seed_data.create_page_client(hub) as browser:
        seed_data.sign_in(browser, hub.create_user().token)
        for task_id in task_ids:
            page = browser.get(f"/bounties/{task_id}").raise_for_status().text
            step_urls = re.findall(r'href="(/swarm/steps/[^"]+)"', page)
            assert step_urls
            for html in (page, *(browser.get(url).raise_for_status().text for url in step_urls)):
                assert not re.search("same transaction|Keep one repository|Split by team|Sound", html)


def test_deeply_nested_result_is_rendered(hub):
    node, task = hub.create_node(), hub.admin.submit_goal(strategy="pdri")
    node.solve_task(
        f"{task}-plan", f'{{"subtasks": [{{"title": "One", "body": ""}}], "x": {"[" * 120}{"]" * 120}}}'
    )
    with seed_data.create_page_client(hub) as browser:
        seed_data.sign_in(browser, hub.admin.token)
        assert "Subtasks" in browser.get(f"/swarm/steps/{task}-plan").text
