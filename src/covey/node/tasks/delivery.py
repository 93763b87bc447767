"""Writes the records that take a task from an attempt to the target branch."""

import itertools
from collections.abc import Iterable, Mapping, Sequence

import msgspec

from covey.errors import CoveyError
from covey.git.checkout import ProjectId, matches_project
from covey.node.state.replica import Replica
from covey.node.tasks.backlog import Backlog, build_deleted_error
from covey.node.tasks.lease_manager import LeaseManager
from covey.node.tasks.models import (
    ATTEMPT_RECORD,
    INSTRUCTION_PREFIX,
    MERGE_RECORD,
    QUESTION_PREFIX,
    RETRY_TIME_RECORD,
    Task,
    get_record_key,
)
from covey.node.tasks.outcomes import NotLeaseHolderError, OutcomeRecorder
from covey.node.tasks.planner import TaskDraft, TaskPlanner
from covey.protocol.canonical_json import truncate_utf16
from covey.protocol.crdt.task import MAX_ATTEMPTS
from covey.protocol.delivery import MAX_FIX_DEPTH, GitState, MergeRecord, Question
from covey.protocol.ops import Actor
from covey.protocol.supervision import TaskInstruction
from covey.protocol.validation import MAX_DEPS

_FIX_PRIORITY = 9
_FIX_TITLES = {"conflict": "Resolve the merge conflict of", "check_failed": "Fix the check after merging"}


