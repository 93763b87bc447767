"""The task model: a v4 entry overlaid with Covey's own records.

The v4 join is monotonic, so each mutable field is a separate record at `@covey/task/<id>/<name>`. Concurrent
edits of different fields, or an edit and a completion, therefore all survive.
"""

from collections.abc import Mapping
from typing import Annotated, cast

import msgspec
from msgspec import UNSET, Meta

from covey.git.checkout import ProjectId
from covey.node.state.replica import read_record
from covey.node.tasks.long_detail import join_detail
from covey.protocol.canonical_json import Json
from covey.protocol.crdt.cell import Cell
from covey.protocol.crdt.completion import Completion
from covey.protocol.crdt.task import DEFAULT_PRIORITY, TaskCell, is_creation
from covey.protocol.deletion import DELETED_REASON, DELETED_TITLE, DeletionRecord, is_deletion_stub
from covey.protocol.delivery import GitState, MergeRecord, MergeState, Question
from covey.protocol.hlc import MAX_SKEW_MS, HlcTimestamp
from covey.protocol.identity import NODE_ID_PATTERN
from covey.protocol.ops import TASK_RECORD_PREFIX, Actor, Op, TaskEntry, TaskStatus
from covey.protocol.supervision import PermissionChoice, PermissionDecision, PermissionRecord, TaskInstruction
from covey.protocol.task_origin import TaskOrigin
from covey.protocol.usage import Budget, Cost, TokenCount
from covey.protocol.validation import MAX_TASK_DEPS, SEAT_PATTERN, TASK_ID_PATTERN

MAX_FILES = 64
MAX_RETRY_DELAY_MS = 24 * 3_600_000

SPEC_RECORD = "spec"
SUCCESSOR_PREFIX = "next."
COMMIT_PREFIX = "commit."
"""The commit of one completion."""
NODE_COMMIT_PREFIX = "git."
"""The commit of a node's latest completion, which is all that Covey 0.1 reads and writes."""
STALE_INPUT_PREFIX = "stale."
LATE_RESULT_PREFIX = "late."
ATTEMPT_RECORD = "attempt"
MERGE_RECORD = "merge"
QUESTION_PREFIX = "question."
RETRY_TIME_RECORD = "retry_at"
EDIT_COUNT_PREFIX = "edits."
"""How often one node has changed the title or the detail."""
ANSWERED_REVISION_PREFIX = "answered."
"""The revision that the author of one completion had read. It is omitted for revision 1."""
INSTRUCTION_PREFIX = "instruction."
PERMISSION_PREFIX = "permission."
DECISION_PREFIX = "decision."

TaskId = Annotated[str, Meta(pattern=rf"^{TASK_ID_PATTERN.pattern}\Z")]
Assignee = Annotated[str, Meta(pattern=rf"^({NODE_ID_PATTERN.pattern}(/{SEAT_PATTERN.pattern})?)?\Z")]
Pattern = Annotated[str, Meta(min_length=1, max_length=512)]
Patterns = Annotated[tuple[Pattern, ...], Meta(max_length=MAX_FILES)]

MUTABLE_FIELDS: Mapping[str, object] = {
    "title": Annotated[str, Meta(min_length=1, max_length=200)],
    "detail": Annotated[str, Meta(max_length=4000)],
    "priority": Annotated[int, Meta(ge=0, le=9)],
    "deps": Annotated[tuple[TaskId, ...], Meta(max_length=MAX_TASK_DEPS)],
    "assignee": Assignee,
    "paused": bool,
    "progress": Annotated[str, Meta(max_length=2000)],
    "max_cost_usd": Cost,
    "max_tokens": TokenCount,
}


class TaskSpec(msgspec.Struct, frozen=True, omit_defaults=True):
    """The fields set at creation that the v4 entry cannot hold."""

    project: Annotated[ProjectId, Meta(max_length=8)] = ()
    files: Patterns = ()
    replaces: TaskId | None = None
    assignee: Assignee = ""
    fixes: TaskId | None = None
    """The task whose commit the merge queue could not merge, if this is its fix task."""
    origin: TaskOrigin | None = None


class LateResult(msgspec.Struct, frozen=True):
    """A result that does not stand: its author could not complete the task, or did so after another."""

    by: Actor
    result: Json
    git: GitState | None = None


