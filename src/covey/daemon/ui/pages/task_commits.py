"""Reads a task's diff from a clone on this machine, and merges its commit there."""

import asyncio
import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Literal

from msgspec import Struct
from starlette.responses import JSONResponse, Response

from covey.config.state_directory import StateDirectory
from covey.daemon.ui.merge_jobs import MERGE_OPTIONS
from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.projects import list_directories
from covey.daemon.ui.routing import register_action, register_resource
from covey.daemon.ui.task_details import TaskDetails, load_details
from covey.errors import CoveyError
from covey.git.command import Git, build_git_error, get_clean_environment
from covey.git.repository import Repository
from covey.operations.delivery import FetchCommits
from covey.operations.results import TaskView
from covey.project.task_change import TaskChange, find_task_change, get_recorded_change
from covey.system.process_runner import ProcessRunner
from covey.web.diff_view import build_diff_response

_MAX_DIFF_BYTES = 32 * 2**20
_MAX_CACHED_DIFFS = 2

type _DiffText = tuple[str, bool]
"""The text of a diff, and whether it is only its start."""

_recent_diffs: dict[str, _DiffText] = {}


class _MergeForm(Struct):
    commit: str
    method: Literal["merge", "squash", "pull_request"] = "merge"


@register_resource("/tasks/{task_id}/diff")
async def serve_diff(context: PageContext) -> Response:
    details = await load_details(context)
    try:
        _require_commit(details, context.params.get("commit", ""))
        text, is_cut = await _load_diff(context, details)
    except CoveyError as error:
        # The page shows the reason, and asks again. A browser would log an error status each time.
        return JSONResponse({"correction": {"problem": error.message, "fix": error.hint}}, 202)
    return await asyncio.to_thread(build_diff_response, text, context.params.get("file"), is_cut=is_cut)


@register_action("/tasks/{task_id}/merge")
async def start_merge(context: PageContext) -> None:
    form, details = await context.parse_body(_MergeForm), await load_details(context)
    _require_commit(details, form.commit)
    directory, _ = await _locate_change(context, details)
    context.merge_jobs.start_job(context, directory, [details.task.task_id], MERGE_OPTIONS[form.method])


@register_action("/tasks/{task_id}/fetch")
async def fetch_run_result(context: PageContext) -> None:
    """Bring the commit of an accepted repository run into the clone, as a task for the merge queue."""
    details = await load_details(context)
    if details.item.kind != "run" or details.task.status != "done" or not details.directory:
        raise CoveyError("That is not an accepted run of a clone on this machine.", code="not_a_run")
    await context.run_command(details.directory, "swarm", f"--resume={details.task.task_id}")


def _require_commit(details: TaskDetails, commit: str) -> None:
    if not commit or commit != details.commit:
        raise CoveyError("The task has another commit now.", code="commit_changed", hint="Read that one.")


async def _load_diff(context: PageContext, details: TaskDetails) -> _DiffText:
    """The page asks again for the highlighting of each file, and must get it for the same text."""
    key = str(context.request.url.remove_query_params("file"))
    if "file" not in context.params or key not in _recent_diffs:
        _recent_diffs[key] = await _read_task_diff(context, details)
        while len(_recent_diffs) > _MAX_CACHED_DIFFS:
            del _recent_diffs[next(iter(_recent_diffs))]
    return _recent_diffs[key]


async def _read_task_diff(context: PageContext, details: TaskDetails) -> _DiffText:
    # The usual case needs one git command, and the search below needs seven.
    if details.directory and (change := get_recorded_change(details.task, details.commit)):
        with contextlib.suppress(CoveyError):
            return await asyncio.to_thread(_read_diff, details.directory, change)
    try:
        return await asyncio.to_thread(_read_diff, *await _locate_change(context, details))
    except CoveyError:
        # A step's commit reaches only the machines that build on it.
        task, runs = details.task, context.hub_runs
        base = task.attempt.base if task.attempt and task.role else ""
        if runs and base and (diff := await runs.read_diff(task.task_id, base, details.commit)):
            return diff
        raise


async def _locate_change(context: PageContext, details: TaskDetails) -> tuple[str, TaskChange]:
    """Return a clone that has the task's commit, fetching that from another machine if need be."""
    # A task of no project is done in whichever repository its worker is in.
    directories = list(dict.fromkeys(filter(None, [details.directory, *await list_directories(context)])))
    search = functools.partial(_find_change, context.state_directory, details.task, details.commit)
    reason = ""
    if (
        not (found := await asyncio.to_thread(search, directories))
        and details.directory
        and not details.task.role
    ):
        awaited = await context.call(FetchCommits(task_ids=[details.task.task_id]), details.directory)
        reason = awaited.commits[0].reason if awaited.commits else ""
        found = await asyncio.to_thread(search, [details.directory])
    if found:
        return found
    raise CoveyError(
        f"Commit {details.commit[:12]} is in no clone that this node knows{f': {reason}' * bool(reason)}.",
        code="commit_missing",
        hint="The diff appears when it arrives." if reason else "Run `covey ui` in the task's repository.",
    )


def _find_change(
    state_directory: StateDirectory, task: TaskView, commit: str, directories: list[str]
) -> tuple[str, TaskChange] | None:
    with contextlib.closing(ProcessRunner()) as runner:
        for directory in directories:
            with contextlib.suppress(CoveyError, OSError):
                if (repository := Repository(directory, runner)).has_commit(commit):
                    return directory, find_task_change(repository, state_directory, task, commit)
    return None


def _read_diff(directory: str, change: TaskChange) -> _DiffText:
    # Unlike `git diff`, this ignores the user's settings, which could change the format.
    arguments = ("diff-tree", "--patch", "--find-renames", *change, "--")
    with contextlib.closing(ProcessRunner()) as runner, tempfile.TemporaryFile() as output:
        git = Git(runner, Path(directory), get_clean_environment())
        if not (result := git.run_unchecked(*arguments, stdout_file=output)).succeeded:
            raise build_git_error(arguments, result)
        output.seek(0)
        return output.read(_MAX_DIFF_BYTES).decode(errors="replace"), bool(output.read(1))
