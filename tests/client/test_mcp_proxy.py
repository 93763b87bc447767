"""`covey mcp`, driven over stdio against a real node."""

import asyncio
import contextlib
import json
import socket

import psutil
import pytest
from filelock import FileLock

from covey.config.endpoint import LOCK_FILE, encode_client_hello, read_endpoint
from covey.operations.table import OPERATIONS, SendPeerMessage
from tests.support.machines import Machine
from tests.support.raw_mcp import RawMcpClient
from tests.support.repositories import create_repository, run_git
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def shared_machine(tmp_path_factory):
    started_machine = Machine(tmp_path_factory.mktemp("relay"), "shared").start_node()
    yield started_machine
    started_machine.stop_node()


def send_message(machine, seat, text):
    with machine.open_client("sender") as sender:
        sender.call(SendPeerMessage(message=text, node_id=seat))


def test_concurrent_clients_start_one_node_and_get_distinct_seats(machine):
    laptop = machine()
    with contextlib.ExitStack() as stack:
        clients = [stack.enter_context(RawMcpClient(laptop, "--as", "dev")) for _ in range(20)]
        seats = [client.get_seat() for client in clients]
        assert sorted(seats) == sorted(["dev", *(f"dev-{number}" for number in range(2, 21))])

        def list_node_pids():
            processes = psutil.process_iter(["cmdline"])
            return [
                p.pid
                for p in processes
                if (p.info["cmdline"] or [])[-2:] == ["covey.daemon", laptop.state_directory.path]
            ]

        wait_until(lambda: list_node_pids() == [laptop.get_status().pid])


def test_seat_name_derives_from_client_and_checkout_and_is_stable(shared_machine, tmp_path):
    app, same_name_repository = (
        create_repository(tmp_path / "app", {"src/a.py": ""}),
        create_repository(tmp_path / "old" / "app"),
    )
    run_git(app, "worktree", "add", tmp_path / "fix")

    def get_seat_name(directory):
        with RawMcpClient(shared_machine, client="Claude Code", cwd=directory) as client:
            seat = client.get_seat()
        wait_until(lambda: seat not in shared_machine.get_status().seats)
        return seat

    first = [get_seat_name(directory) for directory in (app / "src", tmp_path / "fix", same_name_repository)]
    assert first[:2] == ["claude-code-app", "claude-code-fix"]
    assert first[2].startswith("claude-code-app-")
    assert [get_seat_name(directory) for directory in (same_name_repository, app)] == [first[2], first[0]]
    assert run_git(app, "status", "--porcelain", "--ignored") == "", (
        "nothing is written outside the state directory"
    )


def test_closing_stdin_drains_calls_then_releases_seat(shared_machine):
    with RawMcpClient(shared_machine, "--as", "piped") as client:
        client.start_call("await_peer_event", timeout_seconds=120, mail_only=True)
        client.start_call("push_context", key="piped", value=1)
        client.process.stdin.close()
        assert "Saved" in client.read_text()
        assert client.process.wait(30) == 0
    wait_until(lambda: "piped" not in shared_machine.get_status().seats)


@pytest.mark.parametrize("restart_method", ["kill", "restart"])
def test_proxy_resumes_same_seat_after_node_restart(machine, restart_method):
    laptop = machine()
    with RawMcpClient(laptop, "--as", "dev") as first:
        assert first.get_seat() == "dev"
        with RawMcpClient(laptop, "--as", "dev") as second:
            second.call_tool("claim_task", task_id="job")
            second.send_request("resources/subscribe", uri="p2pa://events")
            second.read_message()
            waiting = second.start_call("await_peer_event", timeout_seconds=120, mail_only=True)
            assert second.get_seat() == "dev-2"

            laptop.kill_node() if restart_method == "kill" else laptop.run_command("start")

            assert first.get_seat() == "dev"
            wait_until(lambda: sorted(laptop.get_status().seats) == ["dev", "dev-2"])
            first.call_tool("send_peer_message", message="still there?", node_id="dev-2")
            received = {
                message.get("id") or message["method"]: message
                for message in (second.read_message(), second.read_message())
            }
            assert "still there?" in received[waiting]["result"]["content"][0]["text"]
            assert received["notifications/resources/updated"]["params"]["uri"] == "p2pa://events"
            assert json.loads(second.call_tool("list_claims"))["claims"][0]["heldByYou"]


def test_stopped_node_restarts_only_on_next_call(machine):
    laptop = machine()
    with RawMcpClient(laptop) as client:
        client.call_tool("push_context", key="k", value="kept")
        laptop.run_command("stop")
        assert "stopped" in laptop.run_command("status").stdout
        assert client.call_tool("pull_context", key="k").endswith("kept")