class Task(msgspec.Struct, kw_only=True):
    """A task, assembled from its v4 entry and its records."""

    id: str
    entry: TaskEntry
    creation_entry: TaskEntry
    """The entry that created it."""
    seq: int
    """The sequence number of the last change to its v4 entry in this node's stream."""
    creator: Actor
    last_actor: Actor
    title: str
    detail: str
    priority: int
    deps: tuple[str, ...]
    assignee: str = ""
    paused: bool = False
    progress: str = ""
    progress_by: Actor | None = None
    max_cost_usd: float = 0
    max_tokens: int = 0
    spec: TaskSpec = TaskSpec()
    successors: tuple[str, ...] = ()
    completions: tuple[Completion, ...] = ()
    """Every completion, with the standing one first."""
    cancellers: tuple[Actor, ...] = ()
    """The agents that cancelled it, even if another node completed it meanwhile."""
    finished_at: int = 0
    """The wall time of its latest op that is not `open`, from which its eviction is timed."""
    last_error: str = ""
    completer: Actor | None = None
    result: Json = UNSET
    git: GitState | None = None
    """The commit with which it was completed."""
    attempt: GitState | None = None
    """The commit of its latest unfinished attempt."""
    attempt_by: str = ""
    """The node that recorded `attempt`."""
    merge: MergeRecord | None = None
    merge_by: str = ""
    """The node that recorded `merge`."""
    merged_at: int = 0
    """The wall time at which `merge` was recorded."""
    was_duplicate_merged: bool = False
    """The commit of a completion that does not stand was merged."""
    stale_deps: tuple[str, ...] = ()
    """The dependencies whose result it started from, before an earlier completion replaced that result."""
    questions: dict[str, Question] = {}
    """By record name, oldest first."""
    retry_at: int = 0
    """The wall time, in milliseconds, before which it is not offered."""
    late_results: tuple[LateResult, ...] = ()
    revision: int = 1
    """1, plus the number of edits of its title or detail."""
    answered_revision: int = 1
    """The revision that its result answers."""
    instructions: tuple[TaskInstruction, ...] = ()
    permissions: tuple[PermissionRecord, ...] = ()
    decisions: tuple[PermissionDecision, ...] = ()
    is_deleted: bool = False
    signers: tuple[str, ...] = ()
    """The signing key of each op that affects the task. An empty string marks an unsigned or missing op."""

    @property
    def status(self) -> TaskStatus:
        return self.entry.status

    @property
    def needs(self) -> tuple[str, ...]:
        return tuple(self.entry.needs or ())

    @property
    def budget(self) -> Budget:
        return Budget(self.max_cost_usd, self.max_tokens)

    @property
    def was_cancelled(self) -> bool:
        """Whether it was completed on one node although it was cancelled on another."""
        return self.status == "done" and bool(self.cancellers)

    @property
    def pending_permission(self) -> PermissionRecord | None:
        if not self.permissions or self.status != "open":
            return None
        return next(
            (each for each in self.permissions if not (each.is_closed or self.get_permission_choice(each))),
            None,
        )

    @property
    def pending_question(self) -> str:
        if request := self.pending_permission:
            return request.question
        if not self.questions or self.status != "open":
            return ""
        latest = self.questions[max(self.questions)]
        return "" if latest.answer else latest.question

    @property
    def is_over_budget(self) -> bool:
        """Whether the pending question asks for a higher limit."""
        has_question = bool(self.pending_question) and not self.pending_permission
        return has_question and self.questions[max(self.questions)].is_over_budget

    @property
    def merge_state(self) -> MergeState | None:
        """None if the task has nothing to merge."""
        if self.merge:
            return self.merge.state
        # An unchanged fix task still carries the merge of the commit that it fixes.
        has_commit = self.git and self.git.commit and (not self.git.no_change or self.spec.fixes)
        if not has_commit or self.successors:
            return None
        return "needs_approval" if self.was_cancelled or self.was_duplicate_merged else "unmerged"

    @property
    def is_unmerged(self) -> bool:
        return self.merge_state not in (None, "merged") and not self.successors

    @property
    def fix_task_ids(self) -> tuple[str, ...]:
        return (self.merge.fix_task_id,) if self.merge and self.merge.fix_task_id else ()

    def get_permission_choice(self, request: PermissionRecord) -> PermissionChoice | None:
        return next((each.choice for each in self.decisions if each.request_id == request.request_id), None)

    def is_delayed(self, now: int) -> bool:
        """Return whether it waits for `retry_at`. A time beyond the longest delay is from a wrong clock."""
        return now < self.retry_at <= now + MAX_RETRY_DELAY_MS + MAX_SKEW_MS

    def is_assigned_to(self, actor: Actor) -> bool:
        return self.assignee in (str(actor), actor.node)


