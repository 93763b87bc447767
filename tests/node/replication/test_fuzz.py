"""No peer input raises an unexpected error, or leaves a store that cannot be loaded or rendered."""

import asyncio
import contextlib
import random
import sqlite3

from hypothesis import given, settings
from hypothesis import strategies as st

from covey.config.node_settings import NodeSettings
from covey.errors import CoveyError
from covey.node.agents.seats import Attachment
from covey.node.node import Node
from covey.node.report.render import render_report
from covey.node.storage.database import Store
from covey.protocol.canonical_json import encode_canonical, parse_json
from covey.protocol.connection import CAPABILITIES, ProtocolConnection
from covey.protocol.frames import HelloFrame, encode_frame
from covey.protocol.ops import Actor
from covey.tools.call_context import Caller
from covey.tools.registry import OperationRegistry
from tests.node.replication.frame_fuzzer import PEER, TASK_IDS, FrameFuzzer
from tests.simulation.hosts import create_empty_image
from tests.support.cluster import START_TIME_MS, MemoryStream, derive_identity
from tests.support.virtual_time import VirtualTimeLoop

NODE = derive_identity("node")
SETUP_CALLS = [
    ("create_task", {"title": "Mine", "task_id": "mine", "files": ["b.py"]}),
    ("claim_task", {"task_id": "mine"}),
    ("reserve_files", {"paths": ["a.py"]}),
]
VERIFICATION_CALLS = [
    ("announce_self", {"role": "tester"}),
    *((name, {}) for name in ("pull_context", "list_agents", "check_conflicts", "sync_health", "next_task")),
    ("list_claims", {"include_expired": True}),
    ("list_tasks", {"status": "all"}),
    *(("list_tasks", {"task_id": name}) for name in TASK_IDS),
    ("await_peer_event", {"since_seq": 0, "timeout_seconds": 0}),
    ("set_add", {"key": "k", "value": 1}),
    ("reserve_files", {"paths": ["a.*"]}),
    ("complete_task", {"task_id": "mine", "result": 1}),
    ("fail_task", {"task_id": "t", "reason": "no"}),
]


class FuzzTarget:
    def __init__(self, database):
        self.errors = []
        loop = asyncio.get_running_loop()
        loop.set_exception_handler(lambda _, context: self.errors.append(context["exception"]))
        store = Store(database)
        roll_back = store.roll_back
        store.roll_back = lambda cause: self.errors.append(cause) or roll_back(cause)
        self.node = Node(
            store,
            NODE,
            "node",
            NodeSettings(auth="open"),
            now=lambda: START_TIME_MS + int(loop.time() * 1000),
            rng=random.Random(0),
            is_running=lambda _: False,
        )
        self.node.agents.seats.attach_seat("ann", Attachment())

    async def call_tools(self, calls):
        caller = Caller(actor=Actor(NODE.node_id, "ann"), working_directory="/project")
        for tool, arguments in calls:
            with contextlib.suppress(CoveyError):
                (await OperationRegistry(self.node).call_tool(caller, tool, arguments)).render_for_model(
                    ""
                ).encode()
        render_report(self.node).encode()
        if self.errors:
            raise self.errors[0]


async def run_session(rng, database):
    target, is_covey = FuzzTarget(database), rng.random() < 0.75
    await target.call_tools(SETUP_CALLS)
    fuzzer = FrameFuzzer(rng, NODE.node_id, target.node.now())
    hello_frame = HelloFrame(min=3, max=4, node=PEER.node_id, caps=CAPABILITIES[: None if is_covey else -1])
    streams, serve_tasks = [], []
    for _ in range(rng.randint(1, 40)):
        if not streams or streams[-1].closed:
            streams.append(MemoryStream.create_pair(PEER.public_key, NODE.public_key)[1])
            serve_tasks.append(
                asyncio.create_task(target.node.replication.peer_manager.serve_stream(streams[-1]))
            )
            streams[-1]._incoming.put_nowait(encode_frame(hello_frame))
        streams[-1]._incoming.put_nowait(fuzzer.generate_line(is_covey))
        await asyncio.sleep(0.01)
    for _ in range(2):
        target.node.tick()
        await asyncio.sleep(2)
    await target.call_tools(VERIFICATION_CALLS)
    await target.node.close()
    await asyncio.gather(*serve_tasks)
    target.node.store.commit()
    await FuzzTarget(database).call_tools(VERIFICATION_CALLS[:3])
    await target.call_tools([])


def fuzz_session(rng):
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as database:
        database.deserialize(create_empty_image())
        with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
            runner.run(run_session(rng, database))


def fuzz_parser(data):
    """Assert that every frame that the parser accepts from `data` can be encoded and parsed again."""
    link = ProtocolConnection(PEER.public_key, 0)
    hello_frame = encode_frame(HelloFrame(min=3, max=4, node=PEER.node_id, caps=CAPABILITIES))
    for event in list(link.receive_data(hello_frame + data + b"\n", 0))[1:]:
        if hasattr(event, "check"):
            assert encode_canonical(parse_json(encode_frame(event))) == encode_canonical(event)


@settings(max_examples=60)
@given(st.randoms(use_true_random=True))
def test_node_survives_any_frame_sequence(rng):
    fuzz_session(rng)


@given(st.randoms(use_true_random=True), st.integers(0, 400), st.integers(0, 9), st.binary(max_size=9))
def test_parser_survives_corrupted_lines(rng, offset, deleted_count, inserted):
    line = FrameFuzzer(rng, NODE.node_id, START_TIME_MS).generate_line(is_covey=True)
    fuzz_parser(line[:offset] + inserted + line[offset + deleted_count :])
