"""Merges the parts of a repository run into one commit, and checks it, without moving a branch."""

import contextlib
import copy
from collections.abc import Sequence

import msgspec

from covey.merge_queue.batch import BatchBuilder, Entry
from covey.merge_queue.verifier import Verifier
from covey.operations.delivery import MergeCandidate
from covey.project.project import Log, Project
from covey.protocol.delivery import CheckReport
from covey.protocol.repository_runs import StepCommit
from covey.system.process_runner import StopCondition


def stack_parts(project: Project, base: str, parts: Sequence[StepCommit]) -> tuple[str, list[str]]:
    """Return `base` with each of `parts` that merges cleanly, and the commits of the others."""
    # The target and its protected paths apply when the run's owner merges the result.
    project = copy.copy(project)
    project.config = msgspec.structs.replace(project.config, target="", protected=())
    entries = {}
    for part in parts:
        key = part.task_id.partition("-")[2]
        entries[key] = Entry(MergeCandidate(task_id=key, title=part.title, git=part.git), part.git.commit)
    batch = BatchBuilder(project, entries, squash=False).build_batch(base, list(entries.values()), ())
    merged_keys = {step.entry.task_id for step in batch.steps}
    return batch.head, [entry.commit for key, entry in entries.items() if key not in merged_keys]


def verify_parts(project: Project, commit: str, log: Log, should_stop: StopCondition) -> CheckReport:
    """Check `commit` in the merge queue's worktree. A failure is repeated once, in case it is a flake."""
    with contextlib.closing(Verifier(project, log, should_stop)) as verifier:
        report = verifier.verify_commit(commit, "the merged parts")
        return report if report.passed else verifier.verify_commit(commit, "the merged parts, again")