def get_record_key(task_id: str, name: str) -> str:
    return f"{TASK_RECORD_PREFIX}{task_id}/{name}"


def get_commit_record_name(stamp: HlcTimestamp) -> str:
    """Return the name of the record that holds the commit of the completion at `stamp`."""
    return f"{COMMIT_PREFIX}{stamp.n}.{stamp.w}.{stamp.c}"


def get_revision_record_name(stamp: HlcTimestamp) -> str:
    """Return the name of the record that holds the revision answered by the completion at `stamp`."""
    return f"{ANSWERED_REVISION_PREFIX}{stamp.n}.{stamp.w}.{stamp.c}"


def assemble_task(task_id: str, seq: int, cell: TaskCell, records: Mapping[str, Cell]) -> Task:
    entry, completions = cast(TaskEntry, cell.entry), cell.completions
    creation = _select_creation(cell, completions)
    # v4 has no edits, so the description in any op after the creation is ignored.
    creation_entry = cast(TaskEntry, creation.entry) if creation else entry
    task = Task(
        id=task_id,
        entry=entry,
        creation_entry=creation_entry,
        seq=seq,
        creator=creation.actor if creation else Actor(entry.created_by),
        last_actor=cast(Op, cell.newest).actor,
        title=creation_entry.title,
        detail=creation_entry.detail or "",
        priority=creation_entry.priority,
        deps=tuple(entry.deps or ()),
        last_error=entry.last_error or "",
    )
    if entry.status != "open":
        task.cancellers = tuple(op.actor for op in cell.cancellations)
        entries = (cast(TaskEntry, op.entry) for op in cell.ops)
        task.finished_at = max(each.hlc.w for each in entries if each.status != "open")
    if completions:
        _apply_completions(task, completions, records)
    signers = {op.entry.by or "" for op in cell.ops} | ({""} if creation is None else set())
    if SPEC_RECORD in records and (spec := read_record(records[SPEC_RECORD], TaskSpec)):
        task.spec, task.assignee = spec, spec.assignee
    for name, record in records.items():
        op = cast(Op, record.newest)
        # Late results are shown only on request, and are never part of a prompt.
        if not name.startswith(LATE_RESULT_PREFIX):
            signers.add(op.entry.by or "")
        _apply_record(task, name, record, op)
    task.detail = join_detail(task.detail, records)
    task.signers = tuple(signers)
    if task.merge and (task.git is None or task.merge.commit != task.git.commit):
        task.was_duplicate_merged = task.merge.state == "merged" and len(completions) > 1
        task.merge = None
    return task


def assemble_deleted_task(task_id: str, deletion: Cell, cell: TaskCell, records: Mapping[str, Cell]) -> Task:
    """Return what remains of a deleted task: the status, deps and successors that its dependents need."""
    op, stubs = cast(Op, deletion.newest), TaskCell()
    stubs.restore_ops([stub for stub in cell.ops if is_deletion_stub(stub.entry)])
    entry = stubs.entry or TaskEntry(
        hlc=op.entry.hlc,
        status=(read_record(deletion, DeletionRecord) or DeletionRecord()).status,
        attempts=0,
        title=DELETED_TITLE,
        priority=DEFAULT_PRIORITY,
        created_by=op.actor.node,
        created_at=op.entry.hlc.w,
    )
    task = Task(
        id=task_id,
        entry=entry,
        creation_entry=entry,
        seq=0,
        creator=Actor(entry.created_by),
        last_actor=op.actor,
        title=DELETED_TITLE,
        detail="",
        priority=entry.priority,
        deps=tuple(entry.deps or ()),
        last_error=DELETED_REASON,
        is_deleted=True,
    )
    signed_ops = [op, *stubs.ops]
    for name, record in records.items():
        if name.startswith(SUCCESSOR_PREFIX):
            signed_ops.append(cast(Op, record.newest))
            _apply_record(task, name, record, signed_ops[-1])
    task.signers = tuple({each.entry.by or "" for each in signed_ops})
    return task


