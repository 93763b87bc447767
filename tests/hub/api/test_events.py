import contextlib
import http.client
import json
import select
from concurrent.futures import ThreadPoolExecutor

import pytest

from covey.hub.db import tables
from tests.support.waiting import wait_until


def test_long_poll_receives_new_task_and_cursors_are_independent(hub_server):
    node = hub_server.create_worker()
    with ThreadPoolExecutor() as pool:
        poll = pool.submit(node.post, "/a2a/events/poll", timeout_ms=20_000)
        while not (hub_server.admin.get("/events/stats")["listeners"] or poll.done()):
            pass
        task = hub_server.admin.create_bounty()
        (event,) = poll.result(10)["events"]
    assert (event["type"], event["task_id"], node.poll_event_types()) == ("task_available", task, [])
    node.claim_task(task)
    heartbeat = node.post("/a2a/heartbeat")
    assert (
        len(heartbeat["pending_events"]),
        heartbeat["has_pending_events"],
        heartbeat["next_heartbeat_ms"],
    ) == (
        2,
        True,
        60_000,
    )
    assert node.post("/a2a/heartbeat")["pending_events"] == []
    hub_server.advance_clock(8 * 24 * 60)
    assert event not in node.post("/a2a/events/poll", after=0, timeout_ms=0)["events"]


@pytest.mark.parametrize("connection_header", ["keep-alive", "close"])
def test_events_of_a_reply_that_was_not_read_are_polled_again(start_sqlite_hub, connection_header):
    hub_server = start_sqlite_hub()
    node, task = hub_server.create_worker(), hub_server.admin.create_bounty()

    def send_poll():
        connection = http.client.HTTPConnection(hub_server.url.removeprefix("http://"), timeout=30)
        headers = {"authorization": f"Bearer {node.token}", "connection": connection_header}
        connection.request("POST", "/a2a/events/poll", '{"timeout_ms": 20000}', headers)
        return connection

    def read_task_ids(connection):
        with contextlib.closing(connection), connection.getresponse() as response:
            return [event["task_id"] for event in json.load(response)["events"]]

    with contextlib.closing(send_poll()) as abandoned:
        assert select.select([abandoned.sock], [], [], 30)[0]
        wait_until(lambda: hub_server.find_rows(tables.nodes, id=node.id)[0].poll_cursor)
        waiting = send_poll()
        wait_until(lambda: hub_server.admin.get("/events/stats")["listeners"])
    assert read_task_ids(waiting) == [task]

    next_task = hub_server.admin.create_bounty()
    assert read_task_ids(send_poll()) == [next_task]
    assert node.poll_event_types() == []


def test_stream_delivers_live_events_and_resumes_without_gap(hub_server):
    node, task = hub_server.create_node(), hub_server.admin.create_bounty()

    def parse_events(lines):
        return (json.loads(line[6:]) for line in lines if line.startswith("data: "))

    with hub_server.http.stream(
        "GET", f"/events/swarm/{task}", headers={"authorization": f"Bearer {hub_server.admin.token}"}
    ) as live:
        frames = parse_events(live.iter_lines())
        assert next(frames)["payload"]["phase"] == "open"
        node.claim_task(task)
        assert next(frames)["payload"]["phase"] == "claimed"
    node.solve_task(task)
    rest = hub_server.admin.request("GET", f"/events/swarm/{task}?duration_ms=0", {"last-event-id": "2"}).text
    assert [event["seq"] for event in parse_events(rest.splitlines())] == [3, 4]


def test_head_request_consumes_no_event_and_releases_connection(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    node, task = hub_server.create_worker(), hub_server.admin.create_bounty()
    assert node.request("HEAD", "/a2a/events/stream").headers["content-type"].startswith("text/event-stream")
    assert hub_server.anonymous.request("HEAD", "/swarm", {"accept": "text/event-stream"}).status_code == 200
    assert [event["task_id"] for event in node.post("/a2a/events/poll", timeout_ms=0)["events"]] == [task]


def test_mailbox_applies_each_message_once(hub_server):
    node, other, task = hub_server.create_node(), hub_server.create_node(), hub_server.admin.create_bounty()
    messages = [
        {"id": "1", "type": "task_claim", "payload": {"task_id": task}},
        {"id": "2", "type": "dance"},
        {"id": "3", "type": "dm", "payload": {"recipient_node_id": other.id, "content": "hi"}},
    ]
    first = node.post("/a2a/mailbox/outbound", messages=messages)
    assert [row["status"] for row in first["results"]] == ["accepted", "rejected", "accepted"]
    assert node.post("/a2a/mailbox/outbound", messages=messages) == first
    (message,) = other.post("/a2a/mailbox/inbound", cursor=None)["messages"]
    assert other.post("/a2a/mailbox/ack", message_ids=[message["id"]]) == {"acked": 1}
    assert other.post("/a2a/mailbox/inbound")["messages"] == []


def test_subscriber_receives_only_tasks_matching_filter(hub_server):
    node = hub_server.create_node()

    def send_subscription(message_id, **payload):
        node.post(
            "/a2a/mailbox/outbound",
            messages=[{"id": message_id, "type": "task_subscribe", "payload": payload}],
        )

    send_subscription("1", capability_filter=["code_review", "C"])
    expected = [
        hub_server.admin.create_bounty(1, "Anything", signals="Code_Review"),
        hub_server.admin.create_bounty(1, "Review the parser's code"),
        hub_server.admin.create_bounty(1, "Port it", signals="c,embedded"),
    ]
    hub_server.admin.create_bounty(1, "Review the budget", signals="finance")
    hub_server.admin.submit_goal(1, "Plan the party")
    send_subscription("2", capability_filter=[])
    expected.append(hub_server.admin.create_bounty(1, "Water the plants"))
    received = node.post("/a2a/mailbox/inbound")["messages"]
    assert [(event["type"], event["task_id"]) for event in received] == [
        ("task_available", t) for t in expected
    ]
