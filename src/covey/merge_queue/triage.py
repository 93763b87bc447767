"""Decides which candidates may enter a batch, and explains each that may not."""

from collections.abc import Collection, Mapping, Sequence

from covey.git.merging import contains_work
from covey.git.repository import Repository
from covey.git.task_refs import find_final_commit
from covey.merge_queue.batch import Entry
from covey.merge_queue.report import UnmergedTask
from covey.operations.delivery import MergeCandidate
from covey.protocol.delivery import MergeRecord

_MAX_LISTED_PATHS = 5


def resolve_entries(
    repository: Repository, candidates: Sequence[MergeCandidate], remote_merge_ids: Collection[str]
) -> dict[str, Entry]:
    """Return an entry for each candidate whose commit is in this clone.

    A candidate's `fixes` is reduced to the tasks whose work its commit really contains. A fix task
    that started from another machine's target also replaces those of `remote_merge_ids` that came with it.
    """
    entries = {}
    for candidate in candidates:
        task_id, commit = candidate.task_id, candidate.git.commit
        # Only a worker records a base, and then the commit is the last of its attempt.
        if not candidate.git.base:
            commit = find_final_commit(repository, task_id, candidate.completed_by) or commit
        if repository.has_commit(commit):
            entries[task_id] = Entry(candidate, commit)
    for entry in entries.values():
        fixes = entry.candidate.fixes
        carried_ids = sorted({*remote_merge_ids} - {entry.task_id, *fixes}) if fixes else []
        entry.candidate.fixes = [
            task_id
            for task_id in (*carried_ids, *fixes)
            if task_id in entries and contains_work(repository, entry.commit, entries[task_id].commit)
        ]
    return entries


class Triage:
    """`named_ids` are the tasks that the user asked for, which overrides an earlier failure.

    `fetch_problems` says, by task, why a commit could not be fetched.
    """

    def __init__(
        self,
        entries: Mapping[str, Entry],
        named_ids: Collection[str],
        approved_commits: Collection[str],
        fetch_problems: Mapping[str, str],
    ) -> None:
        self._fetch_problems = fetch_problems
        self._entries = entries
        self._named_ids = named_ids
        self._approved_commits = approved_commits

    def find_hold(self, candidate: MergeCandidate) -> UnmergedTask | None:
        """Return why `candidate` must stay out, or None."""
        task_id, git, record = candidate.task_id, candidate.git, candidate.record
        entry, is_named = self._entries.get(task_id), task_id in self._named_ids
        if not candidate.is_trusted:
            return UnmergedTask("unmerged", "a node that is not paired with this one signed it")
        if entry is None:
            problem = self._fetch_problems.get(task_id, "fetch it")
            return UnmergedTask("unmerged", f"its commit, {git.commit[:12]}, is not in this clone; {problem}")
        if entry.lacks_changes and not is_named:
            reason = f"it left uncommitted changes; `covey merge {task_id}` merges its commit without them"
            return UnmergedTask("unmerged", reason)
        for fixed_id in candidate.fixes:
            if (
                fixed_record := self._entries[fixed_id].candidate.record
            ) and fixed_record.state == "rejected":
                return UnmergedTask("unmerged", f"it contains {fixed_id}, which was denied")
        # Naming a task also restores the removed tasks that it needs.
        if record and record.state == "removed" and not self._named_ids:
            return UnmergedTask(
                "removed", f"it was removed from {record.target}; `covey merge {task_id}` merges it again"
            )
        if record and (record.state == "rejected" or (record.is_failure and not is_named)):
            return describe_record(task_id, record)
        if (
            candidate.was_cancelled or candidate.was_duplicate_merged
        ) and entry.commit not in self._approved_commits:
            cause = (
                "it was cancelled on another node"
                if candidate.was_cancelled
                else "another commit of it was merged"
            )
            return UnmergedTask("needs_approval", f"{cause}; `covey task approve {task_id}` allows it")
        return None


def describe_record(task_id: str, record: MergeRecord, *, is_dry_run: bool = False) -> UnmergedTask:
    paths = record.detail.splitlines()
    path_list = ", ".join(paths[:_MAX_LISTED_PATHS]) + ", …" * (len(paths) > _MAX_LISTED_PATHS)
    if record.state == "rejected":
        reason = f"it was denied; `covey task approve {task_id}` allows it"
    elif record.state == "needs_approval":
        reason = (
            f"it changes {path_list}; read `covey task diff {task_id}`, then `covey task approve {task_id}`"
        )
    else:
        reason = (
            f"it conflicts in {path_list}"
            if record.state == "conflict"
            else "the check fails once it is merged"
        )
        if record.fix_task_id:
            reason += f"; its fix task is {record.fix_task_id}"
        elif not is_dry_run:
            reason += f"; its fix tasks are used up, and `covey task retry {task_id}` adds another"
    return UnmergedTask(record.state, reason, record.fix_task_id)