def _apply_completions(task: Task, completions: list[Completion], records: Mapping[str, Cell]) -> None:
    standing, *duplicates = completions
    task.completions, task.completer, task.result = tuple(completions), standing.actor, standing.result
    task.last_error = "" if standing.is_restatement else cast(TaskEntry, standing.op.entry).last_error or ""
    task.git = _find_commit(standing, records)
    if record := records.get(get_revision_record_name(standing.stamp)):
        task.answered_revision = read_record(record, int) or 1
    late_results = (LateResult(each.actor, each.result, _find_commit(each, records)) for each in duplicates)
    # Covey 0.1 repeats its own completion after a later failure.
    task.late_results = tuple(
        late
        for late, duplicate in zip(late_results, duplicates, strict=True)
        if (late.by, duplicate.encoded_result, late.git)
        != (standing.actor, standing.encoded_result, task.git)
    )


def _find_commit(completion: Completion, records: Mapping[str, Cell]) -> GitState | None:
    if record := records.get(get_commit_record_name(completion.stamp)):
        return read_record(record, GitState)
    node = completion.actor.node
    record = records.get(NODE_COMMIT_PREFIX + node)
    if record is None or cast(Op, record.newest).actor != completion.actor:
        return None
    is_from_other_completion = any(name.startswith(f"{COMMIT_PREFIX}{node}.") for name in records)
    return None if is_from_other_completion else read_record(record, GitState)


def _select_creation(cell: TaskCell, completions: list[Completion]) -> Op | None:
    """Return the creation op. Of several under one id, prefer the one that was finished, then the latest."""
    creations = [op for op in cell.ops if op.is_first_party and is_creation(op)]
    status = cast(TaskEntry, cell.entry).status
    if len(creations) > 1 and status != "open":
        finishing_ops = [op for op in cell.ops if cast(TaskEntry, op.entry).status == status]
        last_op = max(finishing_ops, key=lambda op: op.entry.hlc.rank)
        origin = _get_origin(completions[0].op if completions else last_op)
        return next((op for op in creations if _get_origin(op) == origin), cell.creation)
    return cell.creation


def _get_origin(op: Op) -> tuple[str, int]:
    entry = cast(TaskEntry, op.entry)
    return entry.created_by, entry.created_at


def _apply_record(task: Task, name: str, record: Cell, op: Op) -> None:
    if name in MUTABLE_FIELDS:
        if (value := read_record(record, cast(type[object], MUTABLE_FIELDS[name]))) is not None:
            setattr(task, name, value)
            task.progress_by = op.actor if name == "progress" else task.progress_by
    elif name.startswith(SUCCESSOR_PREFIX):
        if successor := read_record(record, TaskId):
            task.successors = tuple(sorted({*task.successors, successor}))
    elif name.startswith(LATE_RESULT_PREFIX):
        task.late_results += (LateResult(op.actor, read_record(record, object)),)
    elif name.startswith(QUESTION_PREFIX):
        if question := read_record(record, Question):
            task.questions = dict(sorted({**task.questions, name: question}.items()))
    elif name.startswith(EDIT_COUNT_PREFIX):
        task.revision += max(0, read_record(record, int) or 0)
    elif name.startswith(INSTRUCTION_PREFIX):
        instruction = read_record(record, TaskInstruction)
        if instruction and name == INSTRUCTION_PREFIX + instruction.instruction_id:
            instructions = (*task.instructions, instruction)
            task.instructions = tuple(sorted(instructions, key=lambda each: each.instruction_id))
    elif name.startswith(PERMISSION_PREFIX):
        request = read_record(record, PermissionRecord)
        # The signer of a record is looked up by its id, so one must not pose as another.
        if request and name == PERMISSION_PREFIX + request.request_id:
            task.permissions += (request,)
    elif name.startswith(DECISION_PREFIX):
        decision = read_record(record, PermissionDecision)
        if decision and name == DECISION_PREFIX + decision.request_id:
            task.decisions += (decision,)
    elif name == ATTEMPT_RECORD:
        task.attempt, task.attempt_by = read_record(record, GitState), op.actor.node
    elif name == MERGE_RECORD:
        task.merge, task.merge_by = read_record(record, MergeRecord), op.actor.node
        task.merged_at = op.entry.hlc.w
    elif name == RETRY_TIME_RECORD:
        # The bound keeps a writer's wrong clock or value from withholding the task for long.
        task.retry_at = min(read_record(record, int) or 0, op.entry.hlc.w + MAX_RETRY_DELAY_MS)
    elif name.startswith(STALE_INPUT_PREFIX) and (dependency_id := read_record(record, TaskId)):
        task.stale_deps = tuple(sorted({*task.stale_deps, dependency_id}))