class DeliveryRecorder:
    """Records attempts, questions and merges, and creates retries and fix tasks."""

    def __init__(
        self,
        replica: Replica,
        backlog: Backlog,
        lease_manager: LeaseManager,
        outcomes: OutcomeRecorder,
        planner: TaskPlanner,
    ) -> None:
        self._replica = replica
        self._backlog = backlog
        self._lease_manager = lease_manager
        self._outcomes = outcomes
        self._planner = planner

    def record_attempt(self, actor: Actor, task: Task, git: GitState) -> Task:
        """Store `git` as the task's commit if `actor` completed it, and otherwise as its latest attempt."""
        if stamps := [completion.stamp for completion in task.completions if completion.actor == actor]:
            self._outcomes.store_commit(actor, task, stamps[-1], git)
            return self._backlog.require_task(task.id)
        return self._write_record(actor, task, ATTEMPT_RECORD, git)

    def suspend_task(self, actor: Actor, task: Task, question: Question) -> Task:
        """Store `question`, and only then release the lease, so that no other agent takes the task."""
        # A permission request is already recorded, and may have been decided since its timeout.
        requests = (request.question for request in task.permissions if not request.is_closed)
        if question.question not in (task.pending_question, *requests):
            if task.status != "open" or not self._lease_manager.is_granted(task.id, actor.seat):
                raise NotLeaseHolderError(f'"{task.id}" is no longer leased to {actor}.')
            self._write_record(actor, task, _get_next_question_name(task), question)
        self._lease_manager.release_lease(task.id, actor.seat)
        return self._backlog.require_task(task.id)

    def answer_task(self, actor: Actor, task: Task, answer: str) -> Task:
        if not task.pending_question:
            raise CoveyError(f'"{task.id}" is {task.status} and has no unanswered question.')
        record_name = max(task.questions)
        question = msgspec.structs.replace(task.questions[record_name], answer=answer)
        return self._write_record(actor, task, record_name, question)

    def replace_question(self, actor: Actor, task: Task, text: str) -> Task:
        """Change the text of the pending question, which stays unanswered."""
        record_name = max(task.questions)
        question = msgspec.structs.replace(task.questions[record_name], question=text)
        return self._write_record(actor, task, record_name, question)

    def add_instruction(self, actor: Actor, task: Task, instruction: TaskInstruction) -> Task:
        return self._write_record(actor, task, INSTRUCTION_PREFIX + instruction.instruction_id, instruction)

    def instruct_task(
        self, actor: Actor, task: Task, instructions: Sequence[TaskInstruction], *, is_user: bool
    ) -> Task:
        """Store `instructions` with the task that continues `task`, which is created if none is open."""
        task = self._find_latest_task(task)
        if not _can_run(task):
            records = {INSTRUCTION_PREFIX + each.instruction_id: each for each in instructions}
            return self._continue_task(actor, task, records, is_user=is_user)
        for instruction in instructions:
            task = self.add_instruction(actor, task, instruction)
        return task

    def retry_task(self, actor: Actor, task: Task, feedback: str, *, is_user: bool) -> Task:
        """Return the task that will continue the work of `task`."""
        task = self._find_latest_task(task)
        entry = Question("This task is being run again. What should be different?", feedback)
        records = {_get_next_question_name(task): entry} if feedback else {}
        if not _can_run(task):
            return self._continue_task(actor, task, records, is_user=is_user)
        if not task.retry_at or task.pending_question:
            hint = " Answer its question with `covey task answer`." if task.pending_question else ""
            raise CoveyError(f'"{task.id}" is still open, so there is nothing to retry.{hint}')
        for name, record in {**records, RETRY_TIME_RECORD: 0}.items():
            task = self._write_record(actor, task, name, record)
        return task

    def record_merge(self, actor: Actor, task: Task, record: MergeRecord, base_ids: Sequence[str]) -> Task:
        """Store `record`. A conflict or a failed check gets a fix task, up to MAX_FIX_DEPTH in a chain."""
        if task.git is None:
            raise CoveyError(f'"{task.id}" has no commit to merge.')
        # The task has a newer commit, which the queue will decide on separately.
        if record.commit != task.git.commit:
            return task
        # It was sent back during the check, so a fix task would duplicate its successor.
        if task.successors and record.is_failure:
            return task
        fixes = [fix for fix in self._backlog.resolve_dependencies(task.fix_task_ids).values() if fix]
        if record.state in _FIX_TITLES:
            if any(fix.status in ("open", "done") for fix in fixes):
                record = msgspec.structs.replace(record, fix_task_id=task.fix_task_ids[0])
            elif len(self.list_fixed_tasks(task)) < MAX_FIX_DEPTH:
                self._create_fix_task(actor, task, record, base_ids)
                return self._backlog.require_task(task.id)
        else:
            # Dependents still receive the result of the fix.
            if record.state == "merged" and any(fix.status == "done" for fix in fixes):
                record = msgspec.structs.replace(record, fix_task_id=task.fix_task_ids[0])
            for fix in fixes:
                if fix.status == "open":
                    reason = f"{task.id} is now {record.state}"
                    self._outcomes.write_outcome(fix, actor, status="cancelled", last_error=reason)
        return self._write_record(actor, task, MERGE_RECORD, record)

    def list_fixed_tasks(self, task: Task) -> list[Task]:
        """Return the chain of tasks that `task` fixes, nearest first."""
        chain: dict[str, Task] = {}
        while (fixed := task.spec.fixes and self._backlog.get_task(task.spec.fixes)) and (
            fixed.id not in chain
        ):
            chain[fixed.id] = task = fixed
        return list(chain.values())

    def list_unmerged_tasks(self, project: ProjectId) -> list[Task]:
        """Return the recent tasks of `project` that have a commit for the merge queue."""
        return [
            task for task in self._backlog.unmerged.values() if matches_project(task.spec.project, project)
        ]

    def list_sent_back_tasks(self, project: ProjectId) -> list[Task]:
        """Return the recent tasks of `project` that have an unmerged commit, and whose rework is not done."""
        return [
            task
            for task in self._backlog.recent.values()
            if task.successors
            and task.git
            and task.merge_state != "merged"
            and matches_project(task.spec.project, project)
            and any(
                each and each.status != "done"
                for each in self._backlog.resolve_dependencies(task.successors).values()
            )
        ]

    def list_prerequisites(self, task: Task) -> list[Task]:
        """Return the nearest dependencies of `task` that are unmerged or are being redone."""
        prerequisites, visited_ids = [], {task.id, *(fixed.id for fixed in self.list_fixed_tasks(task))}
        frontier: Iterable[str] = task.deps
        while frontier:
            resolved = self._backlog.resolve_dependencies(frontier)
            dependencies = [dep for name, dep in resolved.items() if dep and name not in visited_ids]
            visited_ids.update(resolved)
            prerequisites += [dep for dep in dependencies if dep.is_unmerged or dep.status != "done"]
            frontier = [
                name
                for dep in dependencies
                if dep.status == "done" and dep.merge_state is None
                for name in dep.deps
            ]
        return prerequisites

    def list_removed_commits(self, task: Task) -> list[str]:
        """Return the commits that `task` builds on and that were removed from the target, oldest first."""
        prerequisites: dict[str, Task] = {}
        frontier = [task]
        while frontier:
            found = [dep for dep in self.list_prerequisites(frontier.pop()) if dep.id not in prerequisites]
            prerequisites |= {dep.id: dep for dep in found}
            frontier += found
        ordered = sorted(prerequisites.values(), key=lambda dep: dep.entry.hlc.rank)
        return [dep.git.commit for dep in ordered if dep.git and dep.merge_state == "removed"]

    def _find_latest_task(self, task: Task) -> Task:
        """The user knows the first id, and need not look up the id of its latest retry or fix."""
        while len(next_ids := task.successors or (task.fix_task_ids if task.is_unmerged else ())) == 1:
            task = self._backlog.require_task(next_ids[0])
        if task.is_deleted:
            raise build_deleted_error(task.id)
        if task.successors:
            raise CoveyError(f'"{task.id}" was split into {", ".join(task.successors)}. Retry one of those.')
        return task

    def _continue_task(
        self, actor: Actor, task: Task, records: Mapping[str, object], *, is_user: bool
    ) -> Task:
        """A task's status and attempt count only grow, so a finished task is continued by a new one."""
        if task.merge and task.merge.is_failure:
            return self._create_fix_task(actor, task, task.merge, (), records)
        inherited: dict[str, object] = {name: each for name, each in task.questions.items() if each.answer}
        inherited |= {INSTRUCTION_PREFIX + each.instruction_id: each for each in task.instructions}
        draft = TaskDraft(
            title=task.title,
            detail=task.detail,
            task_id=self._allocate_id(task, "retry"),
            assignee=task.assignee,
            replaces=task.id,
            records={**inherited, **records},
        )
        return self._planner.create_task(actor, draft, is_user=is_user)

    def _create_fix_task(
        self,
        actor: Actor,
        task: Task,
        record: MergeRecord,
        base_ids: Sequence[str],
        records: Mapping[str, object] = {},
    ) -> Task:
        original = [task, *self.list_fixed_tasks(task)][-1]
        draft = TaskDraft(
            title=truncate_utf16(f"{_FIX_TITLES[record.state]}: {original.title}", 200),
            task_id=self._allocate_id(original, "fix"),
            detail=original.detail,
            priority=_FIX_PRIORITY,
            needs=task.needs,
            deps=[task.id, *base_ids[-(MAX_DEPS - 1) :]],
            project=task.spec.project,
            fixes=task.id,
            max_cost_usd=task.max_cost_usd,
            max_tokens=task.max_tokens,
            records=records,
        )
        fix = self._planner.create_task(actor, draft)
        self._write_record(actor, task, MERGE_RECORD, msgspec.structs.replace(record, fix_task_id=fix.id))
        return fix

    def _allocate_id(self, task: Task, suffix: str) -> str:
        stem = task.id.partition(f"-{suffix}")[0][:112] if task.spec.replaces else task.id[:112]
        candidate_ids = (f"{stem}-{suffix}{number if number > 1 else ''}" for number in itertools.count(1))
        return next(task_id for task_id in candidate_ids if self._backlog.get_task(task_id) is None)

    def _write_record(self, actor: Actor, task: Task, name: str, record: object) -> Task:
        self._replica.put_record(get_record_key(task.id, name), record, actor.seat)
        return self._backlog.require_task(task.id)


def _can_run(task: Task) -> bool:
    return task.status == "open" and task.entry.attempts < MAX_ATTEMPTS


def _get_next_question_name(task: Task) -> str:
    """Return a name that sorts after those of the task's questions, whose numbers may have gaps."""
    digits = max(task.questions, default="").removeprefix(QUESTION_PREFIX)[:8]
    return f"{QUESTION_PREFIX}{int(digits) + 1 if digits.isdecimal() else len(task.questions):04}"
