"""The workspace of an attempt that runs in a pooled worktree, on its task's branch."""

from collections.abc import Collection, Sequence
from pathlib import Path

import msgspec

from covey.errors import CoveyError
from covey.git.bundle import keep_commit
from covey.git.command import DEFAULT_TIMEOUT_SECONDS, GitError
from covey.git.committing import HookRejectedError, commit_changes
from covey.git.merging import SQUASH_TRAILER, contains_work, list_former_heads
from covey.git.repository import get_task_branch
from covey.git.secret_scan import find_added_secret
from covey.git.side_effects import SideEffectMonitor
from covey.git.start_point import StartPoint, compute_start_point
from covey.git.status import WorktreeStatus
from covey.git.task_refs import find_final_commit
from covey.git.worktree import Worktree
from covey.operations.delivery import WorkContext
from covey.project.check import WorktreeChecker
from covey.project.log_excerpt import extract_log_excerpt
from covey.project.project import Log, Project
from covey.protocol.delivery import CheckReport, GitState
from covey.system.process_runner import StopCondition
from covey.worker.conflict_choices import describe_conflicts, parse_choices
from covey.worker.outcome import AttemptResult
from covey.worker.task_file import Feedback, TaskFile

_MAX_NEWER_COMMITS = 10


class BranchInUseError(CoveyError):
    """The task's branch is checked out in another worktree, so it cannot move."""


