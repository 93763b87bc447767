"""One pooled worktree. It is reset between tasks, after everything that an agent left has been saved."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from covey.config.config_file import replace_file
from covey.git.case_renames import find_case_mismatches, stage_case_renames
from covey.git.command import Git
from covey.git.conflicts import (
    FileVersions,
    check_out_version,
    combine_file_versions,
    compute_path_digest,
    has_conflict_markers,
    parse_file_versions,
)
from covey.git.merging import merge_commits
from covey.git.repository import Repository
from covey.git.start_point import StartPoint, create_snapshot_commit, read_snapshot
from covey.git.status import (
    UNCOMMITTED_CACHE_PATTERNS,
    WorktreeStatus,
    get_file_signature,
    iter_files_outside_caches,
    read_status,
)
from covey.git.submodules import list_uncommittable_paths, update_submodules
from covey.system.files import remove_file, remove_tree
from covey.system.process_runner import StopCondition

INPUT_DIRECTORY = ".covey-task"
"""Holds the inputs that are too large for a prompt. It is removed before each commit."""

_CLEAN_STATE_VALIDITY_SECONDS = 3
"""How long a worktree that was found clean is assumed to stay so. It covers tasks that run back to back."""
_TREE_SETTINGS_PATHSPECS = ("*.gitignore", "*.gitattributes", ".gitmodules")
_OPERATION_STATE = ("MERGE_HEAD", "MERGE_MSG", "MERGE_MODE", "CHERRY_PICK_HEAD", "REVERT_HEAD", "SQUASH_MSG")
_OPERATION_DIRECTORIES = ("rebase-merge", "rebase-apply", "sequencer")


class WorktreeState(msgspec.Struct, kw_only=True):
    """What is stored beside a worktree, so that another process can save its files after a crash."""

    task_id: str = ""
    """Set from the moment that an agent may write until its files have been saved."""
    branch: str = ""
    start_commit: str = ""
    """The task's base. Later commits are the task's own."""
    conflicted_paths: list[str] = []
    unmarked_conflicts: FileVersions = {}
    """The sides of those conflicts that have no markers, until the agent chooses one."""
    conflict_digests: dict[str, str] = {}
    """The digest of each path in `unmarked_conflicts` before the agent ran."""
    case_mismatches: dict[str, str] = {}
    """The tracked paths that had another case on disk before the agent ran, each with that spelling."""
    was_used: bool = False
    """An agent has run in it."""
    is_retained: bool = False
    """It holds work that could not be saved, and is not used again."""
    setup_fingerprint: str = ""
    setup_outputs: list[str] = []
    """Outputs of set-up that the repository does not ignore."""
    disposable_files: set[str] = set()
    """Ignored files that set-up or the check wrote."""
    provided_files: dict[str, tuple[int, int]] = {}
    """The signatures of the copied files and `setup_outputs`, which reveal an agent's edits to them."""
    checked_tree: str = ""
    cleaned_at: float = 0
    """The Unix time at which the last task left the files equal to HEAD, or 0."""

    @classmethod
    def from_json(cls, content: bytes) -> WorktreeState:
        # msgspec rejects the lone surrogates that stand for the bytes of a file name that is not UTF-8.
        state = cls(**json.loads(content))
        state.disposable_files = set(state.disposable_files)
        state.provided_files = {path: (mtime, size) for path, (mtime, size) in state.provided_files.items()}
        return state


