"""`covey task review`."""

import os
import re
from typing import TYPE_CHECKING

import click

from covey.cli.commands.task.delivery import open_repository, require_task_change
from covey.cli.commands.task.lookup import fetch_task
from covey.cli.commands.task.options import complete_any_task
from covey.cli.commands.task.render import print_change
from covey.cli.context import pass_session, read_text_argument, require_user
from covey.client.session import Session
from covey.errors import CoveyError

if TYPE_CHECKING:
    from covey.git.repository import Repository
    from covey.project.task_change import TaskChange
    from covey.protocol.review import ReviewComment

_LOCATION = re.compile(
    r"(?P<path>.+?)(:(?P<is_old>-?)(?P<line>[0-9]{1,9})(-(?P<end_line>[0-9]{1,9}))?)?", re.DOTALL
)


@click.command("review")
@click.argument("task_id", metavar="ID", shell_complete=complete_any_task)
@click.argument("words", nargs=-1, metavar="[TEXT]")
@click.option(
    "-c",
    "--comment",
    "comment_options",
    nargs=2,
    multiple=True,
    metavar="FILE:LINE TEXT",
    help="A comment on a line, as in src/app.py:12. Also :12-15, :-12 for a removed line, or only the file.",
)
@pass_session
def review_task(
    session: Session,
    task_id: str,
    words: tuple[str, ...],
    comment_options: tuple[tuple[str, str], ...],
    as_json: bool,
) -> None:
    """Send a task's agent your comments on its diff, with the lines that they refer to.

    A finished task leaves the merge queue, and continues from its commit under a new id. An open task gets
    them as an instruction.
    """
    from covey.operations.delivery import InstructTask

    require_user("review a task")
    operation = InstructTask(task_id=task_id, text=read_text_argument(" ".join(words)).strip())
    if not (operation.text or comment_options):
        raise click.UsageError("Give TEXT or --comment.")
    task = fetch_task(session, task_id)
    operation.commit = task.commit
    if comment_options:
        with open_repository() as repository:
            change = require_task_change(repository, session, task)
            operation.commit = change.commit
            operation.comments = [_build_comment(repository, change, *option) for option in comment_options]
    print_change(session.send_request(operation), as_json)


def _build_comment(repository: Repository, change: TaskChange, location: str, text: str) -> ReviewComment:
    from covey.protocol.canonical_json import replace_surrogates
    from covey.protocol.review import MAX_CODE_LENGTH, MAX_COMMENT_LENGTH, ReviewComment

    match = _LOCATION.fullmatch(location)
    if match is None or not 0 < len(text.strip()) <= MAX_COMMENT_LENGTH:
        raise click.UsageError(f"--comment needs a file, and a text of 1 to {MAX_COMMENT_LENGTH} characters.")
    path, line = match["path"].replace(os.sep, "/").removeprefix("./"), int(match["line"] or 0)
    end_line = int(match["end_line"] or line)
    commits = [change.base] * bool(match["is_old"] or not match["line"])
    commits += [change.commit] * (not match["is_old"])
    results = (repository.git.run_unchecked("cat-file", "blob", f"{commit}:{path}") for commit in commits)
    if (content := next((result.stdout for result in results if result.succeeded), None)) is None:
        raise CoveyError(
            f"Commit {commits[-1][:12]} has no file {path}.",
            code="file_not_found",
            hint="Give its path from the repository's root, as `covey task diff` shows it.",
        )
    lines = content.decode(errors="replace").removesuffix("\n").split("\n")
    if match["line"] and not 1 <= line <= end_line <= len(lines):
        raise CoveyError(
            f"{location} is not a line or range of {path}, whose last line is {len(lines)}.",
            code="invalid_argument",
        )
    return ReviewComment(
        path=replace_surrogates(path),
        line=line,
        end_line=end_line,
        side="old" if match["is_old"] else "new",
        code="\n".join(each.rstrip("\r") for each in lines[max(line - 1, 0) : end_line])[:MAX_CODE_LENGTH],
        text=text.strip(),
    )
