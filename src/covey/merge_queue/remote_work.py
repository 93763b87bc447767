"""Work from other machines: fetches its commits, and finds what was merged there but not here."""

from collections.abc import Sequence

from covey.client.session import Session
from covey.git.bundle import filter_local_commits
from covey.git.command import OperationStopped
from covey.git.merging import SQUASH_TRAILER, contains_work, list_former_heads
from covey.operations.delivery import FetchCommits, RemoteMerge
from covey.project.project import Log, Project
from covey.system.process_runner import StopCondition

_MAX_SEARCHED_COMMITS = 10_000


def fetch_commits(
    session: Session, task_ids: Sequence[str], log: Log, should_stop: StopCondition | None = None
) -> dict[str, str]:
    """Wait until each task's commit has arrived or cannot. Return why each cannot, by task id."""
    operation = FetchCommits(task_ids=list(task_ids), retry=True)
    while task_ids:
        missing = session.call(operation).commits
        if not (arriving := [each for each in missing if each.is_arriving]):
            return {each.task_id: each.reason for each in missing}
        if should_stop and should_stop():
            raise OperationStopped("The wait for commits was stopped.")
        if operation.retry:
            log(f"waiting for {arriving[0].describe()}")
        operation.retry = False
    return {}


def list_missing_merges(project: Project, merges: Sequence[RemoteMerge]) -> list[str]:
    """Return the ids of the `merges` whose work the target has never had.

    Work that it had once, and that the user has since removed, stays out.
    """
    repository, target = project.repository, project.config.target
    if not (merges := [merge for merge in merges if merge.target == target]):
        return []
    git, head = repository.git, project.get_target_head()
    heads = {head, *list_former_heads(repository, target)}
    local_commits = set(
        filter_local_commits(git, (c for merge in merges for c in (merge.commit, merge.merged_as)))
    )
    revisions = "\n".join([*local_commits, *(f"^{each}" for each in heads)])
    reached = local_commits - set(git.run("rev-list", "--stdin", stdin=revisions.encode()).split())
    if not (merges := [merge for merge in merges if reached.isdisjoint((merge.commit, merge.merged_as))]):
        return []
    options = (f"--max-count={_MAX_SEARCHED_COMMITS}", f"--format=%(trailers:key={SQUASH_TRAILER},valueonly)")
    squashed = set(git.run("log", *options, "--stdin", stdin="\n".join(heads).encode()).split())
    return [
        merge.task_id
        for merge in merges
        if merge.commit not in squashed
        and not (merge.commit in local_commits and contains_work(repository, head, merge.commit))
    ]
