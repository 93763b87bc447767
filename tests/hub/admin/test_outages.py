import contextlib
import json
import signal
import subprocess

import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from covey.errors import CoveyError
from tests.hub.harness import ApiClient, run_hub
from tests.hub.postgres import run_postgres
from tests.hub.services import HubProcess
from tests.support.waiting import wait_until


def get_readiness(hub_server):
    response = hub_server.http.get("/ready")
    return response.status_code, response.json()["status"]


def scrape_metrics(client):
    text = client.request("GET", "/metrics").raise_for_status().text
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }


def test_metrics_require_operator_and_omit_paths(start_sqlite_hub):
    hub_server = start_sqlite_hub(hub_metrics_token="scraper")
    task, scraper = hub_server.admin.create_bounty(), ApiClient(hub_server.http, "scraper")
    hub_server.admin.get_task(task)
    hub_server.anonymous.post_expecting_error("/bounty/create")
    samples = scrape_metrics(scraper)
    assert samples["covey_requests_total", "bounty_create", "200"] == 1
    assert samples["covey_requests_total", "bounty_create", "401"] == 1
    assert samples["covey_request_seconds_count", "task_detail"] == samples["covey_up", "database"] == 1
    assert task not in str(scrape_metrics(hub_server.admin))
    outsiders = (hub_server.anonymous, hub_server.create_user(), hub_server.create_node(hub_server.admin))
    assert [client.request("GET", "/metrics").status_code for client in outsiders] == [401, 403, 403]
    assert scraper.request("GET", "/account").status_code == 403


@pytest.mark.usefixtures("postgres_url")
def test_hub_recovers_from_postgresql_crash(tmp_path):
    with (
        run_postgres() as server,
        run_hub(tmp_path, server.url.format("postgres"), hub_metrics_token="scraper") as hub_server,
    ):
        task, node = hub_server.admin.create_bounty(), hub_server.create_node()
        wait_until(lambda: get_readiness(hub_server) == (200, "ready"))
        bearer = {"authorization": f"Bearer {hub_server.admin.token}"}
        with hub_server.http.stream("GET", f"/events/swarm/{task}", headers=bearer) as stream:
            sequence_numbers = (
                json.loads(line[6:])["seq"] for line in stream.iter_lines() if line.startswith("data: ")
            )
            assert next(sequence_numbers) == 1
            server.stop()
            assert node.post_expecting_error("/task/claim", task_id=task) == (503, "database_unavailable")
            assert hub_server.anonymous.post_expecting_error("/sign-in", secret="x") == (
                503,
                "database_unavailable",
            )
            assert (
                hub_server.http.get(
                    "/bounties", headers={"authorization": "Bearer covey_browser_0"}
                ).status_code
                == 503
            )
            assert (hub_server.anonymous.get("/health"), get_readiness(hub_server)) == (
                {"status": "ok"},
                (503, "unavailable"),
            )
            assert scrape_metrics(ApiClient(hub_server.http, "scraper"))["covey_up", "database"] == 0
            server.start()
            wait_until(lambda: get_readiness(hub_server) == (200, "ready"))
            wait_until(lambda: node.request("POST", "/task/claim", json={"task_id": task}).is_success)
            assert next(sequence_numbers) == 2
        hub_server.check_ledger()


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [({"redis_url": "localhost"}, "redis://HOST"), ({"hub_files": "ftp://x"}, "s3://")],
)
def test_invalid_service_url_reports_expected_format(start_sqlite_hub, settings, expected_message):
    with pytest.raises(CoveyError, match=expected_message):
        start_sqlite_hub(**settings)


@pytest.mark.posix
def test_stopping_hub_fails_readiness_and_drains_requests(tmp_path):
    with (
        HubProcess(tmp_path, hub_drain_seconds=1, hub_log_level="debug") as hub,
        contextlib.ExitStack() as stack,
    ):
        http = stack.enter_context(httpx2.Client(base_url=hub.url, verify=False, trust_env=False, timeout=20))
        link = next(line for line in hub.log.read_text().splitlines() if line.startswith("Sign in at"))
        admin = ApiClient(http, http.post("/sign-in", json={"secret": link}).json()["key"])
        task = admin.create_bounty()
        bearer = {"authorization": f"Bearer {admin.token}"}
        stream = stack.enter_context(http.stream("GET", f"/events/swarm/{task}", headers=bearer))
        hub.process.send_signal(signal.SIGTERM)
        wait_until(lambda: http.get("/ready").json()["status"] == "stopping")
        assert admin.get_task(task)["status"] == "open"
        # A truncated stream would raise.
        assert b"id: 1" in stream.read()
        with contextlib.suppress(subprocess.TimeoutExpired):
            hub.process.wait(20)
        assert hub.process.returncode == 0
    (entry,) = (entry for entry in hub.read_log_entries() if entry.get("route") == "bounty_create")
    assert (entry["level"], entry["action"], entry["status"]) == ("debug", "request", 200)
    assert not [entry for entry in hub.read_log_entries() if entry["level"] == "error"]