class Worktree:
    """A worktree at `root` that the caller has locked. Not thread-safe."""

    def __init__(self, repository: Repository, root: Path, user_excludes: bytes) -> None:
        self.repository = repository
        self.root = root
        self._state_path = root.with_suffix(".json")
        self._excludes_path = root.with_suffix(".exclude")
        self._user_excludes = user_excludes
        self.git = repository.git.with_directory(root).with_options(
            "-c", f"core.excludesFile={self._excludes_path.as_posix()}"
        )
        has_state = self._state_path.exists() and root.exists()
        self.state = WorktreeState.from_json(self._state_path.read_bytes()) if has_state else WorktreeState()

    @property
    def git_directory(self) -> Path:
        link = os.fsdecode((self.root / ".git").read_bytes()).removeprefix("gitdir:").strip()
        return (self.root / link).resolve()

    def save_state(self, *, durable: bool = False) -> None:
        generated_paths = {*self.state.setup_outputs, *self.state.provided_files}
        patterns = [*UNCOMMITTED_CACHE_PATTERNS, *map(_escape_path, sorted(generated_paths))]
        excludes = self._user_excludes + b"\n" + os.fsencode("\n".join(patterns))
        replace_file(self._excludes_path, excludes, durable=False)
        replace_file(
            self._state_path,
            json.dumps(msgspec.structs.asdict(self.state), default=list).encode(),
            durable=durable,
        )

    def read_status(self) -> WorktreeStatus:
        return read_status(self.git)

    def read_work_status(self) -> WorktreeStatus:
        """Return the status after an agent's turn, including the renames that git would not report."""
        if self._ignores_case():
            stage_case_renames(self.git, self.state.case_mismatches)
        return self.read_status()

    def check_out(self, commit: str, local_files: Sequence[str], should_stop: StopCondition) -> None:
        """Reset the tracked files to `commit`, detached, and copy `local_files` from the user's checkout."""
        self._clear_operation_state()
        git = self.git.with_stop_condition(should_stop)
        if not self._switch_clean_tree(git, commit):
            git.run("checkout", "--quiet", "--force", "--detach", commit, run_hooks=True)
            # A killed check leaves files, and this commit may not ignore those that an earlier one did.
            if self._list_untracked_paths():
                git.run("clean", "-ffd", "--quiet")
                self.state.setup_fingerprint = ""
        update_submodules(git, self.repository.root)
        # The user's checkout may be on another branch, where a file that `commit` tracks is untracked.
        pathspecs = [f":(literal){path}" for path in local_files[:200]]
        tracked_paths = self.git.list_entries("ls-files", "-z", "--", *pathspecs) if pathspecs else []
        for path in set(local_files).difference(tracked_paths):
            source, copy = self.repository.root / path, self.root / path
            if source.is_file() and get_file_signature(copy) != _get_content_signature(source):
                copy.parent.mkdir(parents=True, exist_ok=True)
                remove_file(copy)
                shutil.copy2(source, copy)
            self.state.provided_files[path] = get_file_signature(copy)
        self.save_state()

    def begin_task(self, task_id: str, branch: str, start: StartPoint) -> None:
        """Point `branch` at `start.head`, which is checked out, and apply the uncommitted part of `start`."""
        self.state.task_id, self.state.branch, self.state.start_commit = task_id, branch, start.base
        self.state.conflicted_paths, self.state.was_used = start.conflicted_paths, True
        if start.pending_tree:
            self.git.run("read-tree", "--reset", "-u", start.pending_tree)
        if start.index_entries:
            # An entry with mode 0 removes the merged entry of its path.
            paths = dict.fromkeys(entry.partition("\t")[2] for entry in start.index_entries)
            removals = [f"0 {'0' * len(start.head)} 0\t{path}" for path in paths]
            entries = "".join(f"{entry}\0" for entry in [*removals, *start.index_entries])
            self.git.run("update-index", "-z", "--index-info", stdin=os.fsencode(entries))
        self._write_merge_heads(start.merge_heads)
        self.state.unmarked_conflicts = unmarked_conflicts = {
            path: versions
            for path, versions in start.file_versions.items()
            if len(versions) > 1 and not has_conflict_markers(self.root / path)
        }
        self.state.conflict_digests = {
            path: compute_path_digest(self.git, path) for path in unmarked_conflicts
        }
        self.state.case_mismatches = find_case_mismatches(self.git) if self._ignores_case() else {}
        # The branch may hold the only copy of the uncommitted part, so it moves once that is recoverable.
        self.save_state(durable=True)
        self.git.run("update-ref", "--create-reflog", f"refs/heads/{branch}", start.head)
        self.git.run("symbolic-ref", "HEAD", f"refs/heads/{branch}")

    def read_merge_heads(self) -> list[str]:
        path = self.git_directory / "MERGE_HEAD"
        return path.read_text().split() if path.exists() else []

    def untrack_local_files(
        self, status: WorktreeStatus, local_files: Sequence[str], start: StartPoint
    ) -> bool:
        """Take copied files and prompt inputs that the agent staged or committed out of the task's commits.

        If a commit has one, all the task's commits become staged changes. Return whether anything changed.
        """
        input_prefix = f"{self.repository.subdirectory}{INPUT_DIRECTORY}/"
        committed_paths = []
        if status.head != start.base:
            log = ("log", "-z", "--format=", "--name-only", "--no-renames", "--diff-filter=A")
            committed_paths = self.git.list_entries(
                *log, status.head, "--not", start.base, *start.merge_heads
            )
        added_paths = {*committed_paths, *status.added}
        paths = added_paths.intersection(local_files) | {p for p in added_paths if p.startswith(input_prefix)}
        if not paths:
            return False
        if not paths.isdisjoint(committed_paths):
            self.uncommit_work(start)
        self.git.run("update-index", "-z", "--force-remove", "--stdin", stdin=os.fsencode("\0".join(paths)))
        return True

    def uncommit_work(self, start: StartPoint) -> None:
        """Turn all the task's commits into staged changes, so that the next commit replaces them."""
        self.git.run("update-ref", "HEAD", start.base)
        start.head = start.base
        self._write_merge_heads(start.merge_heads)

    def list_unresolved_paths(self) -> list[str]:
        """Return the files that had conflicts when the attempt began, and still contain conflict markers."""
        return [path for path in self.state.conflicted_paths if has_conflict_markers(self.root / path)]

    def find_undecided_conflicts(self) -> FileVersions:
        """Return the conflicts without markers whose file is unchanged, and for which no side was chosen."""
        return {
            path: versions
            for path, versions in self.state.unmarked_conflicts.items()
            if compute_path_digest(self.git, path) == self.state.conflict_digests[path]
        }

    def keep_versions(self, versions: Mapping[str, str]) -> None:
        """Resolve the conflict of each path in `versions` with the version that it maps to."""
        for path, version in versions.items():
            check_out_version(self.git, path, version, self.repository.root)
            del self.state.unmarked_conflicts[path]
        self.save_state()

    def list_uncommittable_paths(self, status: WorktreeStatus) -> list[str]:
        return list_uncommittable_paths(self.git, self.repository.root, status, self.state.start_commit)

    def list_agent_files(self, status: WorktreeStatus) -> list[str]:
        """Return the ignored files that are neither caches nor unchanged outputs of Covey's own steps."""
        provided_files = self.state.provided_files
        return [
            path
            for path in iter_files_outside_caches(self.root, status.ignored)
            if (
                provided_files[path] != get_file_signature(self.root / path)
                if path in provided_files
                else path not in self.state.disposable_files
            )
        ]

    def discard_outputs(self, agent_files: Mapping[str, tuple[int, int]], *, keep_untracked: bool) -> None:
        """Undo what set-up or the check did to a committed tree, and note the ignored files that it wrote.

        `agent_files` has the signatures of the agent's ignored files from before the step. With
        `keep_untracked`, new files stay in the worktree, and are excluded from commits.
        """
        if keep_untracked:
            self.state.setup_outputs += (paths := self._list_untracked_paths())
            for path in paths:
                if not path.endswith("/"):
                    self.state.provided_files[path] = get_file_signature(self.root / path)
            self.save_state()
        status = self.read_status()
        if status.changed:
            self.git.run("reset", "--quiet", "--hard")
            update_submodules(self.git, self.repository.root)
        if status.dirty_submodules:
            self.git.run("submodule", "foreach", "--recursive", "git clean -ffd")
        if status.untracked:
            self.git.run("clean", "-ffd", "--quiet")
        for path in iter_files_outside_caches(self.root, status.ignored):
            signature = get_file_signature(self.root / path)
            if agent_files.get(path) == signature:
                continue
            if path not in self.state.provided_files:
                self.state.disposable_files.add(path)
            elif path not in agent_files:
                self.state.provided_files[path] = signature
        self.save_state()

    def remove_stale_bytecode(self, tree: str) -> None:
        """Remove the bytecode of the Python files that differ between `tree` and the last checked tree.

        Python would reuse it for a source file of the same size that was written in the same second.
        """
        previous_tree, self.state.checked_tree = self.state.checked_tree, tree
        if previous_tree in ("", tree):
            return
        changed_paths = self.git.query(
            "diff-tree", "-r", "-z", "--name-only", previous_tree, tree, "--", "*.py"
        )
        for directory in {(self.root / path).parent for path in (changed_paths or "").split("\0") if path}:
            remove_tree(directory / "__pycache__")

    def create_snapshot(self, status: WorktreeStatus, excluded_paths: Sequence[str] = ()) -> str:
        """Return a commit of the working tree, without running hooks or moving a ref."""
        parents = [*filter(None, [status.head]), *self.read_merge_heads()]
        file_versions = self.find_undecided_conflicts()
        unresolved_paths = [*self.list_unresolved_paths(), *file_versions]
        if not (status.has_changes or unresolved_paths) and len(parents) == 1:
            return status.head
        pathspecs = [f":(exclude,literal){path}" for path in excluded_paths]
        self.git.run("add", "--all", "--", ".", *pathspecs)
        tree = self.git.run("write-tree")
        return create_snapshot_commit(self.repository, tree, parents, unresolved_paths, file_versions)

    def end_task(
        self, preserved_root: Path, status: WorktreeStatus | None = None, *, is_clean: bool = False
    ) -> tuple[str, Path | None]:
        """Save all that the agent left, and release the task's branch.

        Return the head of the branch, and the directory that holds whatever that commit lacks: a new one
        under `preserved_root`, or this worktree, which is then retained. `status` saves reading it again.
        `is_clean` says that `discard_outputs` was the last thing to touch the files.
        """
        self.remove_inputs()
        (self.git_directory / "index.lock").unlink(missing_ok=True)
        status = status or self.read_work_status()
        uncommittable_paths = self.list_uncommittable_paths(status)
        commit, ref = self.create_snapshot(status, uncommittable_paths), f"refs/heads/{self.state.branch}"
        if status.branch != self.state.branch:
            commit = self._join_with_branch(commit)
        self.git.run("update-ref", "--no-deref", "HEAD", status.head or commit)
        if (commit, status.branch) != (status.head, self.state.branch):
            self.git.run("update-ref", "--create-reflog", ref, commit)
        self.state.is_retained = bool(uncommittable_paths)
        preserved = self.root if uncommittable_paths else self._move_agent_files(status, preserved_root)
        self.state.task_id, self.state.cleaned_at = "", time.time() if is_clean else 0
        self.save_state()
        return commit, preserved

    def retain(self) -> None:
        """Take the worktree out of the pool, with its files as they are, and release the task's branch."""
        self.state.is_retained = True
        with contextlib.suppress(OSError):
            self.save_state()
            self.git.query("update-ref", "--no-deref", "HEAD", "HEAD")

    def discard_history(self, *, must_reset: bool) -> None:
        """Make this idle worktree drop the commits that no ref has. `must_reset` resets it in any case."""
        is_unreferenced = self.git.run("rev-list", "-1", "HEAD", "--not", "--glob=refs/*", "--")
        if (must_reset or is_unreferenced) and (commit := self.repository.find_commit("main-worktree/HEAD")):
            self.state.branch, self.state.cleaned_at = "", 0
            self.git.run("checkout", "--quiet", "--force", "--detach", commit)
            remove_file(self.git_directory / "COMMIT_EDITMSG")
            self.save_state()
        self.git.query("reflog", "expire", "--expire-unreachable=now", "HEAD")

    def remove_inputs(self) -> None:
        remove_tree(self.root / self.repository.subdirectory / INPUT_DIRECTORY)

    def _ignores_case(self) -> bool:
        # The worktree may be on another file system than the one for which git set core.ignoreCase.
        return self.repository.ignores_case or (self.root / ".GIT").exists()

    def _switch_clean_tree(self, git: Git, commit: str) -> bool:
        """Check out `commit` without scanning the files, if they are known to be clean, or return False."""
        if not 0 <= time.time() - self.state.cleaned_at < _CLEAN_STATE_VALIDITY_SECONDS:
            return False
        self.state.cleaned_at = 0
        self.save_state()
        head = git.run("rev-parse", "HEAD")
        if self.repository.list_changed_paths(head, commit, _TREE_SETTINGS_PATHSPECS):
            return False
        if git.query("read-tree", "-m", "-u", commit) is None:
            return False
        git.run("update-ref", "--no-deref", "HEAD", commit)
        git.run("hook", "run", "--ignore-missing", "post-checkout", "--", head, commit, "1", run_hooks=True)
        return True

    def _join_with_branch(self, commit: str) -> str:
        """Return `commit`, or a snapshot with its tree that also keeps the commits on the task's branch."""
        branch_head = self.repository.find_branch_head(self.state.branch)
        if branch_head is None or self.repository.is_ancestor(branch_head, commit):
            return commit
        merge = merge_commits(self.repository, branch_head, commit)
        snapshots = {each: read_snapshot(self.repository, each) for each in (branch_head, commit)}
        parents = [
            p for each, snapshot in snapshots.items() for p in (snapshot.parents if snapshot else [each])
        ]
        conflicted_paths, file_versions = merge.conflicted_paths, parse_file_versions(merge.index_entries)
        for snapshot in filter(None, snapshots.values()):
            conflicted_paths += snapshot.conflicted_paths
            file_versions = combine_file_versions(file_versions, snapshot.file_versions)
        return create_snapshot_commit(self.repository, merge.tree, parents, conflicted_paths, file_versions)

    def _move_agent_files(self, status: WorktreeStatus, preserved_root: Path) -> Path | None:
        paths = self.list_agent_files(status)
        if not paths:
            return None
        preserved_root.mkdir(parents=True, exist_ok=True)
        directory = Path(tempfile.mkdtemp(prefix=f"{Path(self.state.branch).name}.", dir=preserved_root))
        for path in paths:
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(self.root / path, directory / path)
            if path in self.state.setup_outputs:
                self.state.setup_fingerprint = ""
        return directory

    def _list_untracked_paths(self) -> list[str]:
        """Return the untracked files, and the untracked directories that hold one, with a trailing slash."""
        options = ("--others", "--exclude-standard", "--directory", "--no-empty-directory")
        return self.git.list_entries("ls-files", "-z", *options)

    def _write_merge_heads(self, commits: Sequence[str]) -> None:
        if commits:
            (self.git_directory / "MERGE_HEAD").write_bytes("\n".join([*commits, ""]).encode())

    def _clear_operation_state(self) -> None:
        for name in (*_OPERATION_STATE, "index.lock"):
            (self.git_directory / name).unlink(missing_ok=True)
        for name in _OPERATION_DIRECTORIES:
            remove_tree(self.git_directory / name)


def _get_content_signature(path: Path) -> tuple[int, int]:
    return get_file_signature(path.resolve())


def _escape_path(path: str) -> str:
    """Return the gitignore pattern that matches exactly `path`."""
    return "/" + re.sub(r"([\\*?\[ ])", r"\\\1", path).replace("\n", "?")
