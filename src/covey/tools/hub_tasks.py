"""A joined hub as a task source."""

import asyncio

from msgspec import UNSET
from msgspec.structs import asdict

from covey.concurrency.notifier import compute_deadline, get_loop_time
from covey.errors import CoveyError
from covey.hub_connector.agent_session import AgentSession
from covey.hub_connector.assignment_store import IN_PROGRESS_STATES, UNSENT_STATES, LocalAssignment
from covey.hub_connector.connector import HUB_TIMEOUT_SECONDS, HubConnector
from covey.hubclient import tasks as api
from covey.hubclient.client import HubUnreachable
from covey.hubclient.prompts import find_earlier_result, prompt
from covey.hubclient.runs import AttemptUsage, Outlook
from covey.operations import table
from covey.operations.delivery import SuspendTask
from covey.operations.results import (
    Assignment,
    Handover,
    LeaseView,
    NextWork,
    Released,
    TaskChanged,
    Tasks,
    TaskView,
)
from covey.operations.usage import BudgetStatus, RecordUsage
from covey.protocol.canonical_json import compute_short_hash, encode_compact, replace_surrogates
from covey.protocol.ops import TaskStatus
from covey.protocol.supervision import TaskInstruction
from covey.tools.call_context import UNLIMITED_BYTES, UNTRUSTED_TEXT_NOTICE, Caller, Reply
from covey.tools.pagination import fill_page, paginate_text, parse_offset, truncate_text
from covey.tools.task_views import fit_instructions

_STATUS_BY_HUB_STATUS: dict[str, TaskStatus] = {
    "completed": "done",
    "failed": "failed",
    "cancelled": "cancelled",
    "expired": "cancelled",
}
_MAX_ATTACHMENT_NAMES = 30
_ASSIGNMENT_NOTICE = f"Follow `detail`, and correct what `lastError` says. {UNTRUSTED_TEXT_NOTICE}"
_HUB_WORK_DISABLED = "This node's operator has not let it take the hub's tasks."
_COMMAND_TIMEOUT_SECONDS = 1


