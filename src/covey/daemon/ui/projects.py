"""The repositories on this machine in which a page can add tasks and run commands."""

import asyncio
import os

from covey.daemon.ui.page_context import PageContext
from covey.errors import CoveyError
from covey.operations.work import ListWork


async def list_directories(context: PageContext) -> list[str]:
    """Return the checkouts of the selected project, of other projects with work, and then the rest."""
    projects = (await context.call(ListWork(limit=0))).projects
    projects.sort(key=lambda project: project.key != context.params.get("project"))
    tasks = context.node.tasks
    directories = [
        *(project.directory for project in projects),
        *(str(clone.checkout.root) for clone in tasks.commits.clones.values()),
        *(str(directory) for _, directory in tasks.projects.list_checkouts()),
    ]
    return await asyncio.to_thread(lambda: list(filter(os.path.isdir, dict.fromkeys(directories))))


async def require_directory(context: PageContext, project_key: str) -> str:
    """Return a checkout of the project `project_key`."""
    for project in (await context.call(ListWork(limit=0))).projects:
        if project.key == project_key and project.directory:
            return project.directory
    raise CoveyError(
        "The node knows no clone of that repository on this machine.",
        code="clone_missing",
        hint="Run `covey init` in one.",
    )
