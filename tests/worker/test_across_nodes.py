"""Workers on a chain of real nodes: home - peer - unpaired. The first and last are not paired."""

import collections
import contextlib
import random

import pytest

from tests.support.machines import Machine
from tests.support.waiting import wait_until
from tests.support.workers import WorkerHarness, create_agent, wait_for_exit, wait_for_log


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    root = tmp_path_factory.mktemp("chain")
    machines = home, peer, unpaired = [Machine(root, label) for label in ("home", "peer", "unpaired")]
    try:
        peer.pair_with(home)
        peer.pair_with(unpaired)
        for machine in machines:
            machine.start_node()
        peer.wait_for_peers(2)
        yield machines
    finally:
        for machine in machines:
            machine.stop_node()


@pytest.fixture
def harness(chain, tmp_path):
    with contextlib.closing(WorkerHarness(chain[0], tmp_path)) as created:
        yield created


def test_three_workers_on_two_nodes_finish_fifty_tasks_though_one_is_killed(harness, chain):
    rng, expected = random.Random(5), {}
    for number in range(50):
        deps = rng.sample(sorted(expected), min(number, rng.randrange(4)))
        expected[harness.add_task(f"Add {number}", task_id=f"n{number}", deps=deps)] = number + sum(
            expected[dep] for dep in deps
        )
    # Each task adds its number to its dependencies' results. The first run of n25 hangs, to be killed.
    script = """
        echo $COVEY_TASK_ID >> runs
        if [ $COVEY_TASK_ID = n25 ] && mkdir hung; then echo $PPID > worker; echo $$ > command; sleep 60; fi
        awk -v sum=${COVEY_TASK_ID#n} '/^[0-9]+$/ { sum += $1 } END { print sum }'
    """
    gated = f"touch here.$PPID; until [ $(ls here.* | wc -l) = 3 ]; do sleep 0.02; done; {script}"
    workers = [harness.start_worker(gated, "--until-empty", machine=chain[index]) for index in (0, 1, 1)]
    killed_worker, command = harness.wait_for_pid_file("worker"), harness.wait_for_pid_file("command")
    killed_worker.kill()
    for worker in workers:
        wait_for_log(worker, -9 if worker.pid == killed_worker.pid else 0)
    wait_for_exit(command)

    runs = collections.Counter((harness.directory / "runs").read_text().split())
    assert runs == dict.fromkeys(expected, 1) | {"n25": 2}
    for machine in chain[:2]:
        with create_agent(machine, "reader") as reader:
            wait_until(lambda: not any(task.task_id in expected for task in reader.tasks()))
            tasks = [reader.task(task_id) for task_id in expected]
        assert {task.task_id: int(task.result) for task in tasks} == expected
        assert not any(task.late_results for task in tasks)
        assert len({task.completed_by.partition("/")[0] for task in tasks}) == 2


def test_task_signed_by_an_unpaired_node_is_not_run(harness, chain):
    with create_agent(chain[1], "peer") as peer, create_agent(chain[2], "unpaired") as unpaired:
        amended, answered = harness.add_task("Amended"), harness.add_task("Answered", needs="by-hand")
        dependent = harness.add_task("Fed by a unpaired's result", deps=answered)
        behind = harness.add_task("Behind an untrusted task", deps=amended)
        peer_task = peer.add_task("From a peer", needs=harness.capability).task_id
        wait_until(lambda: behind in {task.task_id for task in unpaired.tasks()})
        unpaired.update_task(amended, detail="Do something else.")
        unpaired.complete(answered, "Do something else.")
        created = unpaired.add_task("From a unpaired", needs=harness.capability).task_id
        wait_until(lambda: {created, peer_task} <= {task.task_id for task in harness.planner.tasks()})

    log = harness.run_worker("echo $COVEY_TASK_ID >> runs")
    assert (harness.directory / "runs").read_text().split() == [peer_task]
    assert "3 not wholly signed" in log
    harness.run_worker("echo $COVEY_TASK_ID >> runs", machine=chain[1])  # which is paired with both
    assert set((harness.directory / "runs").read_text().split()) == {
        peer_task,
        amended,
        dependent,
        behind,
        created,
    }


def test_removing_a_peer_is_named_as_the_reason_that_a_task_is_skipped(harness, chain):
    """Last, since it disconnects the chain."""
    home = chain[0]
    first = harness.add_task("First", needs="by-hand")
    second = harness.add_task("Second", deps=first, priority=9)
    with create_agent(chain[1], "peer") as peer:
        wait_until(lambda: first in {task.task_id for task in peer.tasks()})
        peer.complete(first)
        node = peer.address.partition("/")[0]
    wait_until(lambda: harness.get_task(first).status == "done")
    home.run_command("peers", "remove", "peer")

    assert f"Untrusted: {second}" in harness.run_worker("echo ran")
    (row,) = (row for row in home.run_command("task", "list").stdout.splitlines() if row.startswith(second))
    assert (row.split()[1], node in row) == ("untrusted", True)
    for command in ("task", "show", second), ("doctor", "--wait", "0"):
        output = home.run_command(*command, check=False).stdout
        assert f"{first} was signed by {node}" in output
        assert f"covey task edit {second} --after" in output
    home.run_command("task", "edit", second, "--after", "")
    harness.run_worker("echo ran")
    assert harness.get_task(second).result == "ran"