class WorktreeWorkspace:
    """A pooled worktree on the task's branch.

    `hook_timeout_seconds` limits each commit. The target has an amended or rebased copy of each of
    `rewritten_commits`, so a dependency at one of those is not merged again.
    """

    def __init__(
        self,
        project: Project,
        worktree: Worktree,
        log: Log,
        should_stop: StopCondition,
        *,
        job_index: int,
        context: WorkContext,
        rewritten_commits: Collection[str],
        hook_timeout_seconds: float | None,
    ) -> None:
        self.directory = worktree.root / project.repository.subdirectory
        self.root = worktree.root
        self.is_merging = False
        self._project = project
        self._repository = project.repository
        self._worktree = worktree
        self._log = log
        self._should_stop = should_stop
        self._checker = WorktreeChecker(project, worktree, log, should_stop, job_index)
        self._context = context
        self._rewritten_commits = rewritten_commits
        self._hook_timeout_seconds = hook_timeout_seconds or DEFAULT_TIMEOUT_SECONDS
        self._start = StartPoint(base="", head="")
        self._own_commit = ""
        """The commit that this attempt made in an earlier round. The next round amends it."""
        self._committed_status: WorktreeStatus | None = None
        """Set while the agent has not run since its work was committed."""
        self._check: CheckReport | None = None
        self._preserved_path = ""
        self._monitor: SideEffectMonitor | None = None

    def prepare(self, task: TaskFile) -> None:
        project, branch = self._project, get_task_branch(task.task_id)
        if git_directory := self._repository.find_branch_checkout(branch):
            root = self._repository.get_worktree_root(git_directory)
            raise BranchInUseError(f"The task's branch, {branch}, is checked out in {root}.")
        target_head, start = self._compute_start(task, branch)
        self._start = start
        project.check_out(self._worktree, start.head, self._should_stop)
        if failure := self._checker.ensure_setup():
            if start.head == target_head:
                raise CoveyError(
                    f"Set-up failed:\n{failure.log}\n", hint="Correct `setup`, or the target branch."
                )
            task.feedback = Feedback("setup", failure.log)
        elif start.head == target_head:
            self._checker.require_check_program()
        task.branch, task.check, task.has_earlier_work = branch, project.config.check, start.has_earlier_work
        task.newer_commits = self._list_newer_commits(task, start)
        self._begin_task(task, start)

    def begin_turn(self) -> dict[str, str]:
        self._committed_status = self._check = None
        self.directory.mkdir(parents=True, exist_ok=True)
        worktree, target = self._worktree, self._project.config.target
        self._monitor = SideEffectMonitor(self._repository, worktree.git, worktree.state.branch, target)
        return self._checker.build_environment()

    def end_turn(self) -> Feedback | None:
        assert self._monitor
        if not self._worktree.root.is_dir():
            raise CoveyError(
                f"The worktree {self._worktree.root} was deleted.", hint="Start the worker again."
            )
        effects = self._monitor.review_turn()
        for repair in effects.repairs:
            self._log(repair)
        if not effects.stray_work:
            return None
        self._log(f"left work outside its branch, which is kept as {', '.join(effects.stray_work)}")
        return Feedback("stray_work", "\n".join(effects.stray_work))

    def apply_conflict_choices(self, task: TaskFile, answer: str) -> str:
        worktree = self._worktree
        if not worktree.state.conflicted_paths:
            return answer
        # A choice does not overwrite a file that the agent has changed.
        versions, answer = parse_choices(answer, worktree.find_undecided_conflicts())
        worktree.keep_versions(versions)
        task.unmarked_conflicts = describe_conflicts(worktree.find_undecided_conflicts())
        return answer

    def commit_work(self, task: TaskFile, messages: Sequence[str]) -> Feedback | None:
        worktree = self._worktree
        worktree.remove_inputs()
        status = worktree.read_work_status()
        if paths := worktree.list_uncommittable_paths(status):
            return Feedback("uncommittable", "\n".join(paths))
        if not self._is_on_track(status):
            status = self._return_to_branch(task, status)
        if worktree.untrack_local_files(status, self._project.local_files, self._start):
            status = worktree.read_status()
        task.conflicts = []
        task.unmarked_conflicts = describe_conflicts(worktree.find_undecided_conflicts())
        if paths := worktree.list_unresolved_paths():
            return Feedback("conflict", "\n".join(paths))
        if task.unmarked_conflicts:
            return Feedback("undecided_conflict", "\n".join(each.path for each in task.unmarked_conflicts))
        merge_heads = worktree.read_merge_heads()
        squashed_commits = self._start.squashed_commits
        if status.has_changes or merge_heads or (squashed_commits and not self._own_commit):
            trailers = "".join(f"{SQUASH_TRAILER}: {commit}\n" for commit in squashed_commits)
            messages = [message + trailers for message in messages]
            git = msgspec.structs.replace(
                worktree.git, should_stop=self._should_stop, timeout_seconds=self._hook_timeout_seconds
            )
            try:
                commit_changes(
                    worktree, git, status, messages, amend=status.head == self._own_commit and not merge_heads
                )
            except HookRejectedError as error:
                output = extract_log_excerpt(self._project.redactor.redact_text(error.output)) or f"{error}."
                return Feedback("commit_message" if error.hook_name == "commit-msg" else "hook", output)
            self._own_commit = worktree.git.run("rev-parse", "HEAD")
            status = WorktreeStatus(head=self._own_commit, branch=status.branch, ignored=status.ignored)
        if secret := self._find_secret(status.head):
            worktree.uncommit_work(self._start)
            return Feedback("secret", secret)
        self.is_merging, self._committed_status = False, status
        return None

    def run_check(self, task: TaskFile) -> CheckReport | None:
        status = self._committed_status
        assert status
        tree = self._repository.get_tree(status.head)
        # A hub's step outside a repository run often changes no file.
        if not task.check or (task.folder and tree == self._repository.get_tree(self._start.base)):
            return None
        self._check = self._checker.run_check(tree, self._worktree.list_agent_files(status))
        return self._check

    def finish(self) -> GitState | None:
        worktree, repository, base = self._worktree, self._repository, self._start.base
        if not (worktree.state.task_id and worktree.root.is_dir()):
            return None
        branch = worktree.state.branch
        try:
            commit, preserved = worktree.end_task(
                self._project.worktrees.preserved_directory,
                self._committed_status,
                is_clean=self._check is not None,
            )
            no_change = commit == base or not repository.list_changed_paths(base, commit)
            has_secret = self._committed_status is None and bool(self._find_secret(commit))
        except (GitError, OSError) as error:
            worktree.retain()
            self._log(f"its work could not be saved to {branch}, and is kept in {worktree.root}. {error}")
            head = self._committed_status.head if self._committed_status else self._start.head
            is_dirty = self._committed_status is None
            return GitState(head, branch, is_dirty, base, check=self._check, preserved=str(worktree.root))
        if preserved:
            self._report_preserved_files(preserved)
        if commit == base and self._committed_status is None:
            # An unfinished attempt that left nothing needs no branch.
            repository.git.query("update-ref", "-d", f"refs/heads/{branch}", commit)
        is_dirty = self._committed_status is None and (not no_change or worktree.state.is_retained)
        no_change &= not is_dirty
        return GitState(
            commit, branch, is_dirty, base, no_change, self._check, self._preserved_path, has_secret
        )

    def should_submit_failure(self, result: AttemptResult) -> bool:
        return False

    def release_task(self) -> None:
        """The merge queue deletes the task's branch."""

    def _find_secret(self, commit: str) -> str:
        bases = self._list_received_commits()
        return find_added_secret(self._repository.git, self._project.redactor, commit, bases)

    def _list_received_commits(self) -> list[str]:
        """Return the commits whose history is not this task's own work."""
        return [self._start.base, *self._start.merge_heads]

    def _compute_start(self, task: TaskFile, branch: str) -> tuple[str, StartPoint]:
        """Return the commit that work starts from, and that commit with the task's inputs."""
        target_head = self._project.get_target_head()
        return target_head, compute_start_point(
            self._repository,
            target_head,
            self._list_dependency_commits(task),
            self._list_earlier_work(task, branch),
            list_former_heads(self._repository, self._project.config.target),
        )

    def _report_preserved_files(self, directory: Path) -> None:
        self._log(f"left files that its commit does not hold in {directory}")
        self._preserved_path = str(directory)

    def _begin_task(self, task: TaskFile, start: StartPoint) -> None:
        assert task.branch
        self._worktree.begin_task(task.task_id, task.branch, start)
        self.is_merging = bool(start.merge_heads)
        task.conflicts = start.conflicted_paths
        task.unmarked_conflicts = describe_conflicts(self._worktree.state.unmarked_conflicts)
        if start.conflicted_paths:
            self._log(f"starts with conflicts in {', '.join(start.conflicted_paths[:5])}")

    def _list_dependency_commits(self, task: TaskFile) -> list[str]:
        commits = []
        # The conflict or failure may not occur on this machine's target.
        if self._repository.has_commit(head := self._context.remote_target_head) and (
            head not in list_former_heads(self._repository, self._project.config.target)
        ):
            commits.append(head)
        commits += filter(self._repository.has_commit, self._context.removed_commits)
        for dependency in task.dependencies:
            if dependency.dirty and (
                final := find_final_commit(self._repository, dependency.task_id, dependency.completed_by)
            ):
                dependency.commit, dependency.dirty = final, False
            if self._repository.has_commit(dependency.commit):
                commits.append(dependency.commit)
                dependency.commit_missing = False
            elif dependency.commit_missing:
                self._log(f"starts without the commit of {dependency.task_id}, and is told to fetch it")
        return [commit for commit in commits if commit not in self._rewritten_commits]

    def _list_newer_commits(self, task: TaskFile, start: StartPoint) -> list[str]:
        fixed_commit = next((each.commit for each in task.dependencies if each.task_id == task.fixes), "")
        if not self._repository.has_commit(fixed_commit):
            return []
        options = ("--no-merges", "--format=%h %s", f"--max-count={_MAX_NEWER_COMMITS}")
        pathspecs = [f":(top,literal){path}" for path in start.conflicted_paths[:_MAX_NEWER_COMMITS]]
        return self._repository.git.run(
            "log", *options, f"{fixed_commit}..{start.base}", "--", *pathspecs
        ).splitlines()

    def _list_earlier_work(self, task: TaskFile, branch: str) -> list[str]:
        """Return the head of the task's own branch, or else of the task that it replaces."""
        git, commits = self._repository.git, []
        has_remote_work = self._adopt_remote_attempt(task.task_id, branch)
        if head := self._repository.find_branch_head(branch):
            committed_at = int(git.run("log", "-1", "--format=%ct", head))
            if (
                has_remote_work
                or task.attempt > 1
                or task.answers
                or committed_at >= self._context.created_at_ms // 1000
            ):
                commits.append(head)
            elif not contains_work(self._repository, self._project.get_target_head(), head):
                # An older task had the same id.
                git.run("branch", "--force", f"{branch}.{head[:8]}", head)
                self._log(f"an older branch called {branch} is kept as {branch}.{head[:8]}")
        if task.replaces:
            replaced_branch = get_task_branch(task.replaces.task_id)
            replaced_head = self._repository.find_branch_head(replaced_branch)
            task.earlier_branches = [replaced_branch] if replaced_head else []
            if self._repository.has_commit(self._context.replaced_remote_attempt):
                replaced_head = self._context.replaced_remote_attempt
            if self._repository.has_commit(task.replaces.commit):
                replaced_head, task.replaces.commit_missing = task.replaces.commit, False
            if replaced_head and not commits:
                commits.append(replaced_head)
        task.earlier_branches += [branch] * (head in commits)
        return commits

    def _adopt_remote_attempt(self, task_id: str, branch: str) -> bool:
        """Move `branch` to the latest attempt if another machine made it, and return whether one did."""
        repository, commit = self._repository, self._context.remote_attempt
        if not repository.has_commit(commit):
            if commit:
                self._log(f"starts without the unfinished work of another machine, commit {commit[:12]}")
            return False
        # Otherwise an attempt here has started from it, and crashed before it could record its own commit.
        if commit not in list_former_heads(repository, branch):
            if (head := repository.find_branch_head(branch)) and not repository.is_ancestor(head, commit):
                ref = keep_commit(repository.git, task_id, head)
                self._log(f"this machine's earlier attempt is kept as {ref}")
            repository.git.run("update-ref", "--create-reflog", f"refs/heads/{branch}", commit)
        return True

    def _is_on_track(self, status: WorktreeStatus) -> bool:
        """Return whether the next commit will be on the task's branch, and descend from its start."""
        start, merge_heads = self._start, self._worktree.read_merge_heads()
        if status.branch != self._worktree.state.branch or not status.head:
            return False
        missing = {start.head, *start.merge_heads} - {status.head, *merge_heads}
        return all(self._repository.is_ancestor(commit, status.head) for commit in missing)

    def _return_to_branch(self, task: TaskFile, status: WorktreeStatus) -> WorktreeStatus:
        """Merge what the agent has into the task's branch, after it switched branch or aborted a merge."""
        worktree, start = self._worktree, self._start
        assert task.branch
        earlier_work = [
            start.head,
            self._repository.find_branch_head(task.branch),
            worktree.create_snapshot(status),
        ]
        merged = compute_start_point(
            self._repository, start.base, start.merge_heads, [each for each in earlier_work if each]
        )
        # If this is interrupted, the index may already have lost the agent's files, so they get a ref first.
        if preserved := worktree.end_task(self._project.worktrees.preserved_directory)[1]:
            self._report_preserved_files(preserved)
        self._project.check_out(worktree, merged.head, self._should_stop)
        self._begin_task(task, merged)
        return worktree.read_status()
