"""What the owner, the hub and the workers of a repository run tell each other about its commits."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from covey.protocol.delivery import GitState

BUNDLE_TYPE = "git-commits"
"""The `artifact_type` of a run's file that holds commits."""
BASE_BUNDLE, RESULT_BUNDLE = "base.zip", "result.zip"
"""File names in the directory through which a node and its worker exchange a step's bundles."""
MAX_BUNDLE_BYTES = 100 * 2**20
"""The limit for one archive: a commit's bundle with its LFS objects."""
DIFF_TYPE, PARTIAL_DIFF_TYPE = "git-diff", "git-diff-partial"
"""The `artifact_type` of a whole diff and of one cut at `MAX_DIFF_BYTES`. The hub cannot compute them."""
COMMIT_FILE_TYPES = (BUNDLE_TYPE, DIFF_TYPE, PARTIAL_DIFF_TYPE)
MAX_DIFF_BYTES = 1_000_000
DIFF_CUT_NOTICE = "[The diff is cut here.]"
MAX_CLONE_COMMITS = 40
MAX_SOURCES = 200
RUN_NAME_PREFIX = "swarm-"

CommitId = Annotated[str, Meta(pattern=r"^[0-9a-f]{40}([0-9a-f]{24})?(?!\n)$", examples=["0" * 40])]
Fingerprints = Annotated[list[Annotated[str, Meta(max_length=64)]], Meta(max_length=10)]
"""The fingerprints of a repository. The first identifies one clone on one node."""
Sources = Annotated[dict[CommitId, Annotated[str, Meta(max_length=500)]], Meta(max_length=MAX_SOURCES)]
"""For a commit that a clone has, the run's file that adds the base to it, or "" if it contains the base."""
StepAction = Literal["read", "build", "integrate"]


class Clone(msgspec.Struct, frozen=True):
    """The initialised repository in which a worker runs. An empty `project` means that it has none."""

    project: Fingerprints = []
    commits: Annotated[list[CommitId], Meta(max_length=MAX_CLONE_COMMITS)] = []
    """A sample of its history, from which an owner computes what to send."""
    agent: Annotated[str, Meta(max_length=200)] = ""
    """The name of the worker's agent, by which the hub tells vendors apart."""


class RunRepository(msgspec.Struct, frozen=True):
    """The repository and the commit from which a run starts."""

    project: Fingerprints
    base: CommitId
    sources: Sources = {}

    def includes_clone(self, clone: Clone) -> bool:
        return any(fingerprint in self.project for fingerprint in clone.project)

    def find_base_bundle(self, clone: Clone) -> str | None:
        """Return the file with which `clone` obtains `base`: "" if it needs none, None if there is none."""
        if not self.includes_clone(clone):
            return None
        if clone.project[0] == self.project[0] or self.base in clone.commits:
            return ""
        return min((self.sources[commit] for commit in clone.commits if commit in self.sources), default=None)


class StepCommit(msgspec.Struct, frozen=True):
    """The commit with which one of a run's tasks was completed."""

    task_id: str
    title: str
    git: GitState


class RepositoryStep(msgspec.Struct, frozen=True):
    """What a worker does in its clone for one task."""

    run_id: Annotated[str, Meta(pattern=r"^task_[0-9a-f]+(?!\n)$")]
    action: StepAction
    base: CommitId
    inputs: list[StepCommit] = []
    earlier: StepCommit | None = None
    """The task's own previous commit, if it was sent back."""
    is_candidate: bool = False
    """It is one of several alternatives, so a failed check eliminates it instead of failing the attempt."""

    def list_commits(self) -> list[StepCommit]:
        return [*self.inputs, *filter(None, [self.earlier])]


def get_run_name(run_id: str) -> str:
    """Return the id of the run's task in the backlog. It uses the suffix, since ids start with a time."""
    return RUN_NAME_PREFIX + run_id[-8:]


def get_bundle_name(task_id: str, commit: str) -> str:
    """Return the name of the run's file that holds `commit` and its ancestors after the run's base."""
    return f"commits/{task_id}-{commit[:12]}.zip"


def get_diff_name(base: str, commit: str) -> str:
    """Return the name of the file that holds the diff from `base` to `commit`."""
    return f"{base[:12]}-{commit[:12]}.diff"


def get_diff_path(task_id: str, base: str, commit: str) -> str:
    """Return the name of that diff among the run's files."""
    return f"diffs/{task_id}-{get_diff_name(base, commit)}"
