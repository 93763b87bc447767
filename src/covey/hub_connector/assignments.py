"""One seat's hub assignments. Tools record state changes here, and the seat's session sends them."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import msgspec

from covey.concurrency.notifier import compute_deadline, get_loop_time
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.hub_connector import commits, files, task_files
from covey.hub_connector.assignment_store import (
    IN_PROGRESS_STATES,
    AssignmentState,
    AssignmentStore,
    LocalAssignment,
)
from covey.hub_connector.file_merge import merge_hub_changes
from covey.hub_connector.task_directory import create_task_directory
from covey.hubclient import sealed
from covey.hubclient.client import HubClient, HubRefusal
from covey.hubclient.fields import Json
from covey.hubclient.files import Attachment
from covey.hubclient.nodes import NODE_REMOVED
from covey.hubclient.tasks import AssignmentView, TaskView
from covey.node.node import Node
from covey.node.state.journal import JournalEntry
from covey.protocol.canonical_json import replace_surrogates
from covey.protocol.delivery import GitState

_ACTIVE_STATUSES = ("pending", "accepted", "in_progress")
_MAX_REJECTIONS = 3
_POLL_INTERVAL_SECONDS = 10
_RECLAIM_COOLDOWN_SECONDS = 2
_MAX_REASON_LENGTH = 4000
_SEALED_WAIT_MS = 25_000
_CONFLICT_NOTICE = (
    "Another step changed the same files meanwhile. Your work is still in the directory, merged with theirs. "
    "Resolve these conflicts, and then give your result again:"
)


class AssignmentManager:
    """Claims hub tasks for one seat, delivers their results and reconciles them with the hub."""

    def __init__(
        self, node: Node, state_directory: StateDirectory, seat: str, claiming_task_ids: set[str]
    ) -> None:
        """`claiming_task_ids` is shared by this node's seats, and holds the tasks with a claim in flight."""
        self.store = AssignmentStore(node.store, state_directory, seat)
        self.may_have_new_tasks = True
        """The hub may have a task that the last poll did not return."""
        self.needs_reconcile = True
        """The hub's list of this seat's assignments may differ from the local one."""
        self.requester_directory: str | None = None
        """The requesting agent's working directory while a claim is pending, otherwise None."""
        self.is_downloading = False
        """A task has been claimed, and is not ready until its files have arrived."""
        self._node, self._state_directory, self._seat, self._claiming_task_ids = (
            node,
            state_directory,
            seat,
            claiming_task_ids,
        )
        self._next_poll_at = 0.0
        self._untracked_assignments: list[AssignmentView] = []
        self._cooldown_deadlines: dict[str, float] = {}
        self._notified_assignment_ids: set[str] = set()
        self._offered_task_ids: set[str] = set()

    @property
    def should_poll(self) -> bool:
        return (
            self.may_have_new_tasks or bool(self._offered_task_ids) or get_loop_time() >= self._next_poll_at
        )

    def take_ready_assignment(self) -> LocalAssignment | None:
        ready = self.store.list_by_state("ready")
        return self.store.save_assignment(ready[0], state="held") if ready else None

    async def queue_completion(
        self, record: LocalAssignment, result: Json, redact: Callable[[bytes], bytes]
    ) -> bool:
        """Queue `result` and the task's changed files for delivery, with `redact` applied to each file.

        Return False if the task was lost while they were read.
        """

        def read_changed_files() -> list[Attachment]:
            rule_sets = record.assignment.task.ignore_rules or []
            attachments = task_files.collect_changes(Path(record.directory), record.inputs, rule_sets)
            return [files.redact_attachment(attachment, redact) for attachment in attachments]

        is_over_limit = is_final = False
        try:
            attachments, error_message = await asyncio.to_thread(read_changed_files), ""
        except (CoveyError, OSError) as error:
            attachments, error_message = [], f"The files in its directory cannot be sent. {error}"
            # The agent was told of the limit and still exceeds it, so the task itself needs more.
            is_over_limit = isinstance(error, CoveyError) and error.code == "limit_exceeded"
            is_final = is_over_limit and record.has_exceeded_limit
        if (record := self.store.by_task_id[record.task_id]).state not in IN_PROGRESS_STATES:
            return False
        record = msgspec.structs.replace(record, result=result, has_exceeded_limit=is_over_limit)
        if error_message:
            self._reject_result(record, error_message, is_final=is_final)
        elif names := task_files.list_files_with_markers(attachments, record.conflicts):
            self._reject_unresolved_conflicts(record, names)
        else:
            self.store.save_assignment(record, state="completing", produced=attachments, conflicts={})
        return True

    def queue_commit(
        self, record: LocalAssignment, result: Json, git: GitState | None, redact: Callable[[bytes], bytes]
    ) -> bool:
        """Queue the `result` of a repository step for delivery, with the bundle and the diffs of `git`."""
        directory, task = Path(record.bundle_directory), record.assignment.task
        produced = commits.read_result_bundle(directory, task, git)
        produced += commits.read_result_diffs(directory, task, git, redact)
        self.store.save_assignment(record, state="completing", result=result, produced=produced, git=git)
        return True

    async def trigger_sealed_task(self, hub: HubClient, record: LocalAssignment) -> None:
        """Ask the hub to execute a sealed task, which needs no agent."""
        request = {"task_id": record.task_id, "wait_ms": _SEALED_WAIT_MS}
        route, progress = "POST /a2a/privacy/subtask/execute", None
        try:
            while not (progress and progress.finished):
                progress = await hub.call(route, request, sealed.Triggered, wait_ms=_SEALED_WAIT_MS)
        except HubRefusal as error:
            self.queue_failure(record, error.problem)
        else:
            self.store.save_assignment(
                record, state="completing", result=f"Triggered {progress.total} sealed runs."
            )

    def queue_failure(self, record: LocalAssignment, reason: str, *, is_final: bool = False) -> None:
        """With `is_final`, the hub does not offer a goal's step again."""
        reason = replace_surrogates(reason)[-_MAX_REASON_LENGTH:]
        self.store.save_assignment(record, state="failing", reason=reason, is_final_failure=is_final)

    def queue_release(self, record: LocalAssignment, reason: str = "") -> None:
        reason = replace_surrogates(reason)[-_MAX_REASON_LENGTH:]
        self.store.save_assignment(record, state="releasing", reason=reason)

    def queue_question(self, record: LocalAssignment, question: str) -> None:
        self.store.save_assignment(record, state="asking", reason="", question=replace_surrogates(question))

    def record_offer(self, task_id: str) -> None:
        self.may_have_new_tasks |= bool(self._offered_task_ids)
        self._offered_task_ids = {task_id}

    def record_assignment(self, assignment_id: str) -> None:
        self._notified_assignment_ids.add(assignment_id)

    async def send_pending_updates(self, hub: HubClient) -> None:
        """Send queued completions, failures and releases. These calls are idempotent, so a lost response is
        harmless.
        """
        await self._node.store.wait_for_commit()
        for record in self.store.list_by_state("completing"):
            while (record := self.store.by_task_id[record.task_id]).state == "completing":
                await self._deliver_result(hub, record)
        for record in self.store.list_by_state("failing"):
            is_final = False
            with _suppress_non_credential_errors():
                reply = await hub.fail(record.assignment.id, record.reason, is_final=record.is_final_failure)
                is_final = reply.task.phase == "failed"
            self.store.finish_assignment(record, "failed" if is_final else "given_up", record.reason)
            self._cooldown_deadlines[record.task_id] = compute_deadline(_RECLAIM_COOLDOWN_SECONDS)
        for record in self.store.list_by_state("releasing"):
            with _suppress_non_credential_errors():
                await hub.release(record.assignment.id, record.reason)
            self.store.finish_assignment(record, "given_up", is_paused=not record.conflicts)
        for record in self.store.list_by_state("asking"):
            phase = ""
            with _suppress_non_credential_errors():
                phase = (await hub.ask_owner(record.assignment.id, record.question)).task.phase
            # Only a goal can be suspended. Any other run counts the question as a failure.
            reason = "" if phase == "needs_input" else record.question
            state: AssignmentState = "failed" if phase == "failed" else "given_up"
            self.store.finish_assignment(record, state, reason, is_paused=not (reason or record.conflicts))

    async def reconcile_with_hub(self, hub: HubClient) -> None:
        """Find the assignments that the hub has revoked, and those whose claim response was lost."""
        known_ids = {record.assignment.id for record in self.store.by_task_id.values()}
        self.needs_reconcile |= bool(self._notified_assignment_ids - known_ids)
        self._notified_assignment_ids.clear()
        if not self.needs_reconcile:
            return
        self.needs_reconcile = False
        try:
            remote_assignments = {
                assignment.id: assignment
                for assignment in await hub.assignments()
                if assignment.status in _ACTIVE_STATUSES
            }
        except CoveyError:
            self.needs_reconcile = True
            raise
        self._untracked_assignments = [
            assignment for assignment in remote_assignments.values() if assignment.id not in known_ids
        ]
        self.may_have_new_tasks |= bool(self._untracked_assignments)
        for record in self.store.list_by_state(*IN_PROGRESS_STATES):
            if record.assignment.id not in remote_assignments:
                self._mark_lost(record, "The hub has cancelled it, or its time ran out.")
            else:
                self.update_instructions(remote_assignments[record.assignment.id].task)

    def update_instructions(self, task: TaskView) -> None:
        """Copy the instructions of `task`, which is the hub's current view, to its local assignment."""
        record = self.store.by_task_id[task.id]
        stored = record.assignment.task
        if (stored.instructions, stored.parent_instruction) != (task.instructions, task.parent_instruction):
            stored.instructions, stored.parent_instruction = task.instructions, task.parent_instruction
            self.store.save_assignment(record)

    async def release_untracked(self, hub: HubClient) -> None:
        while self._untracked_assignments:
            with _suppress_non_credential_errors():
                await hub.release(self._untracked_assignments[-1].id)
            self._untracked_assignments.pop()

    async def claim_next_task(self, hub: HubClient, *, is_allowed: bool) -> None:
        if (parent_directory := self.requester_directory) is None:
            return
        try:
            candidate_ids = await self._list_candidate_tasks(hub) if is_allowed else []
            while candidate_ids:
                if (
                    task_id := candidate_ids.pop(0)
                ) not in self._claiming_task_ids and await self._claim_task(hub, task_id, parent_directory):
                    self.may_have_new_tasks |= bool(candidate_ids)
                    return
        except BaseException:
            self.may_have_new_tasks = self.needs_reconcile = True
            raise
        finally:
            self.requester_directory, self.is_downloading = None, False

    async def _list_candidate_tasks(self, hub: HubClient) -> list[str]:
        if self._untracked_assignments:
            return [self._untracked_assignments.pop().task_id]
        now, offered, self._offered_task_ids = get_loop_time(), self._offered_task_ids, set()
        # If the only change is one offered task, claim it without listing the available work.
        if offered and not (
            self.may_have_new_tasks or now >= self._next_poll_at or offered & self._cooldown_deadlines.keys()
        ):
            return list(offered)
        self.may_have_new_tasks, self._next_poll_at = False, now + _POLL_INTERVAL_SECONDS
        self._cooldown_deadlines = {
            task_id: deadline for task_id, deadline in self._cooldown_deadlines.items() if deadline > now
        }
        self._next_poll_at = min([self._next_poll_at, *self._cooldown_deadlines.values()])
        task_ids = [task.id for task in await hub.available_work() if task.id not in self._cooldown_deadlines]
        # Shuffle the rest, or workers that lost the best match would contend again for each following task.
        return [*task_ids[:1], *random.sample(task_ids[1:], len(task_ids[1:]))]

    async def _claim_task(self, hub: HubClient, task_id: str, parent_directory: str) -> bool:
        self._claiming_task_ids.add(task_id)
        assignment = None
        try:
            with _suppress_non_credential_errors():
                assignment = await hub.claim(task_id)
        finally:
            self._claiming_task_ids.discard(task_id)
        if assignment is None:
            return False
        if assignment.task.role == sealed.SEALED_ROLE:
            self.store.save_assignment(LocalAssignment(assignment=assignment, state="triggering"))
            return True
        is_attached = self._seat in self._node.agents.seats.attached
        if assignment.task.repository:
            record = LocalAssignment(assignment=assignment, was_attached=is_attached)
            return await self._save_after_download(
                hub, record, "commits", self._download_bundles(hub, record)
            )
        if resumed := self.store.resume_paused_work(assignment, parent_directory):
            self.store.save_assignment(resumed, was_attached=is_attached)
            return True
        try:
            task_directory = create_task_directory(parent_directory or self._state_directory.path)
        except OSError:
            task_directory = create_task_directory(self._state_directory.path)
        self.is_downloading = True
        record = LocalAssignment(
            assignment=assignment, was_attached=is_attached, directory=str(task_directory)
        )
        download = task_files.download_inputs(
            hub, task_id, assignment.task.files or [], task_directory, record.inputs
        )
        return await self._save_after_download(hub, record, "files", download)

    async def _download_bundles(self, hub: HubClient, record: LocalAssignment) -> None:
        record.bundle_directory = str(directory := commits.create_bundle_directory(self._state_directory))
        await commits.download_bundles(hub, record.assignment.task, directory)

    async def _save_after_download(
        self, hub: HubClient, record: LocalAssignment, subject: str, download: Awaitable[None]
    ) -> bool:
        """Save `record` once `download` has fetched its `subject`, or else fail its task and return False."""
        try:
            await download
        except (OSError, HubRefusal) as error:
            self.queue_failure(record, f"Its {subject} could not be fetched: {error}")
            await self.send_pending_updates(hub)
            return False
        except BaseException:
            self.store.clean_up_directory(record)
            raise
        self.store.save_assignment(record)
        return True

    async def _deliver_result(self, hub: HubClient, record: LocalAssignment) -> None:
        try:
            receipt = await hub.complete(record.assignment.id, record.result, record.produced, git=record.git)
        except HubRefusal as error:
            if is_credential_error(error):
                raise
            if error.code == "files_changed":
                await self._merge_hub_changes(hub, record, error)
            elif error.code == "artifact_limit":
                self.queue_failure(record, error.problem, is_final=True)
            elif error.status in (400, 413):
                self._reject_result(record, str(error))
            else:
                self._mark_lost(record, f"The hub refused its result. {error.problem}")
            return
        if receipt.status == "completed":
            self.store.finish_assignment(record, "done")
        elif receipt.rounds_left == 0:
            reason = f"Its last try was sent back too: {' '.join(receipt.feedback)}"
            # The hub has already ended the assignment. Reporting the failure reveals whether it was final.
            self.queue_failure(record, reason)
        else:
            self._reject_result(record, " ".join(receipt.feedback))

    async def _merge_hub_changes(self, hub: HubClient, record: LocalAssignment, refusal: HubRefusal) -> None:
        """Queue the result again on the hub's current files or, if they conflict, return it to the agent."""
        inputs = task_files.TaskInputs(dict(record.input_fingerprints), dict(record.input_versions))
        try:
            merge = await merge_hub_changes(
                hub, record.task_id, Path(record.directory), inputs, record.produced
            )
        except (OSError, HubRefusal) as error:
            self.queue_failure(record, f"Its files could not be merged with another task's: {error}")
            return
        if merge is None:
            self.queue_failure(record, refusal.problem)
            return
        record = msgspec.structs.replace(
            record,
            input_fingerprints=inputs.fingerprints,
            input_versions=inputs.versions,
            conflicts=merge.conflicts,
        )
        if not merge.conflicts:
            self.store.save_assignment(record, produced=merge.changes)
            return
        # This uses no attempt. It cannot repeat forever, since each time another task has completed.
        lines = [_CONFLICT_NOTICE, *(f"- {name}: {remedy}." for name, remedy in merge.conflicts.items())]
        reason = "\n".join(lines)[:_MAX_REASON_LENGTH]
        self.store.save_assignment(record, state="ready", reason=reason, result=None, produced=[])

    def _reject_unresolved_conflicts(self, record: LocalAssignment, names: list[str]) -> None:
        feedback = f"These files still have conflict markers: {', '.join(names)}"
        if record.times_sent_back + 1 < _MAX_REJECTIONS:
            self._reject_result(record, feedback)
        else:
            # A script cannot resolve a conflict, but it can run again on the current files.
            self.store.save_assignment(record, state="releasing", reason=feedback)

    def _reject_result(self, record: LocalAssignment, feedback: str, *, is_final: bool = False) -> None:
        # The hub does not count results that never reached it, so without this limit a script could loop
        # forever.
        rejection_count, reason = (
            record.times_sent_back + 1,
            f"The result was sent back: {feedback}"[:_MAX_REASON_LENGTH],
        )
        if rejection_count < _MAX_REJECTIONS and not is_final:
            self.store.save_assignment(
                record,
                state="ready",
                reason=reason,
                times_sent_back=rejection_count,
                result=None,
                produced=[],
            )
        else:
            self.queue_failure(record, reason, is_final=is_final)

    def _mark_lost(self, record: LocalAssignment, reason: str) -> None:
        record = self.store.finish_assignment(record, "lost", reason)
        text = f'You no longer hold "{record.task_id}". {record.reason}{record.format_kept_notice()}'
        self._node.agents.inbox.send_notice(
            self._seat, JournalEntry("lease_lost", None, task_id=record.task_id, text=text)
        )


def is_credential_error(error: HubRefusal) -> bool:
    return error.code.startswith("node_secret") or error.code == NODE_REMOVED


@contextlib.contextmanager
def _suppress_non_credential_errors() -> Iterator[None]:
    """Ignore a rejection that only means that the task's state has changed."""
    try:
        yield
    except HubRefusal as error:
        if is_credential_error(error):
            raise
