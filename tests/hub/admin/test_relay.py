"""Two hubs on one database. Every timeout is much shorter than the keep-alive, so only a notification ends a
wait.
"""

import contextlib
import functools
import json
import signal

import pytest

from covey.hub.admin import relay
from covey.hub.web import sse
from tests.hub.harness import ApiClient, run_hub
from tests.hub.services import Redis
from tests.hub.web.seed_data import sign_in
from tests.support.waiting import wait_until

pytestmark = pytest.mark.parametrize("database", ["postgresql"], indirect=True)


@pytest.fixture(autouse=True)
def short_heartbeat(monkeypatch):
    monkeypatch.setattr(relay, "HEARTBEAT_SECONDS", 0.2)


def start_two_hubs(start_hub, **settings):
    hub_servers = start_hub(**settings), start_hub(**settings)
    wait_until(lambda: all(hub_server.hub.notifier.is_shared for hub_server in hub_servers))
    return hub_servers


def get_checks(hub_server):
    return hub_server.http.get("/ready").json()["checks"]


@contextlib.contextmanager
def open_message_stream(hub_server, node):
    bearer = {"authorization": f"Bearer {node.token}"}
    with hub_server.http.stream("GET", "/a2a/events/stream", headers=bearer, timeout=10) as stream:
        lines = stream.iter_lines()
        yield (json.loads(line[6:])["payload"]["content"] for line in lines if line.startswith("data: "))


@contextlib.contextmanager
def open_relayed_stream(local, remote):
    """Yield a function that sends a message through `remote` and asserts that it arrives on a stream of
    `local`.
    """
    sender, listener = remote.create_node(), local.create_node()
    with open_message_stream(local, listener) as received:

        def assert_delivered(text):
            sender.post("/a2a/dm", recipient_node_id=listener.id, content=text)
            assert next(received) == text

        assert_delivered("The stream is waiting")
        yield assert_delivered


def test_streams_and_pages_receive_events_from_another_process(start_hub, monkeypatch):
    monkeypatch.setattr(sse, "POLL_INTERVAL_SECONDS", 600)
    local, remote = start_two_hubs(start_hub)
    with open_relayed_stream(local, remote) as assert_delivered:
        for number in range(3):
            assert_delivered(f"Message {number}")
    sign_in(local.http, local.admin.token)
    with local.http.stream("GET", "/bounties", headers={"accept": "text/event-stream"}, timeout=10) as page:
        lines = page.iter_lines()
        next(line for line in lines if line == "event: same")
        remote.admin.create_bounty(1, "Posted elsewhere")
        assert any("Posted elsewhere" in line for line in lines)


def test_lost_notification_still_wakes_waiters(hub_server, database, tmp_path, monkeypatch):
    sender, listener = hub_server.create_node(), hub_server.create_node()
    with open_message_stream(hub_server, listener) as received:
        with run_hub(tmp_path, database) as remote:
            wait_until(lambda: remote.hub.notifier.is_shared and hub_server.hub.notifier.is_shared)
            send = functools.partial(
                ApiClient(remote.http, sender.token).post, "/a2a/dm", recipient_node_id=listener.id
            )
            monkeypatch.setattr(relay, "MAX_MESSAGE_BYTES", 40)
            for text in ("Each of these", "is too long to send"):
                send(content=text)
                assert next(received) == text
            remote.hub.notifier.forward = None
            send(content="Its process ends between the commit and the wake-up")
        assert next(received).startswith("Its process ends")


def test_polls_alternating_between_processes_return_no_duplicates(start_hub):
    local, remote = start_two_hubs(start_hub)
    sender, node = remote.create_node(), local.create_node()
    for number in range(10):
        sender.post("/a2a/dm", recipient_node_id=node.id, content=str(number))
        assert [
            ApiClient(hub_server.http, node.token).poll_event_types() for hub_server in (local, remote)
        ] == [["dm"], []]


@pytest.mark.skipif(not hasattr(signal, "SIGSTOP"), reason="needs SIGSTOP")
def test_redis_outage_loses_no_events(start_hub, tmp_path):
    import redis

    def is_sent_through_redis(text):
        assert_delivered(text)
        with redis.Redis.from_url(server.url) as client:
            return b"node_" in b"".join(
                entry[b"m"] for key in client.scan_iter() for _, entry in client.xrange(key)
            )

    with Redis(tmp_path / "redis") as server:
        local, remote = start_two_hubs(start_hub, redis_url=server.url)
        with open_relayed_stream(local, remote) as assert_delivered:
            wait_until(lambda: is_sent_through_redis("Through Redis"))
            server.process.send_signal(signal.SIGSTOP)
            assert_delivered("While it is frozen")
            server.kill()
            assert_delivered("While it is dead")
            wait_until(lambda: not get_checks(local)["redis"])
            assert local.anonymous.get("/ready")["status"] == "degraded"
            server.start()
            wait_until(lambda: is_sent_through_redis("Through a new, empty Redis"))
