"""Finds merged tasks whose work the user has since removed from the target, as with `git reset`."""

import os
import platform

import msgspec

from covey.client.session import Session
from covey.git.merging import SQUASH_TRAILER, contains_work, list_former_heads
from covey.git.repository import TASK_BRANCH_PREFIX, TASK_TRAILER, Repository
from covey.operations.delivery import ListMergedTasks, RecordMerges
from covey.project.project import Log, Project
from covey.protocol.canonical_json import compute_short_hash

_MAX_SEARCHED_COMMITS = 10_000
_LOG_FIELDS = (
    "%H",
    "%at",
    *(f"%(trailers:key={key},valueonly,separator=%x20)" for key in (TASK_TRAILER, SQUASH_TRAILER)),
    "%s",
)


class _Commit(msgspec.Struct, frozen=True):
    hash: str
    author_time: str
    task_id: str
    squashed_commits: str
    subject: str

    @property
    def identities(self) -> set[tuple[str, str]]:
        """The values of which an amend or a rebase keeps at least one."""
        return {(self.author_time, name) for name in (self.task_id, self.subject) if name}


def record_removed_work(project: Project, session: Session, log: Log) -> set[str]:
    """Set the merge state `removed` on each merged task whose work the target had, and no longer has.

    Return the former commits of the target that it still has as amended or rebased copies.
    """
    repository, target, head = project.repository, project.config.target, project.get_target_head()
    commits, rewritten_commits = _classify_former_commits(repository, target, head)
    if not commits:
        return rewritten_commits
    operation = ListMergedTasks(
        commits=[each for commit in commits for each in (commit.hash, *commit.squashed_commits.split())],
        task_ids=[commit.task_id for commit in commits if commit.task_id],
    )
    records = {}
    for candidate in session.call(operation).candidates:
        git, record = candidate.git, candidate.record
        if record is None or record.target != target:
            continue
        if repository.has_commit(git.commit):
            if contains_work(repository, head, git.commit):
                continue
            if git.branch.startswith(TASK_BRANCH_PREFIX):
                # The branch keeps the commit from `git gc`. Git refuses if the branch exists.
                repository.git.query("update-ref", f"refs/heads/{git.branch}", git.commit, "")
        records[candidate.task_id] = msgspec.structs.replace(
            record, state="removed", removed_in=compute_clone_id(repository)
        )
    if records:
        session.call(RecordMerges(records=records))
        log(f"no longer in {target}, and now recorded as removed: {', '.join(records)}")
    return rewritten_commits


def compute_clone_id(repository: Repository) -> str:
    return compute_short_hash(os.fsencode(f"{platform.node()}:{repository.common_directory}"))


def _classify_former_commits(
    repository: Repository, target: str, head: str
) -> tuple[list[_Commit], set[str]]:
    """Return the commits that `target` lost outright, and the hashes of those of which `head` has a copy."""
    commits = _read_commits(repository, [*list_former_heads(repository, target), f"^{head}"])
    if not commits:
        return [], set()
    # No commit is committed before it is authored, so older ones cannot be copies.
    since = min(int(commit.author_time or 0) for commit in commits)
    kept_commits = _read_commits(repository, [head], f"--max-age={since}")
    kept_identities = {identity for commit in kept_commits for identity in commit.identities}
    rewritten = {commit.hash for commit in commits if not commit.identities.isdisjoint(kept_identities)}
    return [commit for commit in commits if commit.hash not in rewritten], rewritten


def _read_commits(repository: Repository, revisions: list[str], *options: str) -> list[_Commit]:
    log_options = ("-z", f"--max-count={_MAX_SEARCHED_COMMITS}", f"--format={'%x01'.join(_LOG_FIELDS)}")
    output = repository.git.run("log", *log_options, *options, "--stdin", stdin="\n".join(revisions).encode())
    text = os.fsencode(output).decode(errors="replace")
    return [_Commit(*entry.split("\x01", len(_LOG_FIELDS) - 1)) for entry in text.split("\0") if entry]
