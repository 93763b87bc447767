"""Runs one seed: agents act while faults are injected, then faults are healed and invariants checked."""

import asyncio
import contextlib
import functools
import logging
from unittest import mock

import msgspec

from covey.node.replication import connection, sender
from covey.node.tasks import results
from covey.protocol import identity, signatures
from tests.simulation.agents import SimulatedAgent, create_agents
from tests.simulation.oracle import InvariantViolation
from tests.simulation.world import World
from tests.support.virtual_time import VirtualTimeLoop

STEP_COUNT = 16
SOLO_ACTION_WEIGHTS = {
    SimulatedAgent.write_new_key: 3,
    SimulatedAgent.overwrite_shared_key: 2,
    SimulatedAgent.add_to_set: 1,
    SimulatedAgent.add_and_remove: 1,
    SimulatedAgent.write_mixed_kinds: 2,
    SimulatedAgent.send_mail: 5,
    SimulatedAgent.read_mail: 2,
    SimulatedAgent.create_task: 1,
    SimulatedAgent.create_task_with_files: 2,
    SimulatedAgent.delete_task: 1,
}
TASK_RACES = [
    [SimulatedAgent.edit_task, SimulatedAgent.complete_task, SimulatedAgent.fail_task],
    [SimulatedAgent.complete_task] * 3,
    [SimulatedAgent.complete_task, SimulatedAgent.cancel_task, SimulatedAgent.complete_task],
    [SimulatedAgent.complete_task, SimulatedAgent.delete_task, SimulatedAgent.edit_task],
]
"""The actions that several agents take on one task at the same time."""


def simulate_seed(seed):
    """Run `seed` and return a digest of all traffic and the event counts. Raises InvariantViolation."""
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner, contextlib.ExitStack() as exit_stack:
        logging.disable()
        exit_stack.callback(logging.disable, logging.NOTSET)
        world = runner.run(_run_world(seed, exit_stack))
    return world.trace.hexdigest(), world.oracle.counts


async def _run_world(seed, exit_stack):
    world = World(seed)
    asyncio.get_running_loop().set_exception_handler(
        lambda _, context: world.oracle.errors.append(context.get("exception") or InvariantViolation(context))
    )
    for module, name, value in _iter_patches(world.rng):
        exit_stack.enter_context(mock.patch.object(module, name, value))
    exit_stack.callback(lambda: [database.close() for database in world.databases])
    try:
        await Scenario(world).run()
    finally:
        await world.shut_down()
    return world


def _iter_patches(rng):
    # Cached, because every node verifies the same signatures.
    yield signatures, "verify_signature", functools.cache(identity.verify_signature)
    # Tiny limits reach, in a few ops, states that otherwise take thousands.
    if rng.random() < 0.3:
        yield connection, "_HIGH_WATER_BYTES", 100
    if rng.random() < 0.3:
        yield sender, "MAX_OFFER_OPS", 4
        yield sender, "_MAX_DEFERRED_OPS", 6
    if rng.random() < 0.2:
        yield results, "MAX_INLINE_RESULT_SIZE", 0


