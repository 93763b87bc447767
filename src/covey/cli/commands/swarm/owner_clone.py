"""The user's clone in a repository run: it supplies the base, and receives the answer as a branch."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from covey.cli.commands.swarm.base_bundles import BaseBundler
from covey.cli.progress import log_progress
from covey.client.session import Session
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.git import run_commits
from covey.git.bundle import filter_local_commits, get_commit_ref, keep_commit, remove_merged_commit_refs
from covey.git.merging import contains_work
from covey.git.repository import Repository, get_task_branch
from covey.git.status import read_status
from covey.hub_connector.commits import download_archive
from covey.hubclient.client import HubClient
from covey.hubclient.commit_files import select_chunks
from covey.hubclient.runs import BaseUpload, CloneQuery, Clones, NewGoal, RunView
from covey.merge_queue.queue import MergeOptions, MergeQueue, require_check
from covey.merge_queue.report import MergeReport
from covey.operations import table
from covey.operations.table import USER_SEAT
from covey.project.config import CONFIG_FILE
from covey.project.project import Project, load_config
from covey.protocol.delivery import GitState
from covey.protocol.labels import format_names
from covey.protocol.repository_runs import Clone, RunRepository, get_bundle_name, get_run_name
from covey.system.process_runner import ProcessRunner

_MAX_LISTED_PATHS = 5


class OwnerClone:
    """An initialised clone. `print_status` shows a line to the user."""

    def __init__(self, project: Project, session: Session, print_status: Callable[[str], None]) -> None:
        self._project = project
        self._repository = project.repository
        self.directory = str(project.repository.root)
        self._session = session
        self._print_status = print_status
        self._bundler = BaseBundler(project.repository, print_status)
        self._project_id = run_commits.read_project_id(
            project.repository, session.call(table.SyncHealth()).node_id
        )
        self._delivered_commit = ""
        # Several commands may follow one run, and each creates its branch and its task if they are missing.
        self._lock = FileLock(session.state_directory.get_path("run_delivery.lock"))

    def describe_base(self, *, will_merge: bool) -> RunRepository:
        """Return the repository of a new run, and tell the user what it starts from."""
        status = read_status(self._repository.git)
        if will_merge:
            self.require_mergeable(status.head)
        self._print_status(f"A repository run from {status.branch or 'HEAD'} at {status.head[:12]}.")
        if paths := [path for path in (*status.changed, *status.untracked) if path != CONFIG_FILE]:
            listing = format_names(paths, _MAX_LISTED_PATHS)
            self._print_status(f"Uncommitted changes are not sent, and no agent sees them: {listing}")
        return RunRepository(self._project_id, status.head)

    def require_mergeable(self, base: str) -> None:
        require_check(self._project)
        self._project.require_target_branch()
        if not self._is_in_target(base):
            target = self._project.config.target
            raise CoveyError(
                f"The run's base, {base[:12]}, has commits that {target} lacks, which --merge would add.",
                code="base_not_in_target",
                hint=f"Start from {target}, or leave --merge out and merge the run's branch yourself.",
            )

    def is_clone_of(self, run: RunView) -> bool:
        return run.repository is not None and run.repository.includes_clone(Clone(self._project_id))

    async def attach_base(self, hub: HubClient, goal: NewGoal, repository: RunRepository) -> None:
        """Make `goal` a run on `repository`, with its base for the online workers that lack it."""
        clones = await hub.call("POST /a2a/repository/clones", CloneQuery(repository.project), Clones)
        sources, goal.attachments = self._bundler.bundle_base(repository, clones.clones)
        goal.repository = RunRepository(repository.project, repository.base, sources)

    async def send_base(self, hub: HubClient, run: RunView) -> None:
        """Send the base of `run` for the workers that have come online since it was submitted."""
        assert run.repository
        query = CloneQuery(run.repository.project, run.task_id)
        clones = await hub.call("POST /a2a/repository/clones", query, Clones)
        if self._repository.has_commit(run.repository.base):
            sources, attachments = self._bundler.bundle_base(run.repository, clones.clones)
            if sources:
                await hub.add_base_sources(BaseUpload(run.task_id, sources, attachments))

    async def receive_answer(self, hub: HubClient, run: RunView) -> None:
        """Import the commit of the answer of `run`, and point the run's branch at it."""
        if not (run.repository and run.commit) or run.commit.git.commit == self._delivered_commit:
            return
        repository, base, commit = self._repository, run.repository.base, run.commit.git.commit
        filenames = {base: "", commit: get_bundle_name(run.commit.task_id, commit)}
        if not repository.has_commit(base):
            sources = run.repository.sources
            filenames[base] = max(
                map(sources.__getitem__, filter_local_commits(repository.git, sources)), default=""
            )
        with tempfile.TemporaryDirectory(prefix="covey-") as directory:
            paths = {each: Path(directory, f"{index}.zip") for index, each in enumerate(filenames)}
            for each, path in paths.items():
                await download_archive(hub, select_chunks(run.files, filenames[each]), path)
            with self._lock:
                run_commits.receive_commits(repository, run.task_id, base, paths)
        if commit == base:
            self._print_status("The run changed no file.")
        elif not self._is_in_target(commit):
            with self._lock:
                self._move_branch(run, commit)
            statistics = repository.git.run(
                "diff", "--stat=100", "--stat-count=20", "--no-color", base, commit
            )
            self._print_status(f"{statistics}\nRead the change with: git diff {base[:12]} {commit[:12]}")
        self._delivered_commit = commit

    def record_run(self, run: RunView, *, will_merge: bool) -> bool:
        """Record the accepted `run` as a finished backlog task. Return False if it has nothing to merge."""
        if not (run.repository and run.commit) or run.commit.git.commit == run.repository.base:
            return False
        task_id, base, git = get_run_name(run.task_id), run.repository.base, run.commit.git
        if will_merge:
            self.require_mergeable(base)
        elif not self._is_in_target(base):
            return False
        with self._lock:
            try:
                task = self._session.get_task(task_id)
            except CoveyError as error:
                if error.code != "task_not_found":
                    raise
                # It is paused so that no worker takes it before it is completed.
                task = self._session.call(
                    table.CreateTask(title=run.title, task_id=task_id, paused=True)
                ).task
            if task.status == "open":
                state = GitState(git.commit, get_task_branch(task_id), base=base, check=git.check)
                self._session.call(table.CompleteTask(task_id=task_id, result=run.answer, git=state))
        return True

    def finish_run(self, run: RunView, *, should_merge: bool) -> MergeReport | None:
        """Record the accepted `run`, and merge it if `should_merge`."""
        if not (run.commit and self.record_run(run, will_merge=should_merge)):
            return None
        task_id = get_run_name(run.task_id)
        if should_merge:
            options = MergeOptions(task_ids=(task_id,))
            report = MergeQueue(self._project, self._session, options, log_progress, lambda: False).run()
            remove_merged_commit_refs(self._repository.git, report.target)
            return report
        if not self._is_in_target(run.commit.git.commit):
            self._print_status(f"Merge it with: covey merge {task_id}")
        return None

    def _is_in_target(self, commit: str) -> bool:
        repository = self._repository
        return repository.has_commit(commit) and contains_work(
            repository, self._project.get_target_head(), commit
        )

    def _move_branch(self, run: RunView, commit: str) -> None:
        repository, task_id = self._repository, get_run_name(run.task_id)
        head = repository.find_branch_head(branch := get_task_branch(task_id))
        keep_commit(repository.git, task_id, commit)
        if (
            head
            and head != commit
            and (
                repository.find_branch_checkout(branch)
                or not (repository.find_commit(get_commit_ref(task_id, head)) or self._is_in_target(head))
            )
        ):
            self._print_status(f"The result is commit {commit}. {branch} is checked out or has your commits.")
            return
        repository.git.run("update-ref", "--create-reflog", f"refs/heads/{branch}", commit, head or "")
        self._print_status(f"The result is on the branch {branch}:")


@contextlib.contextmanager
def open_owner_clone(print_status: Callable[[str], None]) -> Iterator[OwnerClone]:
    """Open the repository of the working directory. Raise CoveyError unless `covey.toml` is approved."""
    state_directory = StateDirectory.from_environment()
    with (
        contextlib.closing(ProcessRunner()) as runner,
        contextlib.closing(Session(state_directory, USER_SEAT, is_user=True, is_command=True)) as session,
    ):
        repository = Repository(os.getcwd(), runner)
        config = load_config(repository, state_directory, log_progress, check=None, setup=None)
        yield OwnerClone(Project(repository, config, state_directory, log_progress), session, print_status)
