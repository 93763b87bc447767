"""A simulated machine that runs a real node. It can sleep, crash, lose its disk or be restored."""

import asyncio
import functools
import random
import sqlite3

from covey.config.node_settings import NodeSettings
from covey.config.peers import Peer
from covey.node.agents.seats import Attachment
from covey.node.node import TICK_SECONDS, Node
from covey.node.storage.database import Store
from covey.node.storage.migrations import MIGRATIONS
from tests.support.cluster import START_TIME_MS, derive_identity

SEATS = ("ann", "bob")


@functools.cache
def create_empty_image():
    database = sqlite3.connect(":memory:")
    database.executescript("PRAGMA page_size=1024;" + ";".join(MIGRATIONS))
    image = database.serialize()
    database.close()
    return image


class Host:
    def __init__(self, world, name, clock_offset):
        self.name = name
        self.identity = derive_identity(name)
        self.id, self.key = self.identity.node_id, self.identity.public_key
        self.clock_offset = self.normal_clock_offset = clock_offset
        self.awake = asyncio.Event()
        self.awake.set()
        self.neighbours = []
        self.node = None
        self.disk = self.backup = create_empty_image()
        self.before_next_commit = None
        """Called just before the node's next commit."""
        self._world = world
        self._clock = asyncio.get_running_loop().time
        self._tasks = {}
        self._endpoints = []

    def __repr__(self):
        return self.name

    def now(self):
        return START_TIME_MS + int(self._clock() * 1000) + self.clock_offset

    def start(self):
        self.node, self._database = node, _ = self.load_node(self.disk)
        node.peers.set_paired(Peer(other.key, other.name, addresses=()) for other in self.neighbours)
        node.store.before_commit.append(lambda: self._before_commit(node))
        self._world.oracle.watch_host(self)
        for seat in SEATS:
            node.agents.seats.attach_seat(seat, Attachment())
        self.spawn_task(self._run_ticks(node))

    def load_node(self, image):
        database = sqlite3.connect(":memory:", isolation_level=None)
        database.deserialize(image)
        self._world.databases.append(database)
        settings = NodeSettings(lease_seconds=self._world.lease_seconds)
        rng = random.Random(self._world.rng.random())
        arguments = {"now": self.now, "rng": rng, "is_running": lambda _: False}
        return Node(Store(database), self.identity, self.name, settings, **arguments), database

    def crash(self):
        """Discard the open transaction. Nothing that the node does while its tasks unwind is observable."""
        self._database.rollback()
        self.disk, self.node, self.before_next_commit = self._database.serialize(), None, None
        for endpoint in self._endpoints:
            endpoint.abort()
        for task in self._tasks:
            task.cancel()
        self._endpoints = []

    def create_image(self):
        self.node.store.commit()
        return self._database.serialize() if self.node else self.disk

    def is_committed(self):
        return self.node is not None and not self._database.in_transaction

    def serve_endpoint(self, endpoint):
        self._endpoints.append(endpoint)
        self.spawn_task(self.node.replication.peer_manager.serve_stream(endpoint))

    def spawn_task(self, coroutine):
        task, node = asyncio.create_task(coroutine), self.node
        self._tasks[task] = None
        task.add_done_callback(lambda _: self._on_task_done(task, node))
        return task

    async def shut_down(self):
        if self.node:
            self.crash()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _on_task_done(self, task, node):
        del self._tasks[task]
        if not task.cancelled() and (error := task.exception()) and node is self.node:
            self._world.oracle.errors.append(error)

    def _before_commit(self, node):
        if node is self.node and self.before_next_commit:
            action, self.before_next_commit = self.before_next_commit, None
            action()

    async def _run_ticks(self, node):
        while True:
            for other in self.neighbours:
                if other.key not in node.replication.peer_manager.sessions:
                    self._world.dial(self, other)
            await asyncio.sleep(TICK_SECONDS * self._world.rng.uniform(1, 1.05))
            await self.awake.wait()
            node.tick()
