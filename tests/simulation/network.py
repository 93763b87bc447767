"""Byte streams that delay, split, stall and break."""

import asyncio
from collections import deque


class Endpoint:
    """One end of a link. Its writes arrive in order, delayed and arbitrarily fragmented."""

    transport = "simulated"

    def __init__(self, link, peer_key, dialled):
        self.peer_key, self.dialled = peer_key, dialled
        self.other = None
        self.closed = False
        self._link = link
        self._in_flight = deque()
        self._received = asyncio.Queue()

    async def read(self):
        return await self._received.get()

    async def write(self, frames):
        if self.closed:
            raise ConnectionError
        data, rng = b"".join(frames), self._link.rng
        self._link.trace.update(data)
        if rng.random() < 0.15:
            split_index = rng.randrange(1, len(data))
            self._send(data[:split_index])
            data = data[split_index:]
        self._send(data)
        # Simulate a full send buffer.
        if rng.random() < 0.1:
            await asyncio.sleep(self._link.sample_delay())

    async def close(self):
        if not self.closed:
            self._send(b"")
            self.abort()

    def abort(self):
        """Close this endpoint without notifying the other."""
        self.closed = True
        self._received.put_nowait(b"")

    def _send(self, data):
        self._in_flight.append(data)
        asyncio.get_running_loop().call_later(self._link.sample_delay(), self._deliver)

    def _deliver(self):
        if self._link.is_stalled():
            asyncio.get_running_loop().call_later(0.5, self._deliver)
            return
        data = self._in_flight.popleft()
        if self.other.closed:
            if data and not self.closed:
                # The closed remote end responds with a reset.
                self.abort()
        else:
            self.other._received.put_nowait(data)


class SimulatedLink:
    def __init__(self, dialler, listener, world):
        self.rng, self.trace = world.rng, world.trace
        self.hosts = dialler, listener
        self.endpoints = near, far = (
            Endpoint(self, listener.key, dialled=True),
            Endpoint(self, dialler.key, dialled=False),
        )
        near.other, far.other = far, near
        self._world = world

    def is_stalled(self):
        return self._world.are_partitioned(*self.hosts)

    def sample_delay(self):
        is_spike = not self._world.is_fault_free and self.rng.random() < 0.02
        return self.rng.random() * (1.2 if is_spike else self._world.latency)

    def reset(self):
        for endpoint in self.endpoints:
            endpoint.abort()
