"""Fetches the commit of a repository run or of its step, for `covey task diff`."""

import asyncio
import tempfile
from pathlib import Path

from covey.cli.commands.hub.membership import get_hub_credentials
from covey.errors import CoveyError
from covey.git import run_commits
from covey.git.repository import Repository
from covey.hub_connector.commits import download_archive
from covey.hubclient.client import HubClient
from covey.hubclient.commit_files import select_chunks
from covey.protocol.repository_runs import get_bundle_name
from covey.protocol.run_names import get_run_id


def fetch_run_commit(repository: Repository, task_id: str, commit: str) -> None:
    """Import `commit`, the result of the run or step `task_id`, into `repository`."""
    url, token = get_hub_credentials()

    async def import_commit(path: Path) -> None:
        async with HubClient(url, token) as hub:
            run = await hub.run(get_run_id(task_id))
            if not (run.repository and repository.has_commit(run.repository.base)):
                raise CoveyError(
                    f"{repository.root} lacks the commit from which that run started.",
                    code="commit_missing",
                    hint="Run this in the run's repository.",
                )
            author_id = run.commit.task_id if run.commit and task_id == run.task_id else task_id
            await download_archive(hub, select_chunks(run.files, get_bundle_name(author_id, commit)), path)
            run_commits.receive_commits(repository, run.task_id, run.repository.base, {commit: path})

    with tempfile.TemporaryDirectory(prefix="covey-") as directory:
        asyncio.run(import_commit(Path(directory, "commits.zip")))
