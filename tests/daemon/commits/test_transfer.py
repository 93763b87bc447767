"""Transfers between whole nodes with real repositories, on virtual time and over links of a chosen speed."""

import asyncio
import contextlib
import json
import random
import shutil

import pytest

from covey.config.state_directory import StateDirectory
from covey.daemon.commits.service import start_commit_service
from covey.daemon.context import ServiceContext
from covey.git.repository import get_repository_key
from covey.project.approval import ApprovalStore
from covey.project.config import ProjectConfig
from covey.protocol.connection import CAPABILITIES
from tests.support.covey_peer import ScriptedCoveyPeer
from tests.support.repositories import commit_files, create_repository, run_git
from tests.support.virtual_time import anyio_backend as anyio_backend
from tests.support.waiting import wait_until_async

pytestmark = pytest.mark.anyio


class Host:
    """A cluster member with the commit service, and a clone of `origin`."""

    def __init__(self, cluster, origin, name, **settings):
        self.member = cluster.add_member(name, **settings)
        self.repository = cluster.directory / f"{name}-repository"
        run_git(cluster.directory, "clone", "--no-local", origin, self.repository)
        self.state_directory = StateDirectory(cluster.directory / name)
        self.agent = self.member.create_agent("agent", self.repository)
        self._start_service()

    def initialize(self):
        approvals = ApprovalStore(self.state_directory, get_repository_key(self.repository / ".git"))
        approvals.approve_config(ProjectConfig(), self.repository / "covey.toml", "main")

    async def complete_task(self, task_id, size=100):
        """Complete a new task that `TASK-next` depends on, with `size` incompressible bytes."""
        await self.agent.create_task(title=task_id, task_id=task_id)
        await self.agent.create_task(title=f"After {task_id}", task_id=f"{task_id}-next", deps=[task_id])
        (self.repository / task_id).write_bytes(random.randbytes(size))
        commit = commit_files(self.repository, {})
        await self.agent.complete_task(task_id=task_id)
        return commit

    def has_commit(self, commit):
        return any(self.repository.glob(f".git/refs/covey/commits/*/{commit}"))

    async def wait_for_problem(self, task_id):
        async def find_problem():
            awaited = (await self.agent.get_task(f"{task_id}-next")).get("awaitedCommits", [])
            return next((each["reason"] for each in awaited if not each.get("isArriving")), None)

        await asyncio.sleep(0.1)
        return await wait_until_async(find_problem)

    async def restart(self):
        await self.stop_service()
        await self.member.restart()
        self.agent = self.member.create_agent("agent", self.repository)
        self._start_service()

    async def stop_service(self):
        self._service.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._service

    def _start_service(self):
        context = ServiceContext(self.member.node, self.state_directory, self.member.operations, None)
        self._service = asyncio.create_task(start_commit_service(context))


@pytest.fixture
async def add_host(cluster, tmp_path):
    origin, hosts = create_repository(tmp_path / "origin", {"covey.toml": ""}), []

    def add(name, *, initialize=True, **settings):
        hosts.append(host := Host(cluster, origin, name, **settings))
        if initialize:
            host.initialize()
        return host

    yield add
    for host in hosts:
        await host.stop_service()


def list_frames(stream, kind=""):
    return [frame for frame in map(json.loads, stream.written) if frame["type"].startswith(kind)]


