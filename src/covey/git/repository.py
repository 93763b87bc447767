"""A repository's refs and objects. Nothing here reads or writes a working tree."""

import functools
import os
import re
from collections.abc import Sequence
from pathlib import Path

from covey.errors import CoveyError
from covey.git.checkout import COMMIT_PATTERN
from covey.git.command import Git, GitError, build_git_error, get_clean_environment
from covey.protocol.canonical_json import compute_short_hash, replace_surrogates
from covey.system.files import is_reserved_name
from covey.system.process_runner import ProcessRunner

TASK_BRANCH_PREFIX = "covey/"
TASK_TRAILER = "Covey-Task"

_MIN_GIT_VERSION = (2, 38)
"""The first with `git merge-tree --write-tree`."""
_PLAIN_TASK_ID = re.compile(r"[a-z0-9][a-z0-9_-]{0,79}")
_FALLBACK_IDENTITY = ("-c", "user.name=covey work", "-c", "user.email=")
_REBASE_DIRECTORIES = ("rebase-merge", "rebase-apply")
_OPERATION_FILES = {
    "rebase-merge": "rebase",
    "rebase-apply": "rebase",
    "MERGE_HEAD": "merge",
    "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}


class SigningError(GitError):
    """The user's configuration requires signed commits, and signing failed."""


class Repository:
    """The repository that contains the directory `cwd`. Thread-safe."""

    def __init__(self, cwd: str | Path, runner: ProcessRunner) -> None:
        git = Git(runner, Path(cwd), get_clean_environment())
        version = git.run("version")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _MIN_GIT_VERSION:
            raise CoveyError(f"Worktrees and merging need git 2.38 or later, and this is {version}.")
        paths = git.query(
            "rev-parse", "--path-format=absolute", "--show-toplevel", "--git-common-dir", "--show-prefix"
        )
        if paths is None:
            raise CoveyError(f"{cwd} is not in a git repository. Run this in a checkout of your project.")
        root, common_directory, *prefix = paths.splitlines()
        self.root = Path(root).resolve()
        self.common_directory = Path(common_directory).resolve()
        self.subdirectory = "".join(prefix)
        """The path of `cwd` relative to `root`."""
        git = git.with_directory(self.root)
        has_identity = git.query("var", "GIT_COMMITTER_IDENT") is not None
        self.git = git if has_identity else git.with_options(*_FALLBACK_IDENTITY)
        if self.find_commit("HEAD") is None:
            raise CoveyError(f"The repository at {self.root} has no commit yet. Make one first.")

    @property
    def key(self) -> str:
        """A file name that identifies this clone on this machine."""
        return get_repository_key(self.common_directory)

    @functools.cached_property
    def signs_commits(self) -> bool:
        return self.git.query("config", "--type=bool", "commit.gpgSign") == "true"

    @functools.cached_property
    def ignores_case(self) -> bool:
        return self.git.query("config", "--type=bool", "core.ignoreCase") == "true"

    def find_commit(self, revision: str) -> str | None:
        return self.git.query(
            "rev-parse", "--quiet", "--verify", "--end-of-options", f"{revision}^{{commit}}"
        )

    def find_branch_head(self, branch: str) -> str | None:
        return self.find_commit(f"refs/heads/{branch}")

    def has_commit(self, commit: str) -> bool:
        """Return whether `commit`, which may be any text from a peer, is the hash of a local commit."""
        return COMMIT_PATTERN.fullmatch(commit) is not None and self.find_commit(commit) == commit

    def get_tree(self, commit: str) -> str:
        return self.git.run("rev-parse", f"{commit}^{{tree}}")

    def get_current_branch(self) -> str | None:
        """Return the branch that is checked out at `root`, or None if HEAD is detached."""
        ref = self.git.query("symbolic-ref", "--quiet", "HEAD")
        return ref and ref.removeprefix("refs/heads/")

    def is_ancestor(self, ancestor: str, commit: str) -> bool:
        return (
            ancestor == commit or self.git.query("merge-base", "--is-ancestor", ancestor, commit) is not None
        )

    def list_changed_paths(self, old: str, new: str, pathspecs: Sequence[str] = ()) -> list[str]:
        """Return the paths that differ between two commits or trees. A rename counts as two paths."""
        return self.git.list_entries(
            "diff-tree", "-r", "-z", "--name-only", "--no-renames", old, new, "--", *pathspecs
        )

    def create_commit(self, tree: str, parents: Sequence[str], message: str, *, sign: bool = False) -> str:
        """Create a commit that no ref points to. `sign` signs it if the user's configuration says so."""
        sign = sign and self.signs_commits
        parent_options = [option for parent in parents for option in ("-p", parent)]
        arguments = ("commit-tree", tree, *parent_options, *(["-S"] if sign else []))
        result = self.git.run_unchecked(*arguments, stdin=encode_message(message))
        if not result.succeeded:
            error = build_git_error(arguments, result)
            raise SigningError(f"A commit could not be signed. {error}") if sign else error
        return result.stdout.decode().strip()

    def find_branch_checkout(self, branch: str) -> Path | None:
        """Return the git directory of the worktree that has `branch` checked out or is rebasing it."""
        ref = f"refs/heads/{branch}"
        for git_directory in (self.common_directory, *self.common_directory.glob("worktrees/*")):
            rebased_refs = (_read_text(git_directory / name / "head-name") for name in _REBASE_DIRECTORIES)
            if self._read_head_ref(git_directory) == ref or ref in rebased_refs:
                root = self.get_worktree_root(git_directory)
                if root and root.is_dir():
                    return git_directory
        return None

    def get_worktree_root(self, git_directory: Path) -> Path | None:
        """Return the working tree of `git_directory`, or None for a bare repository."""
        if link := _read_text(git_directory / "gitdir"):
            return (git_directory / link).parent.resolve()
        if git_directory.name == ".git":
            return git_directory.parent
        # A submodule's git directory, or one made with --separate-git-dir.
        if worktree := self.git.query("config", "--file", str(git_directory / "config"), "core.worktree"):
            return (git_directory / worktree).resolve()
        is_own = self.git.query("rev-parse", "--absolute-git-dir") == git_directory.as_posix()
        return self.root if is_own else None

    def _read_head_ref(self, git_directory: Path) -> str | None:
        ref = _read_text(git_directory / "HEAD").removeprefix("ref: ")
        # With the reftable backend, the file holds a placeholder.
        if ref == "refs/heads/.invalid":
            return self.git.with_options(f"--git-dir={git_directory}").query("symbolic-ref", "-q", "HEAD")
        return ref


def get_repository_key(common_directory: Path) -> str:
    return f"{common_directory.parent.name}-{compute_short_hash(os.fsencode(common_directory))[:6]}"


def find_operation_in_progress(git_directory: Path) -> str | None:
    """Return the name of the unfinished git operation, such as "rebase", in one worktree."""
    return next((name for file, name in _OPERATION_FILES.items() if (git_directory / file).exists()), None)


def get_task_branch(task_id: str) -> str:
    return TASK_BRANCH_PREFIX + get_task_slug(task_id)


def get_task_slug(task_id: str) -> str:
    """Return a task's name in refs and paths. An id may contain `..`, or differ from another only in case."""
    if _PLAIN_TASK_ID.fullmatch(task_id) and not is_reserved_name(task_id):
        return task_id
    slug = re.sub("[^a-z0-9]+", "-", task_id.lower())[:60]
    return f"{slug}-{compute_short_hash(task_id.encode())[:6]}".lstrip("-")


def encode_message(message: str) -> bytes:
    return replace_surrogates(message).replace("\0", " ").encode()


def _read_text(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