def test_call_interrupted_by_crash_is_not_resent(machine):
    laptop = machine()
    with RawMcpClient(laptop) as client:
        client.get_seat()
        node = psutil.Process(laptop.get_status().pid)
        node.suspend()
        client.start_call("create_task", title="Once")
        client.start_call("list_tasks")
        node.kill()
        answers = [client.read_text(), client.read_text()]
        # The proxy may have detected the crash before the call, in which case the new node receives it once.
        was_rejected = "may or may not have taken effect" in answers[0]
        listed = client.call_tool("list_tasks")
        assert ("No open tasks" in listed) if was_rejected else len(json.loads(listed)["tasks"]) == 1


def test_message_stays_unread_if_response_is_not_delivered(shared_machine):
    with RawMcpClient(shared_machine, "--as", "deaf") as client:
        client.get_seat()
        client.process.stdout.close()
        client.start_call("await_peer_event", mail_only=True)
        send_message(shared_machine, "deaf", "important")
        client.process.wait(30)
    wait_until(lambda: "deaf" not in shared_machine.get_status().seats)
    with RawMcpClient(shared_machine, "--as", "deaf") as client:
        assert "important" in client.call_tool("await_peer_event")
        assert "No events" in client.call_tool("await_peer_event", timeout_seconds=0)


def test_message_is_unread_again_if_call_is_cancelled(shared_machine):
    with RawMcpClient(shared_machine, "--as", "hasty") as client:
        client.get_seat()
        send_message(shared_machine, "hasty", "crossed in the post")
        request = client.start_call("await_peer_event")
        assert "crossed" in client.read_text()
        client.send_notification("notifications/cancelled", requestId=request)
        assert "crossed" in client.call_tool("await_peer_event", mail_only=True)


def test_malformed_input_does_not_end_session(shared_machine):
    with RawMcpClient(shared_machine, "--as", "noisy") as client:
        client.process.stdin.write(b"\n\xff\xfe not json\r\n[1]\n#mail [1\n")
        client.start_call("outbox_status")
        while "error" in client.read_message():
            pass
        assert 'No tool is called "nope"' in client.call_tool("nope")
        client.start_call("push_context", key="k", value="x" * 65 * 2**20)
        assert "over 64 MiB" in client.read_message()["error"]["message"]
        assert client.get_seat() == "noisy"


@pytest.mark.parametrize(
    "first_bytes",
    [
        encode_client_hello({"secret": "guess", "mode": "calls"}),
        b"POST / HTTP/1.1\r\nOrigin: http://page.invalid\r\n\r\n",
    ],
    ids=["wrong secret", "web page"],
)
def test_local_socket_closes_silently_without_secret(shared_machine, first_bytes):
    address, _ = read_endpoint(shared_machine.state_directory)
    with socket.socket(socket.AF_UNIX if isinstance(address, str) else socket.AF_INET) as client_socket:
        client_socket.settimeout(30)
        client_socket.connect(address)
        client_socket.sendall(first_bytes + b'{"operation": "pull_context"}\n')
        with contextlib.suppress(ConnectionResetError):
            assert client_socket.recv(1000) == b""


@pytest.mark.anyio
@pytest.mark.parametrize("uri", ["covey://events", "p2pa://events"])
async def test_client_subscribes_to_and_reads_event_resource(shared_machine, uri):
    async with (
        shared_machine.connect_agent("listener") as listener,
        shared_machine.connect_agent("writer") as writer,
    ):
        assert uri in [str(resource.uri) for resource in (await listener.client.list_resources()).resources]
        async with listener.client.listen(resource_subscriptions=[uri]) as updates:
            await writer.push_context(key="news", value=uri)
            assert (await asyncio.wait_for(anext(aiter(updates)), 30)).uri == uri
        feed = json.loads((await listener.client.read_resource(uri)).contents[0].text)
        assert feed["events"][-1]["keys"] == ["news"]
        assert feed["latestSeq"] >= feed["events"][-1]["seq"]


def test_codex_gets_tools_before_node_has_started(machine):
    laptop = machine()
    laptop.path.mkdir()
    # While the lock is held, no node can start.
    with FileLock(laptop.path / LOCK_FILE) as lock, RawMcpClient(laptop, client="codex-mcp-client") as client:
        client.send_request("tools/list")
        assert [tool["name"] for tool in client.read_message()["result"]["tools"]] == list(OPERATIONS)
        client.start_call("sync_health")
        lock.release()
        assert "/codex-" in json.loads(client.read_text())["address"]


def test_calls_piped_to_stopped_node_are_answered(machine):
    with RawMcpClient(machine()) as client:
        client.start_call("sync_health")
        client.process.stdin.close()
        assert "address" in json.loads(client.read_text())
