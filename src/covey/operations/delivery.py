"""The operations that workers, the merge queue and `covey task` use to deliver work. Not MCP tools."""

from typing import Annotated

from msgspec import Meta

from covey.operations.base import Operation
from covey.operations.results import Result, TaskChanged, View
from covey.protocol.delivery import MAX_QUESTION_LENGTH, AwaitedCommit, GitState, MergeRecord
from covey.protocol.review import MAX_COMMENT_LENGTH, ReviewComments

QuestionText = Annotated[str, Meta(min_length=1, max_length=MAX_QUESTION_LENGTH)]


class RelatedTask(View, kw_only=True):
    """Another task that a prompt mentions."""

    task_id: str
    title: str
    files: list[str] = []


class WorkContext(Result, kw_only=True):
    """What a prompt needs besides the assignment."""

    steering: str = ""
    dependents: list[RelatedTask] = []
    concurrent: list[RelatedTask] = []
    """The tasks that are running, or finished and not yet merged."""
    pending_fixes: list[str] = []
    """The unfinished fix tasks of the task's dependencies."""
    finished_fixes: list[str] = []
    created_at_ms: int = 0
    remote_attempt: str = ""
    """The commit of the task's unfinished work, if another node made it."""
    replaced_remote_attempt: str = ""
    """The same for the task that it replaces."""
    remote_target_head: str = ""
    """For a fix task, the head of the target on the other node that found the conflict or failure."""
    removed_commits: list[str] = []
    """The commits of its direct and indirect dependencies that were removed from the target, oldest first."""


class MergeCandidate(View, kw_only=True):
    """A completed task whose commit has not been merged."""

    task_id: str
    title: str
    completed_by: str = ""
    git: GitState
    record: MergeRecord | None = None
    after: list[str] = []
    """The unmerged tasks that it depends on."""
    fixes: list[str] = []
    """The tasks whose commits it replaces in the queue, nearest first."""
    is_trusted: bool = True
    is_selected: bool = True
    """False for a task that was neither named nor needed by a named one."""
    was_cancelled: bool = False
    """It was cancelled on one node and completed on another, so only a user may have it merged."""
    was_duplicate_merged: bool = False
    """The commit of a later completion of it was merged, so only a user may have this one merged."""


class RemoteMerge(View, kw_only=True):
    """A task that another node has merged into its own `target`."""

    task_id: str
    commit: str
    target: str
    merged_as: str


class MergeCandidates(Result, kw_only=True):
    """The candidates of one repository, oldest first."""

    candidates: list[MergeCandidate]
    finished_ids: list[str] = []
    """Those of the named tasks that are finished and have nothing to merge."""
    remote_merges: list[RemoteMerge] = []
    lease_name: str = ""
    """The lease that keeps two machines from merging at once. Empty if no other could be merging."""
    received_count: int = 0
    """It grows whenever the clone receives a commit."""


class AwaitedCommits(Result, kw_only=True):
    """The requested commits that are still missing."""

    commits: list[AwaitedCommit] = []


class MergesRecorded(Result, kw_only=True):
    """`fix_task_ids` maps each task that received a fix task to the id of that task."""

    fix_task_ids: dict[str, str] = {}


class GetWorkContext(Operation[WorkContext], kw_only=True):
    """Return the steering, and the trusted tasks that depend on `task_id` or run beside it."""

    operation_name = "get_work_context"
    repeatable = True
    task_id: str


class RecordAttempt(Operation[TaskChanged], kw_only=True):
    """Store the commit of the caller's attempt, at a task that it holds or has completed."""

    operation_name = "record_attempt"
    repeatable = True
    task_id: str
    git: GitState


class SuspendTask(Operation[TaskChanged], kw_only=True):
    """Release the caller's task, and withhold it until a user answers `question`. It uses no attempt."""

    operation_name = "suspend_task"
    redacted_fields = ("question",)
    repeatable = True
    task_id: str
    question: QuestionText
    is_over_budget: bool = False


class AnswerTask(Operation[TaskChanged], kw_only=True):
    """Answer a task's question, so that the task is offered again."""

    operation_name = "answer_task"
    task_id: str
    answer: QuestionText


class RetryTask(Operation[TaskChanged], kw_only=True):
    """Run a task again from its earlier work. The result is the task that will run."""

    operation_name = "retry_task"
    task_id: str
    feedback: Annotated[str, Meta(max_length=2000)] = ""


class InstructTask(Operation[TaskChanged], kw_only=True):
    """Give a task's agent the user's `text`, or a review of `commit` with `text` and `comments`.

    A finished task is sent back: it leaves the merge queue, and a new one continues from its commit. The
    result is the task that receives the instruction.
    """

    operation_name = "instruct_task"
    redacted_fields = ("text", "comments")
    task_id: str
    text: Annotated[str, Meta(max_length=MAX_COMMENT_LENGTH)] = ""
    commit: Annotated[str, Meta(pattern=r"^[0-9a-f]*$", max_length=64)] = ""
    comments: ReviewComments = []


class ListMergeCandidates(Operation[MergeCandidates], kw_only=True):
    """List the unmerged tasks of the caller's repository that were completed in the last week.

    The tasks in `task_ids` and their unmerged dependencies are listed whatever their age. With
    `only_named`, only those are selected, and a named task is listed even if it is recorded as merged.
    """

    operation_name = "list_merge_candidates"
    repeatable = True
    task_ids: list[str] = []
    only_named: bool = False
    remote_merge_ids: list[str] = []
    """Tasks to list although another node has merged them."""


class ListMergedTasks(Operation[MergeCandidates], kw_only=True):
    """List the caller's repository's merged tasks that have one of `commits`.

    It searches the tasks of the last week, and those in `task_ids`.
    """

    operation_name = "list_merged_tasks"
    repeatable = True
    commits: list[str]
    task_ids: list[str] = []


class FetchCommits(Operation[AwaitedCommits], kw_only=True):
    """Fetch the latest commit of each task into the caller's clone, and wait up to a second for them.

    With `retry`, a fetch that has failed starts again at once.
    """

    operation_name = "fetch_commits"
    repeatable = True
    task_ids: list[str]
    retry: bool = False


class RecordMerges(Operation[MergesRecorded], kw_only=True):
    """Store merge records by task id, and create a fix task for each conflict or failed check.

    A fix task also depends on `base_task_ids`, which are merged into the candidate but not the target.
    """

    operation_name = "record_merges"
    repeatable = True
    records: dict[str, MergeRecord]
    base_task_ids: list[str] = []
