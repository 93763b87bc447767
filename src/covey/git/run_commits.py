"""A clone's side of repository runs: what it tells a hub about itself, and the commits that it receives."""

from collections.abc import Mapping
from pathlib import Path

from covey.git.bundle import BundleError, filter_local_commits, sample_history
from covey.git.checkout import ROOT_COMMIT_QUERY, compute_project_id
from covey.git.commit_archive import import_archive
from covey.git.repository import Repository
from covey.protocol.repository_runs import MAX_BUNDLE_BYTES, get_run_name

RUN_REF_PREFIX = "refs/covey/runs/"
_BASE_REF_NAME = "base"
_MAX_LISTED_BASES = 10
_MAX_SAMPLE_DEPTH = 2**16


def read_project_id(repository: Repository, node_id: str) -> list[str]:
    git = repository.git
    roots, origin = git.query(*ROOT_COMMIT_QUERY), git.query("config", "--get", "remote.origin.url")
    return list(compute_project_id(node_id, repository.common_directory, roots, origin))


def sample_commits(repository: Repository, head: str) -> list[str]:
    """Return the bases of recent runs, then `head` and its ancestors at exponentially growing distances."""
    options = ("--format=%(objectname)", "--sort=-refname", f"--count={_MAX_LISTED_BASES}")
    bases = repository.git.run("for-each-ref", *options, f"{RUN_REF_PREFIX}*/{_BASE_REF_NAME}").split()
    return list(dict.fromkeys([*bases, *sample_history(repository.git, head, _MAX_SAMPLE_DEPTH)]))


def keep_base(repository: Repository, run_id: str, base: str) -> None:
    repository.git.run("update-ref", f"{RUN_REF_PREFIX}{run_id}/{_BASE_REF_NAME}", base)


def receive_commits(repository: Repository, run_id: str, base: str, bundle_paths: Mapping[str, Path]) -> None:
    """Import each commit that the clone lacks from its path in `bundle_paths`, in order.

    Raise BundleError if one cannot be imported, or does not descend from `base`.
    """
    local_commits = filter_local_commits(repository.git, bundle_paths)
    for commit, path in bundle_paths.items():
        if commit not in local_commits:
            if not path.exists():
                message = f"Commit {commit[:12]} is not in this clone, and the run has no bundle of it."
                raise BundleError(message, code="missing_prerequisite")
            import_archive(repository.git, path, get_run_name(run_id), commit, MAX_BUNDLE_BYTES)
        if not repository.is_ancestor(base, commit):
            raise BundleError(f"Commit {commit[:12]} does not descend from the run's base, {base[:12]}.")
