"""Simulated agents. They call the same tools as real ones, and record each response in the oracle."""

import asyncio
import contextlib
import itertools

from covey.errors import CoveyError
from covey.node.tasks.outcomes import NotLeaseHolderError
from covey.protocol.canonical_json import parse_json
from covey.protocol.deletion import DELETION_PREFIX
from covey.protocol.hlc import parse_iso
from covey.protocol.ops import Actor
from covey.tools.call_context import UNLIMITED_BYTES, Caller
from covey.tools.mail import acknowledge_messages
from covey.tools.registry import OperationRegistry
from tests.simulation.hosts import SEATS
from tests.simulation.oracle import ConfirmedWrite, Grant, SentMessage, get_task_text

FILES_BY_PATTERN = {
    "src/a.py": {"src/a.py"},
    "src/*.py": {"src/a.py", "src/b.py"},
    "**/b.*": {"src/b.py", "doc/b.md"},
    "doc/": {"doc/b.md"},
}
"""The files that each pattern matches in the simulated project."""


class SimulatedAgent:
    def __init__(self, world, host, seat):
        self.host, self.seat = host, seat
        self.call_in_progress = None
        self._oracle, self._rng = world.oracle, world.rng
        self._caller = Caller(
            actor=Actor(host.id, seat), working_directory="/project", page_bytes=UNLIMITED_BYTES
        )
        self._serial = itertools.count()

    def is_idle(self):
        return (
            self.host.node
            and self.host.awake.is_set()
            and (self.call_in_progress is None or self.call_in_progress.done())
        )

    def start_action(self, action, *arguments):
        async def run_action():
            with contextlib.suppress(CoveyError):
                await action(self, *arguments)

        self.call_in_progress = self.host.spawn_task(run_action())

    async def write_new_key(self):
        name = self._generate_unique_name()
        await self._call_and_record_write(
            name, lambda node: _read_value(node, name) == name, "push_context", key=name, value=name
        )

    async def overwrite_shared_key(self):
        value = self._rng.choice([self._generate_unique_name(), None])

        def is_visible_on(node):
            newest = node.state.replica.get_cell("shared").newest.entry.hlc.rank
            return newest > stamp or (newest == stamp and _read_value(node, "shared") == value)

        call = {"value": value} if value else {}
        ops = await self._call_and_record_write(
            value, is_visible_on, "push_context" if value else "delete_context", key="shared", **call
        )
        stamp = ops[0].entry.hlc.rank

    async def add_to_set(self):
        name = self._generate_unique_name()
        await self._call_and_record_write(
            name, lambda node: name in _read_value(node, "set"), "set_add", key="set", value=name
        )

    async def add_and_remove(self):
        name = self._generate_unique_name()
        await self._call_tool("set_add", key="set", value=name)
        await asyncio.sleep(self._rng.random())
        await self._call_and_record_write(
            name, lambda node: name not in _read_value(node, "set"), "set_remove", key="set", value=name
        )

    async def write_mixed_kinds(self):
        await self._call_tool(
            self._rng.choice(["set_add", "push_context"]), key="mixed", value=self._generate_unique_name()
        )

    async def send_mail(self):
        text, receiver = self._generate_unique_name(), self._rng.choice(self.host.neighbours)
        self._oracle.messages[text] = message = SentMessage(self.host, receiver)
        await self._call_tool("send_peer_message", message=text, node_id=f"{receiver.id}/{self.seat}")
        message.may_be_lost = message.may_repeat

    async def read_mail(self):
        node = self.host.node
        self._caller.unacknowledged_seqs.clear()
        while node.agents.inbox.count_unread(self.seat):
            reply = await OperationRegistry(node).call_tool(
                self._caller, "await_peer_event", {"timeout_seconds": 0, "mail_only": True}
            )
            acknowledge_messages(node, self._caller, reply.message_seqs)
            for event in reply.result.events:
                if event.kind == "message":
                    self._oracle.messages[event.text].seqs.append(event.seq)

    async def claim_lease(self, name):
        ttl = self._rng.choice([{}, {}, {"ttl_seconds": 3}])
        # The new lease term replaces the old one.
        self._oracle.record_release(self.host, self.seat, name)
        with self._track_request() as record_grant:
            lease = (await self._call_tool("claim_task", task_id=name, **ttl)).lease
            record_grant(name, (), lease.confirmed, parse_iso(lease.expires_at) if ttl else float("inf"))
        if self._rng.random() < 0.5:
            await asyncio.sleep(self._rng.random())
            self._oracle.record_release(self.host, self.seat, name)
            await self._call_tool("release_task", task_id=name)

    async def reserve_files(self):
        await self.release_files()
        pattern = self._rng.choice(list(FILES_BY_PATTERN))
        with self._track_request() as record_grant:
            record_grant(
                "",
                FILES_BY_PATTERN[pattern],
                (await self._call_tool("reserve_files", paths=[pattern])).confirmed,
            )
        if self._rng.random() < 0.5:
            await asyncio.sleep(self._rng.random())
            await self.release_files()

    async def release_files(self):
        self._oracle.record_release(self.host, self.seat, "")
        await self._call_tool("release_files")

    async def create_task(self, name=None, **fields):
        name = name or self._generate_unique_name()
        await self._call_and_record_write(
            name,
            lambda node: node.tasks.backlog.get_task(name),
            "create_task",
            title=get_task_text(name),
            task_id=name,
            **fields,
        )

    async def create_task_with_files(self):
        await self.create_task(files=[self._rng.choice(list(FILES_BY_PATTERN))])

    async def run_next_task(self):
        with self._track_request() as record_grant:
            if (task := (await self._call_tool("next_task")).task) is None:
                return
            name = task.task_id
            patterns = self.host.node.tasks.backlog.get_task(name).spec.files
            files = [file for pattern in patterns for file in FILES_BY_PATTERN[pattern.replace("/**", "/")]]
            record_grant(name, files, task.lease.confirmed)
        await asyncio.sleep(self._rng.random())
        self._oracle.record_release(self.host, self.seat, name)
        if self._rng.random() < 0.3:
            await self.fail_task(name)
        else:
            await self.complete_task(name)

    async def edit_task(self, name):
        detail = f"edited {get_task_text(name)}"
        await self._call_and_record_write(
            f"the edit of {name}",
            lambda node: _has_task_fields(node, name, detail=detail),
            "update_task",
            task_id=name,
            detail=detail,
        )

    async def complete_task(self, name):
        """Submit a unique result. It must be kept even if the task is finished or another agent holds it."""
        result, commit = (
            f"{get_task_text(name)} by {self._generate_unique_name()}",
            self._rng.randbytes(20).hex(),
        )

        def is_kept_on(node):
            task = node.tasks.backlog.get_task(name)
            stored_results = [task.result, *(late.result for late in task.late_results)] if task else []
            return result in map(node.tasks.results.load_result, stored_results)

        def is_in_order_on(node):
            task = node.tasks.backlog.get_task(name)
            is_standing = node.tasks.results.load_result(task.result) == result
            return task.git.commit == commit if is_standing else task.completions[0].stamp.rank <= stamp.rank

        try:
            ops = await self._call_for_ops(
                "complete_task", task_id=name, result=result, git={"commit": commit}
            )
        except NotLeaseHolderError:
            ops = self._list_written_ops(name)
        self._oracle.writes.append(ConfirmedWrite(result, ops, is_kept_on, "results kept", name))
        for op in self._oracle.written_ops[self.host, self.seat]:
            if (
                op.key == f"@task/{name}"
                and self.host.node.tasks.results.load_result(op.entry.result) == result
            ):
                stamp = op.entry.hlc
                self._oracle.writes.append(
                    ConfirmedWrite(result, ops, is_in_order_on, "earliest stands", name)
                )
                break

    async def fail_task(self, name):
        await self._call_tool("fail_task", task_id=name, reason=f"flaky {get_task_text(name)}")

    async def cancel_task(self, name):
        await self._call_tool("fail_task", task_id=name, reason=get_task_text(name), outcome="cancelled")

    async def delete_task(self, name=None):
        if name := name or self._rng.choice([*self.host.node.tasks.backlog.recent] or [None]):
            ops = await self._call_for_ops("delete_tasks", task_ids=[name])
            write = ConfirmedWrite(
                f"the deletion of {name}",
                ops,
                lambda node: name in node.tasks.backlog.deleted_ids,
                "deleted for good",
            )
            # There are none if the task was already deleted.
            if any(op.key.startswith(DELETION_PREFIX) for op in ops):
                self._oracle.writes.append(write)

    async def _call_tool(self, tool, **arguments):
        await self.host.awake.wait()
        registry = OperationRegistry(self.host.node)
        return (await registry.call_tool(self._caller, tool, arguments, is_program=True)).result

    async def _call_for_ops(self, tool, **arguments):
        self._oracle.written_ops[self.host, self.seat].clear()
        await self._call_tool(tool, **arguments)
        return self._list_written_ops(arguments.get("task_id"))

    def _list_written_ops(self, task_id):
        written_ops = self._oracle.written_ops[self.host, self.seat]
        ops = [op for op in written_ops if not op.key.startswith(("@claim/", "@covey/files/"))]
        # A task's record is visible only if the task also survives a wipe.
        return ops + (self.host.node.state.replica.get_cell(f"@task/{task_id}").ops if task_id else [])

    async def _call_and_record_write(self, description, is_visible_on, tool, **arguments):
        ops = await self._call_for_ops(tool, **arguments)
        write = ConfirmedWrite(
            f"{tool} {description}", ops, is_visible_on, task_id=arguments.get("task_id", "")
        )
        self._oracle.writes.append(write)
        return ops

    @contextlib.contextmanager
    def _track_request(self):
        oracle = self._oracle
        links, notices = oracle.get_links(), oracle.notice_counts[self.host, self.seat]

        def record_grant(lease, files, confirmed, *until):
            # If a notice arrived during the call, the grant may already be lost.
            if oracle.notice_counts[self.host, self.seat] == notices:
                oracle.record_grant(
                    Grant(self.host, self.seat, lease, frozenset(files), confirmed, *until), links
                )

        yield record_grant

    def _generate_unique_name(self):
        return f"{self.host.name}.{self.seat}.{next(self._serial)}"


def create_agents(world):
    return [SimulatedAgent(world, host, seat) for host in world.hosts for seat in SEATS]


def _read_value(node, key):
    return parse_json(node.state.document.get(key) or b"null")


def _has_task_fields(node, task_id, **fields):
    task = node.tasks.backlog.get_task(task_id)
    return task and all(getattr(task, name) == value for name, value in fields.items())
