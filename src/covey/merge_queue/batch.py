"""Stacks tasks' commits on the target's head in dependency order, without touching a ref or a worktree."""

from collections.abc import Collection, Mapping, Sequence

import msgspec

from covey.git.command import GitError
from covey.git.merging import SQUASH_TRAILER, find_removed_ancestor, list_former_heads, merge_commits
from covey.git.repository import TASK_TRAILER
from covey.operations.delivery import MergeCandidate
from covey.project.commit_message import format_commit_message
from covey.project.config import build_pathspecs
from covey.project.project import Project


class Entry(msgspec.Struct, frozen=True):
    """A candidate with the local commit that holds its work."""

    candidate: MergeCandidate
    commit: str

    @property
    def task_id(self) -> str:
        return self.candidate.task_id

    @property
    def lacks_changes(self) -> bool:
        """Whether the agent left uncommitted changes that `commit` does not hold."""
        return self.candidate.git.dirty and self.commit == self.candidate.git.commit


class Step(msgspec.Struct, frozen=True):
    """The state of a batch after `entry` has been merged."""

    entry: Entry
    commit: str
    tree: str


class Batch(msgspec.Struct, kw_only=True):
    """The entries that merge cleanly onto `base`, and the reason that each other one was left out."""

    base: str
    steps: list[Step] = []
    conflicts: dict[str, list[str]] = {}
    """The conflicted paths of each task that conflicts with `base` itself."""
    deferred: dict[str, list[str]] = {}
    """The same for conflicts with `steps`, which may yet fail the check."""
    unapproved: dict[str, list[str]] = {}
    """The protected paths that each task changes."""
    waiting: dict[str, list[str]] = {}
    """The tasks that each task must follow."""
    errors: dict[str, str] = {}

    @property
    def head(self) -> str:
        return self.steps[-1].commit if self.steps else self.base


class BatchBuilder:
    """`entries` has every unmerged task with a local commit by id, including those that must stay out."""

    def __init__(self, project: Project, entries: Mapping[str, Entry], *, squash: bool) -> None:
        self._project = project
        self._repository = project.repository
        self._entries = entries
        self._squash = squash
        self._former_heads = list_former_heads(project.repository, project.config.target)
        self._approved_commits = set(project.approvals.read_approval().commits)

    def build_batch(self, base: str, ready_entries: Sequence[Entry], merged_ids: Collection[str]) -> Batch:
        """Merge each of `ready_entries` once its prerequisites are in `merged_ids` or in the batch."""
        batch, included_ids = Batch(base=base), set(merged_ids)
        remaining = list(ready_entries)
        while True:
            step_count, batch.waiting = len(batch.steps), {}
            for entry in remaining:
                if prerequisites := self._list_missing_prerequisites(batch, entry, included_ids):
                    batch.waiting[entry.task_id] = prerequisites
                elif self._add_entry(batch, entry):
                    included_ids.update([entry.task_id, *entry.candidate.fixes])
            remaining = [entry for entry in remaining if entry.task_id in batch.waiting]
            if len(batch.steps) == step_count or not remaining:
                return batch

    def _list_missing_prerequisites(self, batch: Batch, entry: Entry, included_ids: set[str]) -> list[str]:
        if missing_ids := [task_id for task_id in entry.candidate.after if task_id not in included_ids]:
            return missing_ids
        # Agents that share a checkout stack their commits without declaring dependencies.
        earlier_commits = {}
        for other in self._entries.values():
            if other is entry:
                break
            if other.task_id not in included_ids and other.task_id not in entry.candidate.fixes:
                earlier_commits[other.commit] = other.task_id
        if not earlier_commits:
            return []
        history = self._repository.git.run("rev-list", f"{batch.head}..{entry.commit}").split()
        return [earlier_commits[commit] for commit in history if commit in earlier_commits]

    def _add_entry(self, batch: Batch, entry: Entry) -> bool:
        repository, head = self._repository, batch.head
        try:
            removed_ancestor = find_removed_ancestor(repository, head, entry.commit, self._former_heads)
            merge = merge_commits(repository, head, entry.commit, removed_ancestor)
        except GitError as error:
            batch.errors[entry.task_id] = str(error)
            return False
        if not merge.is_clean:
            (batch.deferred if batch.steps else batch.conflicts)[entry.task_id] = merge.conflicted_paths
            return False
        if protected_paths := self._list_unapproved_paths(entry, head, merge.tree):
            batch.unapproved[entry.task_id] = protected_paths
            return False
        # A squash keeps the commits that the user removed out of the history too.
        commit = self._create_merge_commit(
            entry, head, merge.tree, squash=self._squash or bool(removed_ancestor)
        )
        batch.steps.append(Step(entry, commit, merge.tree))
        return True

    def _list_unapproved_paths(self, entry: Entry, head: str, tree: str) -> list[str]:
        pathspecs = build_pathspecs(self._project.config.protected)
        if not pathspecs or entry.commit in self._approved_commits:
            return []
        paths = self._repository.list_changed_paths(head, tree, pathspecs)
        # A fix task needs no second approval for the content that was approved with the task that it fixes.
        for commit in self._list_fixed_commits(entry):
            if paths and commit in self._approved_commits:
                changed_again = self._repository.list_changed_paths(commit, tree, pathspecs)
                paths = [path for path in paths if path in changed_again]
        return paths

    def _list_fixed_commits(self, entry: Entry) -> list[str]:
        return [
            self._entries[task_id].commit for task_id in entry.candidate.fixes if task_id in self._entries
        ]

    def _create_merge_commit(self, entry: Entry, head: str, tree: str, *, squash: bool) -> str:
        repository, candidate = self._repository, entry.candidate
        if squash:
            if tree == repository.get_tree(head):
                return head
            return repository.create_commit(tree, [head], self._format_squash_message(entry), sign=True)
        merge_base = repository.git.query("merge-base", head, entry.commit)
        if merge_base in (head, entry.commit):
            return entry.commit if merge_base == head else head
        message = f"Merge {candidate.task_id}: {' '.join(candidate.title.split())}\n"
        return repository.create_commit(tree, [head, entry.commit], message, sign=True)

    def _format_squash_message(self, entry: Entry) -> str:
        """Reuse the subject of the original task's commit, which the user's commit-msg hook accepted."""
        fixed_entries = [self._entries[name] for name in entry.candidate.fixes if name in self._entries]
        original = [entry, *fixed_entries][-1]
        log_format = f"--format=%s%n%(trailers:key={TASK_TRAILER},valueonly)"
        subject, _, task_id = self._repository.git.run("log", "-1", log_format, original.commit).partition(
            "\n"
        )
        if task_id == original.task_id:
            message = f"{subject}\n\n{TASK_TRAILER}: {task_id}\n"
        else:
            template, title = self._project.config.commit_message, original.candidate.title
            message = format_commit_message(template, original.task_id, title, title)
        return message + "".join(f"{SQUASH_TRAILER}: {each.commit}\n" for each in (entry, *fixed_entries))