def count_data_bytes(stream):
    return sum(len(frame["data"]) * 3 // 4 for frame in list_frames(stream, "bundle_data"))


def limit_bandwidth(stream, bytes_per_second):
    """Give `stream` a bottleneck with an unbounded buffer in front of it, as a router has."""
    loop, free_at = asyncio.get_running_loop(), 0

    async def write(frames):
        nonlocal free_at
        data = b"".join(frames)
        stream.written += frames
        free_at = max(free_at, loop.time()) + len(data) / bytes_per_second
        loop.call_at(free_at + 0.01, stream.other._incoming.put_nowait, data)

    stream.write = write


def list_objects_and_refs(repository):
    return sorted((repository / ".git/objects").rglob("*")), run_git(repository, "for-each-ref")


async def test_transfer_fills_a_slow_link_without_delaying_leases_and_resumes(cluster, add_host):
    ada, bob = add_host("ada"), add_host("bob")
    await cluster.connect(ada.member, bob.member)
    stream, loop = cluster.streams[ada.member, bob.member], asyncio.get_running_loop()
    limit_bandwidth(stream, 1_000_000)
    commit = await ada.complete_task("large", 4_000_000)
    started_at, delays = loop.time(), []
    while loop.time() < started_at + 3:
        claimed_at = loop.time()
        assert "Confirmed" in await bob.agent.claim_task(task_id=f"lease{len(delays)}")
        delays.append(loop.time() - claimed_at)
        await asyncio.sleep(0.1)
    assert max(delays) < 0.08
    assert "large-next waits for commit" in await bob.agent.next_task(wait_seconds=0)
    run_git(ada.repository, "reset", "--hard", "HEAD^")
    small_commit = await ada.complete_task("small", 10_000)
    assert (await bob.agent.next_task(wait_seconds=1))["taskId"] == "small-next"
    assert (bob.has_commit(small_commit), bob.has_commit(commit)) == (True, False)
    sent_bytes = count_data_bytes(stream)
    assert sent_bytes > 2_000_000

    # Both restart, so the bundle is built again.
    for host in (bob, ada):
        await host.restart()
    await cluster.connect(ada.member, bob.member)
    assert (await bob.agent.next_task(wait_seconds=30))["taskId"] == "large-next"
    assert bob.has_commit(commit)
    assert sent_bytes + count_data_bytes(cluster.streams[ada.member, bob.member]) < 4_200_000
    assert not list((cluster.directory / "bob/transfers/incoming").iterdir())


async def test_commit_passes_along_a_chain_and_only_between_initialised_clones(cluster, add_host):
    ada, bob, eve = add_host("ada"), add_host("bob", initialize=False), add_host("eve")
    await cluster.connect(ada.member, bob.member)
    await cluster.connect(bob.member, eve.member)
    eve.member.trust_peer("ada")
    ada.member.trust_peer("eve")
    commit, own_commit = await ada.complete_task("first"), await bob.complete_task("own")
    assert "is not connected, and no other peer has it" in await eve.wait_for_problem("first")
    assert "has not run `covey init`" in await eve.wait_for_problem("own")
    for peer in (ada, eve):
        kinds = {frame["type"] for frame in list_frames(cluster.streams[bob.member, peer.member], "bundle")}
        assert kinds == {"bundle_error"}
    assert not bob.has_commit(commit)

    # By now Eve's backoff is minutes long.
    await asyncio.sleep(600)
    bob.initialize()
    await wait_until_async(lambda: eve.has_commit(commit) and eve.has_commit(own_commit), 5)
    commit = await ada.complete_task("second", 10_000)
    await wait_until_async(lambda: eve.has_commit(commit), 0.2)


async def test_damaged_and_oversized_bundles_change_nothing(cluster, add_host):
    ada, bob = add_host("ada"), add_host("bob", max_bundle_mb=1)
    await cluster.connect(ada.member, bob.member)
    stream, state = cluster.streams[ada.member, bob.member], list_objects_and_refs(bob.repository)
    write = stream.write

    async def write_damaged(frames):
        await write([frame.replace(b'"data":"IyB2', b'"data":"AAAA') for frame in frames])

    stream.write = write_damaged
    commit = await ada.complete_task("damaged")
    assert "does not match its digest" in await bob.wait_for_problem("damaged")
    await ada.complete_task("oversized", 1_100_000)
    assert "max_bundle_mb" in await bob.wait_for_problem("oversized")
    assert count_data_bytes(stream) < 10_000
    assert list_objects_and_refs(bob.repository) == state

    stream.write = write
    shutil.rmtree(cluster.directory / "ada/transfers")
    await wait_until_async(lambda: bob.has_commit(commit))
    # The user's own fetch ends the wait too.
    run_git(bob.repository, "fetch", ada.repository, "main")
    for _ in range(2):
        assert (await bob.agent.next_task(wait_seconds=0))["taskId"].endswith("-next")


async def test_only_a_task_commit_is_served_and_only_to_a_paired_node(cluster, add_host):
    ada = add_host("ada", auth="open")
    commit, private = await ada.complete_task("task"), commit_files(ada.repository, {"private": ""})
    project = ada.member.node.tasks.backlog.require_task("task").spec.project
    paired, guest = (
        ScriptedCoveyPeer(ada.member, "paired"),
        ScriptedCoveyPeer(ada.member, "guest", paired=False),
    )

    async def get_response(peer, **frame):
        await peer.send_frame(**frame)
        response = next(each for each in reversed(peer.get_received_frames()) if "bundle" in each["type"])
        assert response["id"] == frame["id"]
        return response.get("code") or response

    request = {"type": "bundle_request", "task": "task", "commit": commit, "project": project, "have": []}
    for peer in (paired, guest):
        await peer.connect(caps=CAPABILITIES, snapshot=None, epoch="e" * 16)
    assert await get_response(guest, id=0, **request) == "untrusted"
    for number, (changes, code) in enumerate(
        [
            ({"commit": private}, "not_a_task_commit"),
            ({"task": "task-next"}, "not_a_task_commit"),
            ({"task": "../unknown"}, "not_a_task_commit"),
            ({"project": ["0" * 12]}, "not_initialized"),
            ({"project": []}, "not_initialized"),
        ]
    ):
        assert await get_response(paired, id=number, **request | changes) == code
    (file,) = (await get_response(paired, id=9, **request))["files"]
    read = {"type": "bundle_read", "id": 9, "file": 0, "offset": 0, "length": 10}
    assert await get_response(guest, **read) == "invalid_read"
    assert (await get_response(paired, **read))["type"] == "bundle_data"
    for changes in ({"id": 0}, {"offset": file["size"]}, {"offset": 2**53}, {"file": 1}):
        assert await get_response(paired, **read | changes) == "invalid_read"


async def test_commit_behind_an_unpaired_signer_is_not_fetched(cluster, add_host):
    ada, bob, eve = add_host("ada"), add_host("bob"), add_host("eve")
    await cluster.connect(ada.member, bob.member)
    await cluster.connect(bob.member, eve.member)
    commit = await eve.complete_task("task")
    await wait_until_async(lambda: bob.has_commit(commit))
    await ada.agent.get_task("task-next")
    await asyncio.sleep(10)
    assert not list_frames(cluster.streams[ada.member, bob.member], "bundle")
    ada.member.trust_peer("eve")
    await wait_until_async(lambda: ada.has_commit(commit))


async def test_peer_without_the_capability_is_sent_no_bundle_frame(cluster, add_host):
    ada, bob = add_host("ada"), add_host("bob")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("covey.protocol.connection.CAPABILITIES", CAPABILITIES[:-1])
        await cluster.connect(ada.member, bob.member)
    await bob.complete_task("task")
    assert "fetch it with git" in await ada.wait_for_problem("task")
    # A task that names no repository may have been completed in another.
    planner = ada.member.create_agent("planner")
    await planner.create_task(title="Anywhere", task_id="anywhere")
    await planner.create_task(title="After it", task_id="anywhere-next", deps=["anywhere"])
    await asyncio.sleep(0.1)
    commit_files(bob.repository, {})
    await bob.agent.complete_task(task_id="anywhere")
    assert (await ada.agent.next_task(wait_seconds=5))["dependencies"][0]["commitMissing"]
    assert not list_frames(cluster.streams[ada.member, bob.member], "bundle")