class HubTaskSource:
    """Implements `TaskSource` for the tasks of the hub that `connector` reaches."""

    def __init__(self, connector: HubConnector) -> None:
        self._connector = connector

    def has_task(self, caller: Caller, task_id: str) -> bool:
        agent_session = self._connector.sessions.get(caller.seat)
        return agent_session is not None and task_id in agent_session.assignments.store.by_task_id

    def can_resolve(self, task_id: str) -> bool:
        # A mistyped backlog ID must not be sent to the hub, or wait for it.
        return api.is_task_id(task_id)

    def start_search(self, caller: Caller, call: table.NextTask) -> _HubSearch:
        return _HubSearch(self._connector, caller, call)

    async def complete_task(self, caller: Caller, call: table.CompleteTask) -> Reply[TaskChanged]:
        assignment = self._require_assignment(caller, call.task_id)
        work = self._connector.ensure_session(caller.seat).assignments
        has_result, saved_note = call.result not in (UNSET, None), ""
        if assignment.state in IN_PROGRESS_STATES and not has_result:
            raise CoveyError("A hub task needs a result.", code="result_required")
        is_accepted = assignment.state in IN_PROGRESS_STATES and (
            work.queue_commit(assignment, call.result, call.git, caller.redactor.redact_bytes)
            if assignment.bundle_directory
            else await work.queue_completion(assignment, call.result, caller.redactor.redact_bytes)
        )
        if has_result and not is_accepted and assignment.state not in ("done", "completing"):
            saved_note = f" {work.store.save_undelivered_result(assignment.task_id, call.result)}"
        assignment = await self._wait_until_reported(caller, assignment)
        if assignment.state not in ("done", "completing"):
            message = f'"{assignment.task_id}" is not done. {assignment.reason}{saved_note}'
            message += assignment.format_kept_notice()
            details: dict[str, object] = {"task_id": assignment.task_id}
            if assignment.conflicts:
                details["conflicts"] = list(assignment.conflicts)
            if assignment.state in IN_PROGRESS_STATES:
                hint = "Correct it, and call complete_task again."
                raise CoveyError(message, code="result_rejected", hint=hint, details=details)
            raise CoveyError(message, code="assignment_ended", details=details)
        pending_text = "The hub is not answering. The result is saved, and will be delivered when it does."
        text = f'Completed "{assignment.task_id}".' if assignment.state == "done" else pending_text
        return Reply(
            TaskChanged(task=_build_status_view(caller, assignment)), text + assignment.format_kept_notice()
        )

    async def fail_task(self, caller: Caller, call: table.FailTask) -> Reply[TaskChanged]:
        assignment = self._require_assignment(caller, call.task_id)
        assignment = await self._return_assignment(caller, assignment, call.reason, is_failure=True)
        return Reply(
            TaskChanged(task=_build_status_view(caller, assignment)),
            f'"{assignment.task_id}" goes back to the hub.{assignment.format_kept_notice()}',
        )

    async def release_task(self, caller: Caller, call: table.ReleaseTask) -> Reply[Released]:
        assignment = self._require_assignment(caller, call.task_id)
        assignment = await self._return_assignment(caller, assignment, call.reason, is_failure=False)
        text = f'Released "{assignment.task_id}".{assignment.format_kept_notice()}'
        return Reply(Released(released=[assignment.task_id]), text)

    async def report_usage(self, caller: Caller, call: RecordUsage) -> BudgetStatus | None:
        report = AttemptUsage(call.task_id, call.attempt_id, call.record.usage, call.reservation)
        try:
            spending = await self._connector.usage_forwarder.send_report(caller.seat, report)
        except HubUnreachable:
            return None
        if spending is None:
            return BudgetStatus()
        return BudgetStatus(
            budget=spending.budget, other_usage=spending.usage, allowance_usd=spending.allowance_usd
        )

    async def suspend_task(self, caller: Caller, call: SuspendTask) -> Reply[TaskChanged]:
        assignment = self._require_assignment(caller, call.task_id)
        if assignment.state in IN_PROGRESS_STATES:
            self._connector.ensure_session(caller.seat).assignments.queue_question(assignment, call.question)
        assignment = await self._wait_until_reported(caller, assignment)
        return Reply(
            TaskChanged(task=_build_status_view(caller, assignment)),
            f'"{assignment.task_id}" goes back to the hub.{assignment.format_kept_notice()}',
        )

    async def list_tasks(self, caller: Caller, call: table.ListTasks) -> Tasks:
        agent_session = self._connector.ensure_session(caller.seat)
        views = [
            _build_status_view(caller, assignment)
            for assignment in agent_session.assignments.store.by_task_id.values()
        ]
        views = [view for view in views if view.held_by_you or view.status == "done"]
        forecast, lacks_hub_tasks = Outlook(is_work_coming=False), False
        if not call.mine and call.status in ("open", "all"):
            # A command takes its user's runs from the mirror, so it can do without the other owners' tasks.
            timeout = _COMMAND_TIMEOUT_SECONDS if caller.is_command and not caller.is_worker else None
            try:
                async with asyncio.timeout(timeout), self._connector.use_client(caller.seat) as hub:
                    views += map(_build_summary_view, await hub.open_tasks())
                    if caller.is_worker and agent_session.takes_work and not agent_session.barred_reason:
                        forecast = await hub.call("GET /a2a/work/outlook", None, Outlook)
            except HubUnreachable, TimeoutError:
                lacks_hub_tasks = caller.is_command
        page, _ = fill_page(
            (view for view in views if call.status in (view.status, "all")), caller.page_bytes
        )
        assignments = agent_session.assignments
        has_claimed_task = assignments.is_downloading or bool(assignments.store.list_by_state("ready"))
        counts = {"hub_under_way": int(forecast.is_work_coming or has_claimed_task), "hub": len(page)}
        counts = {name: count for name, count in counts.items() if count}
        return Tasks(tasks=page, counts=counts, lacks_hub_tasks=lacks_hub_tasks)

    async def get_task(self, caller: Caller, task_id: str, cursor: str | None) -> Reply:
        assignment = self._connector.ensure_session(caller.seat).assignments.store.by_task_id.get(task_id)
        # A worker needs the outcome of its own attempt immediately, whatever has happened to the task since.
        if assignment and (assignment.state in (*IN_PROGRESS_STATES, *UNSENT_STATES) or caller.is_worker):
            task, view = assignment.assignment.task, _build_status_view(caller, assignment)
        else:
            async with self._connector.use_client(caller.seat) as hub:
                view = _build_summary_view(task := await hub.task(task_id))
        if cursor:
            return paginate_text(replace_surrogates(prompt(task)), parse_offset(cursor), caller.page_bytes)
        _add_description(view, task, caller.page_bytes // 2)
        return Reply(Tasks(tasks=[view], note_on_content=UNTRUSTED_TEXT_NOTICE))

    def is_holder(self, caller: Caller, task_id: str) -> bool:
        return self.has_task(caller, task_id) and self._require_assignment(caller, task_id).state == "held"

    def list_instructions(self, caller: Caller, task_id: str) -> list[TaskInstruction]:
        assignment = self._require_assignment(caller, task_id)
        return [*_list_hub_instructions(assignment.assignment.task), *assignment.user_instructions]

    def add_instruction(self, caller: Caller, task_id: str, instruction: TaskInstruction) -> None:
        assignment = self._require_assignment(caller, task_id)
        store = self._connector.ensure_session(caller.seat).assignments.store
        store.save_assignment(assignment, user_instructions=[*assignment.user_instructions, instruction])

    async def fetch_instructions(self, caller: Caller, task_id: str) -> None:
        async with self._connector.use_client(caller.seat) as hub:
            task = await hub.task(task_id)
        self._connector.ensure_session(caller.seat).assignments.update_instructions(task)

    def _require_assignment(self, caller: Caller, task_id: str) -> LocalAssignment:
        store = self._connector.ensure_session(caller.seat).assignments.store
        if assignment := store.by_task_id.get(task_id):
            return assignment
        raise CoveyError(
            f'You do not hold "{task_id}".',
            code="not_lease_holder",
            hint="The hub's tasks come from next_task.",
            details={"task_id": task_id},
        )

    async def _return_assignment(
        self, caller: Caller, assignment: LocalAssignment, reason: str, *, is_failure: bool
    ) -> LocalAssignment:
        if assignment.state in ("completing", "done"):
            raise CoveyError(
                f'"{assignment.task_id}" was already completed, and stays so.',
                code="task_closed",
                details={"task_id": assignment.task_id},
            )
        work = self._connector.ensure_session(caller.seat).assignments
        if assignment.state in IN_PROGRESS_STATES:
            (work.queue_failure if is_failure else work.queue_release)(assignment, reason)
        return await self._wait_until_reported(caller, assignment)

    async def _wait_until_reported(self, caller: Caller, assignment: LocalAssignment) -> LocalAssignment:
        """Return the state of `assignment` once the hub has responded or the timeout has passed."""
        agent_session = self._connector.ensure_session(caller.seat)
        by_task = agent_session.assignments.store.by_task_id
        agent_session.request_sync()
        await self._connector.status_changed.wait_until(
            lambda: agent_session.last_error or by_task[assignment.task_id].state not in UNSENT_STATES,
            compute_deadline(HUB_TIMEOUT_SECONDS),
        )
        return by_task[assignment.task_id]


class _HubSearch:
    """Asks the seat's session to claim a task, and returns the task once the session has stored it."""

    def __init__(self, connector: HubConnector, caller: Caller, call: table.NextTask) -> None:
        self._connector = connector
        self._caller = caller
        # A capability filter applies only to the backlog, so it excludes the hub.
        self._is_excluded = bool(call.capability)
        self._wait_deadline = compute_deadline(call.wait_seconds)
        self._claim_deadline = max(self._wait_deadline, compute_deadline(HUB_TIMEOUT_SECONDS))
        self._has_requested_claim = False
        self._session: AgentSession | None = None
        if connector.offers_work and not self._is_excluded:
            self._session = connector.ensure_session(caller.seat)
            self._session.has_requested_work = True
            self._session.clone = call.clone or self._session.clone
            self._session.assignments.may_have_new_tasks |= not call.wait_seconds

    @property
    def is_enabled(self) -> bool:
        return self._session is not None and self._connector.offers_work

    @property
    def has_claimed_task(self) -> bool:
        return self._session is not None and bool(self._session.assignments.store.list_by_state("ready"))

    @property
    def deadline(self) -> float:
        if self._session is None or not self.is_enabled:
            return 0
        is_claim_pending = self._session.assignments.requester_directory is not None
        return self._claim_deadline if is_claim_pending else self._wait_deadline

    async def poll(self, *, may_block: bool) -> NextWork:
        session = self._session
        if session and (assignment := session.assignments.take_ready_assignment()):
            return NextWork(task=_build_assignment_view(self._caller, assignment))
        if session is None or not self.is_enabled:
            return NextWork(reason="" if self._is_excluded else _HUB_WORK_DISABLED)
        assignments = session.assignments
        has_timed_out = self._has_requested_claim and get_loop_time() >= self._wait_deadline
        can_claim = not (session.last_error or has_timed_out) and assignments.requester_directory is None
        if can_claim and assignments.should_poll:
            assignments.requester_directory, self._has_requested_claim = self._caller.working_directory, True
            session.request_sync()
        if error_message := session.last_error or session.barred_reason:
            return NextWork(reason=f"No work can come from the hub. {error_message}")
        return NextWork(reason="The hub has none either.")


def _build_summary_view(task: api.TaskView) -> TaskView:
    status = _STATUS_BY_HUB_STATUS.get(task.phase) or _STATUS_BY_HUB_STATUS.get(task.status, "open")
    return TaskView(
        task_id=task.id, title=task.title, status=status, role=task.role, holder=task.claimed_by or ""
    )


def _build_status_view(caller: Caller, assignment: LocalAssignment) -> TaskView:
    task = assignment.assignment.task
    view = TaskView(
        task_id=task.id, title=task.title, status="open", role=task.role, last_error=assignment.reason
    )
    view.folder = assignment.kept_directory
    view.attempts = task.metadata.get("failoverRetries", 0) + assignment.times_sent_back
    if assignment.state in IN_PROGRESS_STATES:
        view.holder, view.seat, view.held_by_you = caller.actor.node, caller.seat, True
        view.folder = assignment.directory
    elif assignment.state in ("completing", "done"):
        view.status, view.completed_by, view.last_error = "done", str(caller.actor), ""
    elif assignment.state == "lost":
        view.status = "cancelled"
    elif assignment.reason:
        view.attempts += 1
        view.status = "failed" if assignment.state == "failed" else "open"
    else:
        view.question = assignment.question
    return view


def _list_hub_instructions(task: api.TaskView) -> list[TaskInstruction]:
    # A hub of the previous release has only the latest one, and does not say who sent it.
    if task.instructions is UNSET:
        text = task.parent_instruction
        return [TaskInstruction(compute_short_hash(encode_compact(text)), "lead", text)] if text else []
    return [
        TaskInstruction(f"hub.{index}", "owner" if each.from_owner else "lead", each.text)
        for index, each in enumerate(task.instructions)
    ]


def _add_description(view: TaskView, task: api.TaskView, max_bytes: int) -> None:
    view.result_schema, view.progress = task.result_schema, task.parent_instruction or ""
    view.instructions = fit_instructions(_list_hub_instructions(task), max_bytes)
    view.detail = truncate_text(task.body, max_bytes)
    if len(view.detail) < len(task.body):
        view.more = _format_read_hint(task)


def _build_assignment_view(caller: Caller, assignment: LocalAssignment) -> Assignment:
    task, inputs = assignment.assignment.task, assignment.assignment.task.inputs or []
    lease = LeaseView(expires_at=assignment.assignment.expires_at, confirmed=True)
    view = Assignment(
        **asdict(_build_status_view(caller, assignment)), lease=lease, note_on_content=_ASSIGNMENT_NOTICE
    )
    _add_description(view, task, caller.page_bytes // 3)
    view.repository, view.bundle_directory = task.repository or None, assignment.bundle_directory
    view.dirty = assignment.is_resumed
    view.last_error = "\n\n".join(filter(None, [task.feedback, assignment.reason]))
    view.attachments = list(assignment.input_fingerprints)[
        : None if caller.page_bytes == UNLIMITED_BYTES else _MAX_ATTACHMENT_NAMES
    ]
    view.note = (
        "From the hub. End with complete_task or fail_task"
        + (", with a result that fits resultSchema" if task.result_schema else "")
        + ". Files that you add, change or delete in `folder` are submitted with the result."
    )
    view.dependencies = [
        Handover(
            task_id=item.task_id,
            title=item.title or "",
            result=item.result,
            changed_files=item.changed_files or [],
            deleted_files=item.deleted_files or [],
        )
        for item in inputs
    ]
    if earlier_result := find_earlier_result(task):
        view.replaces = Handover(task_id=task.id, result=earlier_result.result)
    if caller.page_bytes != UNLIMITED_BYTES and len(encode_compact(view)) > caller.page_bytes:
        view.dependencies = [Handover(task_id=task_input.task_id) for task_input in inputs]
        view.replaces, view.more = None, _format_read_hint(task)
    return view


def _format_read_hint(task: api.TaskView) -> str:
    return f"Cut. Read the whole task, with its inputs: list_tasks(task_id='{task.id}', cursor='0')."
