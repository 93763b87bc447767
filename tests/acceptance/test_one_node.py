"""One real node under load and faults."""

import asyncio
import contextlib
import itertools
import json
import sys
import threading

import psutil
import pytest

from covey.errors import CoveyError
from covey.operations import table
from tests.support.programs import skip_missing
from tests.support.waiting import wait_until_async


@pytest.mark.anyio
async def test_eight_agents_receive_each_of_200_tasks_exactly_once(machine):
    laptop = machine()

    async def drain_backlog(agent):
        task_ids = []
        while isinstance(task := await agent.next_task(), dict):
            task_ids.append(task["taskId"])
            await agent.complete_task(task_id=task["taskId"], result=len(task_ids))
        return task_ids

    async with contextlib.AsyncExitStack() as stack:
        agents = [await stack.enter_async_context(laptop.connect_agent()) for _ in range(8)]
        for number in range(200):
            await agents[0].create_task(title="Work", task_id=f"t{number:03}")
        task_ids_by_agent = await asyncio.gather(*map(drain_backlog, agents))
        assert sorted(itertools.chain(*task_ids_by_agent)) == [f"t{number:03}" for number in range(200)]
        assert all(task_ids_by_agent)
        assert (await agents[0].list_tasks(status="done"))["counts"]["done"] == 200


def test_confirmed_writes_tasks_and_messages_survive_sigkill(machine):
    laptop = machine().start_node()
    with laptop.open_client("reader") as reader:
        reader.call(table.SyncHealth())
    confirmed = {"keys": [], "tasks": [], "messages": []}
    calls = {
        "keys": lambda name: table.PushContext(key=name, value=name),
        "tasks": lambda name: table.CreateTask(title=name, task_id=name),
        "messages": lambda name: table.SendPeerMessage(message=name, node_id="reader"),
    }

    def write_until_killed(kind, round_number, busy):
        with contextlib.suppress(CoveyError), laptop.open_client(kind) as client:
            for number in itertools.count():
                client.call(calls[kind](name := f"{round_number}-{number}"))
                confirmed[kind].append(name)
                if number == 40:
                    busy.release()

    for round_number in range(3):
        busy = threading.Semaphore(0)
        writers = [
            threading.Thread(target=write_until_killed, args=(kind, round_number, busy)) for kind in calls
        ]
        for writer in writers:
            writer.start()
        assert all(busy.acquire(timeout=30) for _ in writers)
        laptop.kill_node()
        for writer in writers:
            writer.join(30)
        laptop.start_node()

    with laptop.open_client("reader") as reader:
        assert set(confirmed["keys"]) <= set(reader.call(table.PullContext()).values)
        assert set(confirmed["tasks"]) <= {task.task_id for task in reader.call(table.ListTasks()).tasks}
        texts = [event.text for event in reader.call(table.AwaitPeerEvent()).events]
        assert set(confirmed["messages"]) <= set(texts)
        assert len(texts) == len(set(texts))


@pytest.mark.anyio
async def test_full_disk_returns_error_and_node_recovers_from_peer(machine):
    if sys.platform != "linux":
        skip_missing("Linux, to limit another process's file size")
    full, other = machine("full"), machine("other")
    full.pair_with(other)
    async with full.connect_agent("ada") as ada, other.connect_agent("bob") as bob:
        await ada.create_task(title="Work", task_id="work")
        await ada.push_context(key="k", value="before")
        await bob.wait_for_event("state")
        await bob.send_peer_message(message="read while full", node_id="ada")

        async def has_unread_messages():
            return "unread" in await ada.outbox_status()

        await wait_until_async(has_unread_messages)
        node = psutil.Process(full.get_status().pid)
        original_limit = node.rlimit(psutil.RLIMIT_FSIZE)
        node.rlimit(psutil.RLIMIT_FSIZE, (1, original_limit[1]))

        assert [message["text"] for message in await ada.read_messages()] == ["read while full"]
        for tool, arguments in {
            "push_context": {"key": "k", "value": "lost"},
            "complete_task": {"task_id": "work"},
            "next_task": {},
            "send_peer_message": {"message": "lost"},
        }.items():
            result = await ada.client.call_tool(tool, arguments)
            assert result.is_error
            assert "Nothing was saved" in result.content[0].text
        assert await ada.get_document() == {"k": "before"}
        assert await ada.read_messages() == []
        assert "last write failed" in full.run_command("status").stderr
        await bob.push_context(key="meanwhile", value=1)
        await bob.send_peer_message(message="kept for you", node_id="ada")

        node.rlimit(psutil.RLIMIT_FSIZE, original_limit)
        await ada.wait_for_event("state", keys=["meanwhile"])
        await ada.wait_for_event("message", text="kept for you")
        assert (await ada.next_task())["taskId"] == "work"
        assert await ada.get_document() == await bob.get_document() == {"k": "before", "meanwhile": 1}
        assert "lost" not in json.dumps(await bob.recent_peer_events())
