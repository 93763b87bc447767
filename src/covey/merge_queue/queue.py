"""One run of the merge queue: batch, check, bisect and advance, until nothing more can be merged.

The queue keeps no state of its own. What is merged is read from git, and the node's records are written
afterwards, so a run that is killed at any point is completed by the next one.
"""

import contextlib
from collections.abc import Mapping, Sequence

import msgspec
from filelock import FileLock, Timeout

from covey.client.session import Session
from covey.errors import CoveyError
from covey.git.bundle import filter_local_commits, remove_commit_refs
from covey.git.command import OperationStopped
from covey.git.merging import contains_work
from covey.git.repository import TASK_BRANCH_PREFIX, get_task_branch
from covey.merge_queue.batch import Batch, BatchBuilder, Entry
from covey.merge_queue.bisection import bisect_batch
from covey.merge_queue.destination import BranchDestination, Destination, PullRequestDestination
from covey.merge_queue.remote_work import fetch_commits, list_missing_merges
from covey.merge_queue.removed_work import compute_clone_id, record_removed_work
from covey.merge_queue.report import MergeReport, UnmergedTask
from covey.merge_queue.team_lease import hold_team_lease
from covey.merge_queue.triage import Triage, describe_record, resolve_entries
from covey.merge_queue.verifier import Verifier
from covey.operations.delivery import ListMergeCandidates, MergeCandidate, MergeCandidates, RecordMerges
from covey.operations.table import ListTasks
from covey.project.check import require_program
from covey.project.project import Log, Project
from covey.protocol.delivery import MAX_LOG_LENGTH, CheckReport, MergeRecord, MergeState
from covey.system.process_runner import POLL_SECONDS, StopCondition

MERGE_SEAT = "merge-queue"


class MergeOptions(msgspec.Struct, frozen=True, kw_only=True):
    """With `task_ids`, only those tasks and their prerequisites are merged, even after an earlier failure."""

    task_ids: tuple[str, ...] = ()
    squash: bool = False
    pull_request: bool = False
    dry_run: bool = False


def list_candidates(
    project: Project, session: Session, task_ids: Sequence[str] = (), remote_merge_ids: Sequence[str] = ()
) -> MergeCandidates:
    """Return the tasks in `task_ids`, or every unmerged task that is recent or still has its branch."""
    if task_ids:
        return session.call(ListMergeCandidates(task_ids=list(task_ids), only_named=True))
    prefix = f"refs/heads/{TASK_BRANCH_PREFIX}"
    branch_ids = project.repository.git.run("for-each-ref", "--format=%(refname:lstrip=3)", prefix).split()
    return session.call(ListMergeCandidates(task_ids=branch_ids, remote_merge_ids=list(remote_merge_ids)))


def require_check(project: Project) -> None:
    if not project.config.check.strip():
        hint = "Run `covey init`, or give --check COMMAND."
        raise CoveyError(
            "Merging needs a check, and this repository has none.", code="missing_check", hint=hint
        )


