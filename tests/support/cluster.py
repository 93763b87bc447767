"""Complete nodes in one process, connected by in-memory streams and running on virtual time."""

import asyncio
import hashlib
import random

from covey.config.node_settings import NodeSettings
from covey.config.peers import Peer
from covey.errors import CoveyError
from covey.git.checkout import find_checkout
from covey.node.agents.seats import Attachment
from covey.node.node import TICK_SECONDS, Node
from covey.node.storage.database import Store
from covey.protocol.identity import Identity
from covey.protocol.ops import Actor
from covey.tools.call_context import Caller
from covey.tools.mail import acknowledge_messages, format_unread_notice
from covey.tools.registry import OperationRegistry
from tests.support.tool_client import ToolClient, ToolError

START_TIME_MS = 1_800_000_000_000
LATENCY_SECONDS = 0.002


def derive_identity(name):
    return Identity(hashlib.sha256(name.encode()).digest())


class MemoryStream:
    """One end of an in-memory connection. Clearing `writable` blocks its writes."""

    transport = "memory"

    def __init__(self, peer_key, dialled):
        self.peer_key, self.dialled = peer_key, dialled
        self.other = None
        self.written = []
        self.closed = False
        self.writable = asyncio.Event()
        self.writable.set()
        self._incoming = asyncio.Queue()
        self._unread_data = b""

    @classmethod
    def create_pair(cls, dialler_key, listener_key):
        dialer_stream, listener_stream = cls(listener_key, dialled=True), cls(dialler_key, dialled=False)
        dialer_stream.other, listener_stream.other = listener_stream, dialer_stream
        return dialer_stream, listener_stream

    def unread(self, data):
        self._unread_data = data + self._unread_data

    async def read(self):
        if data := self._unread_data:
            self._unread_data = b""
            return data
        return await self._incoming.get()

    async def write(self, frames):
        await self.writable.wait()
        await asyncio.sleep(LATENCY_SECONDS)
        if self.closed:
            raise ConnectionError
        self.written += frames
        self.other._incoming.put_nowait(b"".join(frames))

    async def close(self):
        for end in (self, self.other):
            end.closed = True
            end._incoming.put_nowait(b"")


class ClusterAgent(ToolClient):
    """An agent that calls tools directly on an in-process node."""

    def __init__(self, member, name, directory, **flags):
        self.member = member
        checkout = find_checkout(directory)
        self.caller = Caller(
            actor=Actor(member.id, name), working_directory=str(directory), checkout=checkout, **flags
        )
        self.address = str(self.caller.actor)

    async def call_tool(self, tool, /, **arguments):
        node = self.member.node
        try:
            reply = await self.member.operations.call_tool(self.caller, tool, arguments)
        except CoveyError as error:
            raise ToolError(str(error)) from None
        acknowledge_messages(node, self.caller, reply.message_seqs)
        return reply.render_for_model(format_unread_notice(node, self.caller))

    def detach_seat(self):
        self.member.node.agents.seats.detach_seat(self.caller.seat)


class ClusterMember:
    """One restartable node, with its own database and clock offset."""

    def __init__(self, cluster, name, **settings):
        self.name = name
        self.identity = derive_identity(name)
        self.id, self.key = self.identity.node_id, self.identity.public_key
        self.clock_offset_ms = 0
        self.peers = {}
        self.database = cluster.directory / f"{name}.db"
        self._cluster = cluster
        self._settings = NodeSettings(**settings)
        self._tasks = []
        self.start()

    def now(self):
        return START_TIME_MS + round(asyncio.get_running_loop().time() * 1000) + self.clock_offset_ms

    def start(self):
        store = Store.open(str(self.database))
        # These tests never simulate power loss.
        store.read("PRAGMA synchronous=OFF")
        rng = random.Random(self._cluster.rng.random())
        self.node = Node(
            store,
            self.identity,
            self.name,
            self._settings,
            now=self.now,
            rng=rng,
            is_running=lambda _: False,
        )
        self.operations = OperationRegistry(self.node)
        self.node.peers.set_paired(self.peers.values())
        self._tasks = [asyncio.create_task(self._run_ticker())]

    async def stop(self):
        ticker, *connections = self._tasks
        if not ticker.done():
            ticker.cancel()
            await self.node.close()
            await asyncio.gather(*connections)
            self.node.store.close()

    async def restart(self):
        await self.stop()
        self.start()

    def trust_peer(self, name, addresses=()):
        key = derive_identity(name).public_key
        self.peers[key] = Peer(key, name, addresses=addresses)
        self.node.peers.set_paired(self.peers.values())

    def serve(self, stream):
        self._tasks.append(asyncio.create_task(self.node.replication.peer_manager.serve_stream(stream)))

    def create_agent(self, name="agent", directory=None, *, attached=True, **flags):
        if attached:
            name = self.node.agents.seats.attach_seat(
                name, Attachment(is_worker=flags.get("is_worker", False))
            ).name
        return ClusterAgent(self, name, directory or self._cluster.directory, **flags)

    async def _run_ticker(self):
        while True:
            await asyncio.sleep(TICK_SECONDS)
            self.node.tick()


class Cluster:
    """Creates members, and connects and partitions them."""

    def __init__(self, directory):
        self.directory = directory
        self.rng = random.Random(0)
        self.members = []
        self.streams = {}

    def add_member(self, name, **settings):
        self.members.append(member := ClusterMember(self, name, **settings))
        return member

    async def connect(self, first, second):
        first.trust_peer(second.name)
        second.trust_peer(first.name)
        dialer_stream, listener_stream = MemoryStream.create_pair(first.key, second.key)
        self.streams[first, second], self.streams[second, first] = dialer_stream, listener_stream
        first.serve(dialer_stream)
        second.serve(listener_stream)
        await self.advance_time()

    async def disconnect(self, first, second):
        await self.streams[first, second].close()
        await self.advance_time()

    async def add_connected_members(self, *names, **settings):
        """Add a member for each of `names`, and connect every pair of them."""
        members = [self.add_member(name, **settings) for name in names]
        for index, first in enumerate(members):
            for second in members[:index]:
                await self.connect(first, second)
        return members

    async def advance_time(self, seconds=0.5):
        """Advance virtual time by `seconds`, which takes no real time."""
        await asyncio.sleep(seconds)

    async def close(self):
        for member in self.members:
            await member.stop()
