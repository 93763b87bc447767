"""The hosts and network of one seed, and the faults injected into them."""

import asyncio
import hashlib
import itertools
import random
import sqlite3

from covey.protocol.hlc import DAY_MS, SECOND_MS
from tests.simulation.hosts import Host, create_empty_image
from tests.simulation.network import SimulatedLink
from tests.simulation.oracle import Oracle

CLUSTER_SIZE_WEIGHTS = {3: 58, 4: 23, 5: 8, 6: 4, 7: 2, 8: 1, 9: 1, 10: 1, 11: 1, 12: 1}
"""The percentage of seeds that use each number of nodes."""


class World:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.trace = hashlib.sha256()
        """A hash of every byte sent, so that two runs can be compared."""
        self.is_fault_free = rng.random() < 0.2
        """Delays and slightly skewed clocks only. No confirmed lease may then ever be lost."""
        self.latency = rng.choice([0.002, 0.03, 0.15])
        self.lease_seconds = rng.choice([6, 300])
        self.oracle = Oracle(self)
        self.databases = []
        (size,) = rng.choices(list(CLUSTER_SIZE_WEIGHTS), list(CLUSTER_SIZE_WEIGHTS.values()))
        self.hosts = [Host(self, f"n{number}", rng.randint(-4000, 4000)) for number in range(size)]
        self.topology = rng.choice(["line", "star", "ring", "random"] + ["full"] * (4 if size < 7 else 1))
        for one, other in self._generate_edges():
            one.neighbours.append(other)
            other.neighbours.append(one)
        self._partitioned_hosts = set()
        self._links = []
        self._late_joiners = [] if self.is_fault_free else rng.sample(self.hosts, rng.choice([0, 0, 1]))
        self.idle_seconds = 0
        """How long the scenario must pause, so that a sleeping host's leases and links can time out."""

    def start_hosts(self):
        for host in self.hosts:
            if host not in self._late_joiners:
                host.start()

    def list_running_hosts(self):
        return [host for host in self.hosts if host.node]

    def are_partitioned(self, one, other):
        is_either_asleep = not (one.awake.is_set() and other.awake.is_set())
        return is_either_asleep or (one in self._partitioned_hosts) != (other in self._partitioned_hosts)

    def dial(self, dialler, listener):
        if listener.node and not self.are_partitioned(dialler, listener):
            self._links.append(link := SimulatedLink(dialler, listener, self))
            for host, endpoint in zip(link.hosts, link.endpoints, strict=True):
                host.serve_endpoint(endpoint)

    def inject_fault(self):
        faults = {
            self._partition: 4,
            self._partitioned_hosts.clear: 2,
            self._reset_link: 2,
            self._crash: 2,
            self._crash_before_commit: 3,
            self._fail_commit: 1,
            self._back_up: 2,
            self._restore: 2,
            self._wipe: 1,
            self._jump_clock: 3,
            self._sleep: 1,
            self._join_late: 6 * len(self._late_joiners),
        }
        (fault,) = self.rng.choices(list(faults), list(faults.values()))
        if len(self.list_running_hosts()) > 1:
            self.oracle.counts[fault.__name__.strip("_").replace("clear", "heal")] += 1
            fault()

    def heal_faults(self):
        """End every fault, and set every clock right."""
        self._partitioned_hosts.clear()
        for host in self.hosts:
            host.before_next_commit = None
            host.awake.set()
            self._set_clock(host, host.normal_clock_offset)
            self._restart(host)

    async def shut_down(self):
        self._restart = lambda host: None
        await asyncio.gather(*(host.shut_down() for host in self.hosts))

    def _generate_edges(self):
        hosts = self.hosts
        if self.topology == "full":
            return itertools.combinations(hosts, 2)
        if self.topology == "star":
            return [(hosts[0], host) for host in hosts[1:]]
        if self.topology == "random":
            tree = [(self.rng.choice(hosts[:index]), hosts[index]) for index in range(1, len(hosts))]
            extra = self.rng.sample(list(itertools.combinations(hosts, 2)), 3)
            return dict.fromkeys([*tree, *extra])
        return itertools.pairwise([*hosts, hosts[0]] if self.topology == "ring" else hosts)

    def _partition(self):
        self._partitioned_hosts.clear()
        self._partitioned_hosts.update(self.rng.sample(self.hosts, self.rng.randint(1, len(self.hosts) // 2)))
        # Otherwise the links hang until they time out.
        if self.rng.random() < 0.6:
            for link in filter(SimulatedLink.is_stalled, self._links):
                link.reset()

    def _reset_link(self):
        if links := [link for link in self._links if not link.endpoints[0].closed]:
            self.rng.choice(links).reset()

    def _crash(self, host=None):
        host = host or self.rng.choice(self.list_running_hosts())
        host.crash()
        self.oracle.record_interruption(host)
        asyncio.get_running_loop().call_later(self.rng.uniform(0.01, 2), lambda: self._restart(host))
        return host

    def _restart(self, host):
        if host.node is None:
            host.start()

    def _crash_before_commit(self):
        host = self.rng.choice(self.list_running_hosts())
        host.before_next_commit = lambda: self._crash(host)

    def _fail_commit(self):
        def fail():
            self.oracle.record_interruption(host, expect_rollback=True)
            raise sqlite3.OperationalError("database or disk is full")

        host = self.rng.choice(self.list_running_hosts())
        host.before_next_commit = fail

    def _back_up(self):
        for host in self.list_running_hosts():
            host.backup = host.create_image()

    def _restore(self, image=None):
        host = self._crash()
        host.disk = image or host.backup
        self.oracle.record_disk_loss(host)

    def _wipe(self):
        self._restore(create_empty_image())

    def _join_late(self):
        self._restart(self._late_joiners.pop())

    def _sleep(self):
        host = self.rng.choice(self.list_running_hosts())
        host.awake.clear()
        self.idle_seconds = self.rng.choice([0, 0, 16, 38])
        asyncio.get_running_loop().call_later(self.idle_seconds + self.rng.uniform(0.3, 2), host.awake.set)

    def _jump_clock(self):
        max_offset = self.rng.choice(
            [9 * SECOND_MS, 50 * SECOND_MS, 200 * SECOND_MS, 2 * DAY_MS, 400 * DAY_MS]
        )
        jump_ms = self.rng.randint(-max_offset, max_offset)
        # Clocks that jump together still agree, so claims stay confirmed.
        for host in self.hosts if self.rng.random() < 0.25 else [self.rng.choice(self.hosts)]:
            self._set_clock(host, host.normal_clock_offset + jump_ms)
            if self.rng.random() < 0.3:
                delay_seconds = self.rng.uniform(0.1, 2)
                asyncio.get_running_loop().call_later(
                    delay_seconds, self._set_clock, host, host.normal_clock_offset
                )

    def _set_clock(self, host, offset):
        self.oracle.record_clock_jump(host, offset - host.clock_offset)
        host.clock_offset = offset