class MergeQueue:
    """Use each instance for one call of `run`."""

    def __init__(
        self, project: Project, session: Session, options: MergeOptions, log: Log, should_stop: StopCondition
    ) -> None:
        self.report = MergeReport(target=project.config.target)
        self._project = project
        self._repository = project.repository
        self._session = session
        self._options = options
        self._log = log
        self._should_stop = should_stop
        self._verifier = Verifier(project, log, should_stop)
        self._entries: dict[str, Entry] = {}
        self._merged_ids: set[str] = set()
        self._pull_request_entries: list[Entry] = []
        self._remote_merge_ids: set[str] = set()
        """The tasks that another machine has merged, and that this target lacks."""
        self._unrecorded_ids: set[str] = set()
        """Those of `_merged_ids` that are recorded as merged only along with their fix task."""
        self._fetch_problems: dict[str, str] = {}

    def run(self) -> MergeReport:
        require_check(self._project)
        self._project.require_target_branch()
        options, config = self._options, self._project.config
        if not config.setup:
            require_program("check", config.check, self._repository.root, self._repository.git.environment)
        with self._lock_queue(), contextlib.closing(self._verifier), contextlib.ExitStack() as lease:
            pull_request = PullRequestDestination(self._project) if options.pull_request else None
            destination = pull_request or BranchDestination(self._project)
            if not options.dry_run:
                record_removed_work(self._project, self._session, self._log)
            listing = self._fetch_candidates()
            if listing.lease_name and listing.candidates and not options.dry_run:
                lease.enter_context(
                    hold_team_lease(self._session, listing.lease_name, self._log, self._should_stop)
                )
                # Its last holder may have merged some of them.
                listing = self._fetch_candidates()
            self._load_entries(listing.candidates)
            try:
                while self._run_round(destination):
                    if self._should_stop():
                        raise OperationStopped("The merge queue was stopped.")
            finally:
                self.report.check_runs = self._verifier.run_count
            self.report.head = destination.get_head()
            if pull_request and self._pull_request_entries:
                self._open_pull_request(pull_request)
            elif listing.finished_ids and not options.dry_run:
                self._delete_empty_branches(listing.finished_ids)
        return self.report

    def _lock_queue(self) -> contextlib.AbstractContextManager[object]:
        lock = FileLock(self._repository.common_directory / "covey-merge.lock")
        is_waiting = False
        while True:
            try:
                return lock.acquire(timeout=POLL_SECONDS)
            except Timeout:
                if self._should_stop():
                    raise OperationStopped("The merge queue was stopped.") from None
                if not is_waiting:
                    self._log("waiting for another merge in this repository")
                is_waiting = True

    def _fetch_candidates(self) -> MergeCandidates:
        """List the candidates, and fetch those of their commits that this clone lacks."""
        project, session = self._project, self._session
        listing = list_candidates(project, session, self._options.task_ids)
        remote_ids = [] if self._options.pull_request else list_missing_merges(project, listing.remote_merges)
        if remote_ids:
            listing = list_candidates(project, session, remote_merge_ids=remote_ids)
        self._remote_merge_ids = set(remote_ids)
        # Those come first, so that a conflict is blamed on the task that no machine has merged yet.
        listing.candidates.sort(key=lambda each: each.task_id not in self._remote_merge_ids)
        candidates = [each for each in listing.candidates if each.is_trusted]
        local_commits = set(
            filter_local_commits(self._repository.git, (each.git.commit for each in candidates))
        )
        missing_ids = [each.task_id for each in candidates if each.git.commit not in local_commits]
        self._fetch_problems = fetch_commits(session, missing_ids, self._log, self._should_stop)
        return listing

    def _load_entries(self, candidates: Sequence[MergeCandidate]) -> None:
        self._entries = resolve_entries(self._repository, candidates, self._remote_merge_ids)
        triage = Triage(
            self._entries,
            self._options.task_ids,
            self._project.approvals.read_approval().commits,
            self._fetch_problems,
        )
        for candidate in candidates:
            task_id, record = candidate.task_id, candidate.record
            # The other machine merged it by way of its fix task, and so will this one.
            if task_id in self._remote_merge_ids and record and record.fix_task_id:
                candidate.is_selected = False
            if not candidate.is_selected:
                continue
            if held := triage.find_hold(candidate):
                self.report.unmerged[task_id] = held
            elif (
                record
                and record.pull_request
                and self._options.pull_request
                and task_id not in self._options.task_ids
            ):
                self._leave_out(task_id, f"it is in {record.pull_request}")
                self._merged_ids.add(task_id)

    def _run_round(self, destination: Destination) -> bool:
        """Build and check one batch. Return whether another round could merge more."""
        head = destination.get_head()
        self._record_contained_entries(head)
        decided_ids = self._merged_ids | self.report.unmerged.keys()
        ready_entries = [
            entry
            for task_id, entry in self._entries.items()
            if task_id not in decided_ids and entry.candidate.is_selected
        ]
        builder = BatchBuilder(self._project, self._entries, squash=self._options.squash)
        batch = builder.build_batch(head, ready_entries, self._merged_ids)
        if self._options.dry_run:
            self.report.merged = [step.entry.task_id for step in batch.steps]
            batch.conflicts |= batch.deferred
        if not batch.steps or self._options.dry_run:
            self._record_exclusions(batch)
            return False
        count = len(batch.steps)
        report = self._verify_prefix(batch, count)
        if report.passed:
            self._advance(destination, batch, count, report)
        elif not (baseline := self._verify_base(head)).passed:
            if not self._merge_repair(destination, builder, batch):
                self.report.target_failure = baseline.log
                for entry in ready_entries:
                    self._leave_out(entry.task_id, f"{self.report.target} fails the check without it too")
                return False
        else:
            self._bisect_failure(destination, batch)
        return True

    def _verify_prefix(self, batch: Batch, count: int) -> CheckReport:
        task_ids = [step.entry.task_id for step in batch.steps[:count]]
        label = f"{self.report.target} with {task_ids[0] if count == 1 else f'{count} tasks'}"
        return self._verifier.verify_commit(batch.steps[count - 1].commit, label)

    def _verify_base(self, head: str) -> CheckReport:
        """Check the target alone, twice if it fails. A cached pass would hide a broken environment."""
        report = self._verifier.verify_commit(head, f"{self.report.target} alone", use_cache=False)
        if report.passed:
            return report
        self._verifier.require_check_program()
        return self._verifier.verify_commit(head, f"{self.report.target} alone, again", use_cache=False)

    def _bisect_failure(self, destination: Destination, batch: Batch) -> None:
        reports: dict[int, CheckReport] = {}

        def check_prefix(count: int) -> bool:
            reports[count] = self._verify_prefix(batch, count)
            return reports[count].passed

        bisection = bisect_batch(len(batch.steps), check_prefix)
        count = bisection.passing_count
        if bisection.was_flaky:
            self._log("the check is flaky: it failed and then passed on the same tree")
        if count and not self._advance(destination, batch, count, reports[count]):
            return
        if not bisection.was_flaky:
            entry = batch.steps[count].entry
            self._record_failures(
                {entry.task_id: self._build_record(entry, "check_failed", check=reports[count + 1])}
            )

    def _merge_repair(self, destination: Destination, builder: BatchBuilder, batch: Batch) -> bool:
        """Look for a task that, with its prerequisites, makes a failing target pass, and merge it."""
        entries = {step.entry.task_id: step.entry for step in batch.steps}
        entries |= {task_id: self._entries[task_id] for task_id in batch.deferred}
        for entry in entries.values():
            group_ids = {entry.task_id}
            for other in reversed(entries.values()):
                if not group_ids.isdisjoint([other.task_id, *other.candidate.fixes]):
                    group_ids.update([other.task_id, *other.candidate.after])
            group = [each for each in entries.values() if each.task_id in group_ids]
            trial = builder.build_batch(batch.base, group, self._merged_ids)
            if trial.steps and (report := self._verify_prefix(trial, len(trial.steps))).passed:
                self._advance(destination, trial, len(trial.steps), report)
                return True
        return False

    def _advance(self, destination: Destination, batch: Batch, count: int, report: CheckReport) -> bool:
        new_head, entries = batch.steps[count - 1].commit, [step.entry for step in batch.steps[:count]]
        if self._exclude_withdrawn_entries(entries):
            return False
        if not destination.advance(batch.base, new_head):
            self._log(f"{self.report.target} moved during the check, so the batch is rebuilt")
            return False
        self._record_merged(entries, new_head, report)
        return True

    def _exclude_withdrawn_entries(self, entries: Sequence[Entry]) -> bool:
        """Leave out the entries that a user sent back or denied during the check. Return whether any was."""
        task_ids = [name for entry in entries for name in (entry.task_id, *entry.candidate.fixes)]
        reasons = {
            task.task_id: f"{task.task_id} was sent back"
            if task.replaced_by
            else f"{task.task_id} was denied"
            for task in self._session.call(ListTasks(task_ids=task_ids)).tasks
            if task.replaced_by or task.merge == "rejected"
        }
        for entry in entries:
            for name in reasons.keys() & {entry.task_id, *entry.candidate.fixes}:
                self._leave_out(entry.task_id, reasons[name])
                self._log(f"{reasons[name]} during the check, so the batch is rebuilt")
        return bool(reasons)

    def _record_contained_entries(self, head: str) -> None:
        """Record the tasks that a user, or a run that was killed, has already merged."""
        entries = []
        for task_id, entry in self._entries.items():
            if task_id in self._merged_ids or not entry.candidate.is_trusted:
                continue
            if contains_work(self._repository, head, entry.commit):
                if self._awaits_remote_fix(entry, head):
                    self._merged_ids.add(task_id)
                    self._unrecorded_ids.add(task_id)
                    self.report.unmerged.pop(task_id, None)
                elif (
                    entry.lacks_changes or self._was_removed_elsewhere(entry)
                ) and task_id not in self._options.task_ids:
                    # It is not called merged, but there is no commit for its dependents to wait for.
                    self._merged_ids.add(task_id)
                    if not entry.lacks_changes:
                        self.report.unmerged.pop(task_id, None)
                else:
                    entries.append(entry)
        if entries:
            self._record_merged(entries, head, None)

    def _was_removed_elsewhere(self, entry: Entry) -> bool:
        """Return whether another clone's target lost `entry`. Recording it as merged would hide that."""
        record = entry.candidate.record
        return record is not None and record.removed_in not in ("", compute_clone_id(self._repository))

    def _awaits_remote_fix(self, entry: Entry, head: str) -> bool:
        """Return whether `entry`, though in `head`, still needs the fix task that another machine gave it."""
        record = entry.candidate.record
        if not (record and record.is_failure and record.merged_as):
            return False
        return not (
            self._repository.has_commit(record.head) and self._repository.is_ancestor(record.head, head)
        )

    def _record_merged(self, entries: Sequence[Entry], head: str, check: CheckReport | None) -> None:
        """Record `entries`, and the tasks that they fix. `check` is None if `head` had them already."""
        task_ids = [name for entry in entries for name in (*reversed(entry.candidate.fixes), entry.task_id)]
        merged = [
            self._entries[name]
            for name in dict.fromkeys(task_ids)
            if name in self._entries and (name not in self._merged_ids or name in self._unrecorded_ids)
        ]
        self._unrecorded_ids.difference_update(task_ids)
        self._merged_ids.update(task_ids)
        for task_id in task_ids:
            self.report.unmerged.pop(task_id, None)
        if self._options.dry_run:
            return
        if self._options.pull_request and (check or self._pull_request_entries):
            self._pull_request_entries += merged
            return
        records = {
            entry.task_id: self._build_record(entry, "merged", merged_as=head, check=check)
            for entry in merged
        }
        # The branches go first: after a crash, only a task that is not yet recorded is looked at again.
        for entry in merged:
            self._delete_branch(entry.candidate.git.branch, entry.commit)
        # The first machine's record stands.
        new_records = {name: record for name, record in records.items() if name not in self._remote_merge_ids}
        self._session.call(RecordMerges(records=new_records))
        if self._options.squash:
            remove_commit_refs(self._repository.git, [entry.commit for entry in merged])
        self.report.merged += records
        verb = "merged into" if check else "found already in"
        self._log(f"{verb} {self.report.target} at {head[:12]}: {', '.join(records)}")

    def _delete_empty_branches(self, task_ids: Sequence[str]) -> None:
        """Delete the branches of `task_ids` that have no commit which the target lacks."""
        branches = {get_task_branch(task_id) for task_id in task_ids}
        listing = (
            "for-each-ref",
            f"--merged={self.report.head}",
            "--format=%(refname:lstrip=2) %(objectname)",
        )
        for line in self._repository.git.run(*listing, f"refs/heads/{TASK_BRANCH_PREFIX}").splitlines():
            branch, commit = line.split()
            if branch in branches:
                self._delete_branch(branch, commit)

    def _delete_branch(self, branch: str, commit: str) -> None:
        if branch.startswith(TASK_BRANCH_PREFIX) and not self._repository.find_branch_checkout(branch):
            # git refuses if the branch is no longer at `commit`.
            self._repository.git.query("update-ref", "-d", f"refs/heads/{branch}", commit)

    def _record_exclusions(self, batch: Batch) -> None:
        records = {}
        exclusions: dict[MergeState, dict[str, list[str]]] = {
            "conflict": batch.conflicts,
            "needs_approval": batch.unapproved,
        }
        for state, paths_by_task in exclusions.items():
            for task_id, paths in paths_by_task.items():
                detail = "\n".join(paths)[:MAX_LOG_LENGTH]
                records[task_id] = self._build_record(self._entries[task_id], state, detail=detail)
        self._record_failures(records)
        for task_id, prerequisite_ids in batch.waiting.items():
            self._leave_out(task_id, f"it waits for {', '.join(prerequisite_ids)}")
        for task_id, error_message in batch.errors.items():
            self._leave_out(task_id, error_message)

    def _record_failures(self, records: Mapping[str, MergeRecord]) -> None:
        records = dict(records)
        # Each of two diverged machines would otherwise add a fix task for the same conflict.
        rival_ids = [
            name
            for name, entry in self._entries.items()
            if (record := entry.candidate.record)
            and record.is_failure
            and record.merged_as
            and name not in self.report.merged
        ]
        for name in self._remote_merge_ids.intersection(records) if rival_ids else ():
            if records[name].is_failure:
                del records[name]
                self._leave_out(
                    name, f"another machine merged it, and it waits for the fix of {rival_ids[0]}"
                )
        changed = {
            name: record
            for name, record in records.items()
            if record != self._entries[name].candidate.record
            and (record.is_failure or name not in self._remote_merge_ids)
        }
        fix_task_ids = {}
        if changed and not self._options.dry_run:
            base_task_ids = [entry.task_id for entry in self._pull_request_entries]
            fix_task_ids = self._session.call(
                RecordMerges(records=changed, base_task_ids=base_task_ids)
            ).fix_task_ids
        for task_id, record in records.items():
            record = msgspec.structs.replace(record, fix_task_id=fix_task_ids.get(task_id, ""))
            self.report.unmerged[task_id] = unmerged = describe_record(
                task_id, record, is_dry_run=self._options.dry_run
            )
            if task_id in changed and not self._options.dry_run:
                self._log(f"{task_id}: {unmerged.reason}")

    def _open_pull_request(self, destination: PullRequestDestination) -> None:
        entries = self._pull_request_entries
        self.report.pull_request = url = destination.open_pull_request(entries)
        records = {
            entry.task_id: self._build_record(entry, "unmerged", pull_request=url) for entry in entries
        }
        self._session.call(RecordMerges(records=records))
        self.report.merged += records

    def _build_record(
        self, entry: Entry, state: MergeState, *, check: CheckReport | None = None, **fields: str
    ) -> MergeRecord:
        record = MergeRecord(state, entry.candidate.git.commit, self.report.target, check=check, **fields)
        if not record.is_failure:
            return record
        previous = entry.candidate.record
        is_remote = previous and (entry.task_id in self._remote_merge_ids or previous.is_failure)
        merged_as = previous.merged_as if previous and is_remote else ""
        return msgspec.structs.replace(record, head=self._project.get_target_head(), merged_as=merged_as)

    def _leave_out(self, task_id: str, reason: str) -> None:
        self.report.unmerged[task_id] = UnmergedTask("unmerged", reason)
