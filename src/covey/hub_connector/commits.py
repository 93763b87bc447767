"""Carries the bundles of a repository step between the hub and the directory that its worker uses."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.hubclient.client import HubClient
from covey.hubclient.commit_files import select_chunks, split_archive
from covey.hubclient.files import ArtifactView, Attachment
from covey.hubclient.tasks import TaskView
from covey.protocol.delivery import GitState
from covey.protocol.repository_runs import (
    BASE_BUNDLE,
    DIFF_CUT_NOTICE,
    DIFF_TYPE,
    PARTIAL_DIFF_TYPE,
    RESULT_BUNDLE,
    get_bundle_name,
    get_diff_name,
    get_diff_path,
)
from covey.system.files import create_agent_directory


def create_bundle_directory(state_directory: StateDirectory) -> Path:
    return create_agent_directory("bundles-", state_directory.path)


async def download_bundles(hub: HubClient, task: TaskView, directory: Path) -> None:
    """Save the archives of `task` in `directory`, each as COMMIT.zip or as `BASE_BUNDLE`."""
    assert task.repository
    remaining_files = list(task.files or [])
    for each in task.repository.list_commits():
        chunks = select_chunks(remaining_files, get_bundle_name(each.task_id, each.git.commit))
        remaining_files = [file for file in remaining_files if file not in chunks]
        if each.git.commit.isalnum():
            await download_archive(hub, chunks, directory / f"{each.git.commit}.zip")
    await download_archive(hub, remaining_files, directory / BASE_BUNDLE)


async def download_archive(hub: HubClient, chunks: list[ArtifactView], path: Path) -> None:
    """Write the content of `chunks` to `path`, unless there are none."""
    if chunks:
        content = b"".join([await hub.download(chunk.artifact_id) for chunk in chunks])
        await asyncio.to_thread(path.write_bytes, content)


def read_result_bundle(directory: Path, task: TaskView, git: GitState | None) -> list[Attachment]:
    """Return the bundle that the worker wrote for `git`. A commit that is the run's base has none."""
    if git is None and task.repository and task.repository.action != "read":
        raise CoveyError(
            "`covey work` completes a step of a repository run, once it has committed and checked the work.",
            code="commit_required",
            hint="End your turn with your answer instead.",
        )
    if git is None or not (path := directory / RESULT_BUNDLE).exists():
        return []
    return split_archive(get_bundle_name(task.id, git.commit), path.read_bytes())


def read_result_diffs(
    directory: Path, task: TaskView, git: GitState | None, redact: Callable[[bytes], bytes]
) -> list[Attachment]:
    """Return the diffs that the worker wrote for `git`: from the step's start, and from the run's base."""
    if git is None or not task.repository:
        return []
    attachments = []
    for base in dict.fromkeys([git.base, task.repository.base]):
        if (base + git.commit).isalnum() and (path := directory / get_diff_name(base, git.commit)).exists():
            content = path.read_bytes()
            attachment = Attachment(
                filename=get_diff_path(task.id, base, git.commit),
                artifact_type=PARTIAL_DIFF_TYPE if content.endswith(DIFF_CUT_NOTICE.encode()) else DIFF_TYPE,
                content_base64=redact(content),
            )
            attachments.append(attachment)
    return attachments