class Scenario:
    def __init__(self, world):
        self._world, self._rng, self._oracle = world, world.rng, world.oracle
        self._agents = create_agents(world)
        self._raced_task = None

    async def run(self):
        world, rng = self._world, self._rng
        world.start_hosts()
        await asyncio.sleep(1.5 if world.is_fault_free else rng.random())
        # A slow run exceeds the timeouts and grace periods.
        mean_delay = 1.5 if rng.random() < 0.04 else 0.2
        for step in range(STEP_COUNT):
            self._start_actions(step)
            if not world.is_fault_free and rng.random() < 0.3:
                # Inject the fault while that action is in progress.
                await self._sleep_and_check(rng.random() * 3 * world.latency)
                world.inject_fault()
            idle_seconds, world.idle_seconds = world.idle_seconds, 0
            await self._sleep_and_check(idle_seconds + rng.expovariate(1 / mean_delay))
        world.heal_faults()
        await self._check_convergence()
        for agent in self._agents:
            await agent.read_mail()
        self._oracle.check_final_state()
        self._oracle.counts.update([f"{len(world.hosts)} nodes", world.topology])

    def _start_actions(self, step):
        rng = self._rng
        idle_agents = [agent for agent in self._agents if agent.is_idle()]
        racers = rng.sample(idle_agents, min(len(idle_agents), rng.randint(2, 3)))
        kind = rng.random()
        if kind < 0.62:
            for agent in racers[:1]:
                agent.start_action(
                    *rng.choices(list(SOLO_ACTION_WEIGHTS), list(SOLO_ACTION_WEIGHTS.values()))
                )
        elif kind < 0.85:
            lock = SimulatedAgent.claim_lease, f"lock{rng.randrange(2)}"
            race = rng.choice(
                [lock, lock, (SimulatedAgent.reserve_files,), (SimulatedAgent.run_next_task,), None]
            )
            for agent in racers:
                agent.start_action(
                    *race or rng.choice([(SimulatedAgent.reserve_files,), (SimulatedAgent.run_next_task,)])
                )
        elif self._raced_task:
            for agent, action in zip(racers, rng.choice(TASK_RACES), strict=False):
                agent.start_action(action, self._raced_task)
            self._raced_task = None
        for agent in racers[-1:]:
            if self._raced_task is None and agent.is_idle():
                self._raced_task = f"raced{step}"
                agent.start_action(
                    functools.partial(SimulatedAgent.create_task, needs=["nobody"]), self._raced_task
                )

    async def _sleep_and_check(self, seconds):
        await asyncio.sleep(seconds)
        if self._oracle.errors:
            raise self._oracle.errors[0]

    async def _check_convergence(self):
        hosts = self._world.hosts
        await self._wait_for_convergence()
        # Each node's next tick notices its clock and scrubs its disk. Overlapping reservations take longer.
        await self._sleep_and_check(3.2 if len(hosts[0].node.reservations.index.by_key) > 1 else 1.1)
        await self._wait_for_convergence()
        sampled = self._rng.choice(hosts)
        reloaded, _ = sampled.load_node(sampled.create_image())
        views = [_snapshot_state(node) for node in [*(host.node for host in hosts), reloaded]]
        for name, view in zip([*hosts, f"{sampled} reloaded"], views, strict=True):
            if differences := [(a, b) for a, b in zip(views[0], view, strict=True) if a != b]:
                raise InvariantViolation(f"convergence: {hosts[0]} and {name} show {differences[0]}")

    async def _wait_for_convergence(self):
        nodes = [host.node for host in self._world.hosts]
        for _ in range(200):
            # A commit can write a pending restatement, which must converge too.
            for node in nodes:
                node.store.commit()
            if (
                all(agent.is_idle() for agent in self._agents)
                and not any(
                    node.agents.outbox.count_pending() or node.replication.peer_manager.is_receiving_history()
                    for node in nodes
                )
                and len(
                    {tuple(node.store.read("SELECT key, id FROM ops ORDER BY key, id")) for node in nodes}
                )
                == 1
            ):
                return
            await self._sleep_and_check(0.3)
        raise InvariantViolation("convergence: ops or mail were still outstanding a minute after the healing")


def _snapshot_state(node):
    # Each node evicts on its own schedule.
    node.tasks.backlog.evict_old_tasks()
    node.tasks.leases.evict_old_leases()
    tasks = [
        msgspec.structs.replace(task, seq=0, signers=set(task.signers), entry=None)
        for task in node.tasks.backlog.recent.values()
    ]
    files = {
        key: (reservation.holder, reservation.record)
        for key, reservation in node.reservations.index.by_key.items()
    }
    return (
        list(node.state.document.items()),
        {name: (lease.holder, lease.claim) for name, lease in node.tasks.leases.recent.items()},
        node.tasks.backlog.get_digest(),
        tasks,
        files,
    )
