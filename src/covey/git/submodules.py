"""Checks out a worktree's submodules from the user's checkout, and finds work that a commit cannot hold."""

import itertools
from pathlib import Path

from covey.git.command import Git, GitError
from covey.git.status import WorktreeStatus


class SubmoduleError(GitError):
    """A commit refers to a submodule commit that cannot be fetched."""


def update_submodules(git: Git, source_root: Path, *, only_path: str = "") -> None:
    """Check out, recursively, each submodule that is checked out under `source_root`.

    Objects are copied from there, so the network is used only for a commit that it lacks. With
    `only_path`, no other submodule is changed, and that one gets the commit that the index has.
    """
    for name, path in _list_submodules(git).items():
        source, submodule = source_root / path, git.with_directory(git.directory / path)
        commit = git.query("rev-parse", "--quiet", "--verify", f"{':0' if only_path else 'HEAD'}:{path}")
        if commit is None or only_path not in ("", path) or not (source / ".git").exists():
            continue
        # Options instead of `--init`, which would write to the configuration that the user's checkout shares.
        local_git = git.with_options(
            *("-c", f"submodule.{name}.url={source}", "-c", f"submodule.{name}.active=true"),
            *("-c", "protocol.file.allow=always"),
        )
        update = ("submodule", "update", "--force", "--checkout", "--", f":(literal){path}")
        if local_git.query(*update) is None:
            try:
                upstream_url = git.with_directory(source).run("remote", "get-url", "origin")
                submodule.run("fetch", "--quiet", "--", upstream_url, commit)
                local_git.run(*update)
            except GitError as error:
                raise SubmoduleError(
                    f"Commit {commit[:12]} of the submodule {path} is not available. {error}"
                ) from None
        update_submodules(submodule, source)


def list_uncommittable_paths(
    git: Git, source_root: Path, status: WorktreeStatus, start_commit: str
) -> list[str]:
    """Return the submodules and nested repositories that hold work which no commit here would carry.

    The agent's own commits since `start_commit` are examined too.
    """
    # With `-uall`, git lists an untracked directory only if it is a repository.
    paths = [*status.dirty_submodules, *(path[:-1] for path in status.untracked if path.endswith("/"))]
    commits = {
        path: git.with_directory(git.directory / path).query("rev-parse", "HEAD") or "HEAD"
        for path in status.moved_submodules
    }
    if start_commit and status.head not in ("", start_commit):
        entries = git.list_entries("diff-tree", "-r", "-z", "--no-renames", start_commit, status.head)
        for description, path in itertools.batched(entries, 2, strict=True):
            _, mode, _, commit, _ = description.split()
            if mode == "160000" and (git.directory / path / ".git").exists():
                commits.setdefault(path, commit)
    for path, commit in commits.items():
        submodule = git.with_directory(git.directory / path)
        is_local = (source_root / path / ".git").exists() and (
            git.with_directory(source_root / path).query("cat-file", "-e", commit) is not None
        )
        if not (is_local or submodule.query("for-each-ref", "--contains", commit, "refs/remotes")):
            paths.append(path)
    for path in _list_submodules(git).values():
        directory = git.directory / path
        # git does not report files in the directory of a submodule that is not checked out.
        if directory.is_dir() and not (directory / ".git").exists() and any(directory.iterdir()):
            entry = git.run("ls-files", "--stage", "--", f":(literal){path}")
            paths += [path] if entry.startswith("160000") else []
    return list(dict.fromkeys(paths))


def _list_submodules(git: Git) -> dict[str, str]:
    """Return the path of each submodule, by name."""
    if not (git.directory / ".gitmodules").is_file():
        return {}
    output = git.query("config", "-z", "--file", ".gitmodules", "--get-regexp", r"^submodule\..*\.path$")
    entries = (entry.partition("\n") for entry in (output or "").split("\0") if entry)
    return {
        key.removeprefix("submodule.").removesuffix(".path"): path
        for key, _, path in entries
        if (git.directory / path).resolve().is_relative_to(git.directory)
    }
