"""`covey task diff`, `retry`, `answer` and `approve`."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from covey.cli.commands.task.lookup import fetch_task
from covey.cli.commands.task.options import complete_any_task, complete_open_task
from covey.cli.commands.task.render import print_change
from covey.cli.context import pass_session, read_text_argument, require_user
from covey.cli.output import print_json, print_line, print_warning, sanitize_text
from covey.client.session import Session
from covey.errors import CoveyError
from covey.operations.results import TaskView

if TYPE_CHECKING:
    from covey.git.repository import Repository
    from covey.project.task_change import TaskChange

_DIFF_COLORS = {"+": "green", "-": "red", "@": "cyan"}


@click.command("diff")
@click.argument("task_id", metavar="ID", shell_complete=complete_any_task)
@click.option("--stat", "only_summary", is_flag=True, help="Show only the files and their line counts.")
@pass_session
def show_diff(session: Session, task_id: str, only_summary: bool, as_json: bool) -> None:
    """Show what a task changed, without the changes of its dependencies."""
    from covey.project.task_change import DIFF_OPTIONS

    task = fetch_task(session, task_id)
    with open_repository() as repository:
        base, commit = require_task_change(repository, session, task)
        options = (*DIFF_OPTIONS, "--stat" if only_summary else "--patch")
        diff = repository.git.run("diff", *options, base, commit, "--")
        paths = repository.list_changed_paths(base, commit)
    if as_json:
        print_json({"taskId": task_id, "base": base, "commit": commit, "files": paths, "diff": diff})
    elif not diff:
        print_warning(f'"{task_id}" changed no file.')
    elif sys.stdout.isatty():
        lines = sanitize_text(diff).split("\n")
        click.echo("\n".join(click.style(line, fg=_DIFF_COLORS.get(line[:1])) for line in lines))
    else:
        click.echo(os.fsencode(diff))


@click.command("retry")
@click.argument("task_id", metavar="ID", shell_complete=complete_any_task)
@click.argument("words", nargs=-1, metavar="[FEEDBACK]")
@pass_session
def retry_task(session: Session, task_id: str, words: tuple[str, ...], as_json: bool) -> None:
    """Run a task again, starting from its earlier work. FEEDBACK tells the agent what to change.

    A finished task continues under a new id, and its dependents wait for that one. A hub's run resumes if it
    has failed, and otherwise its plan or answer is sent back with FEEDBACK.
    """
    from covey.operations.delivery import RetryTask

    operation = RetryTask(task_id=task_id, feedback=read_text_argument(" ".join(words)).strip())
    print_change(session.send_request(operation), as_json)


@click.command("answer")
@click.argument("task_id", metavar="ID", shell_complete=complete_open_task)
@click.argument("words", nargs=-1, required=True, metavar="TEXT")
@pass_session
def answer_task(session: Session, task_id: str, words: tuple[str, ...], as_json: bool) -> None:
    """Answer the question that a task waits on, so that it continues. `-` reads TEXT from stdin."""
    from covey.operations.delivery import AnswerTask

    operation = AnswerTask(task_id=task_id, answer=read_text_argument(" ".join(words)).strip())
    print_change(session.send_request(operation), as_json)


@click.command("approve")
@click.argument("task_id", metavar="ID", shell_complete=complete_any_task)
@click.option("--always", is_flag=True, help="Also allow exactly this call in the project's later tasks.")
@click.option("--deny", is_flag=True, help="Refuse the call, or keep the commit out of the merge queue.")
@pass_session
def approve_task(session: Session, task_id: str, always: bool, deny: bool, as_json: bool) -> None:
    """Allow the tool call that a task waits on, or else the merge of its commit to protected paths.

    For a hub's run, confirm its plan or accept its answer.
    """
    from covey.operations.supervision import DecidePermission

    if always and deny:
        raise click.UsageError("--always cannot go with --deny.")
    require_user("approve or deny")
    reply = session.send_request(
        DecidePermission(task_id=task_id, choice="deny" if deny else "always" if always else "allow")
    )
    if reply.result.choice and as_json:
        print_json(fetch_task(session, task_id))
    elif reply.result.choice:
        print_line(reply.text)
    elif always:
        raise CoveyError(
            f'"{fetch_task(session, task_id).task_id}" waits on no tool call.', code="no_request"
        )
    elif (task := fetch_task(session, task_id)).role:
        _decide_run(session, task, deny=deny, as_json=as_json)
    else:
        _decide_commit(session, task, deny=deny, as_json=as_json)


def _decide_run(session: Session, run: TaskView, *, deny: bool, as_json: bool) -> None:
    from covey.operations.work import DecideRun

    if deny and run.decision:
        hint = "`covey task retry ID FEEDBACK` sends it back, and `covey task cancel ID` ends the run."
        raise CoveyError("--deny does not apply to a plan or an answer.", code="invalid_argument", hint=hint)
    if deny:
        raise CoveyError(f'"{run.task_id}" waits on no tool call.', code="no_request")
    reply = session.send_request(DecideRun(task_id=run.task_id))
    if as_json:
        print_json(fetch_task(session, run.task_id))
    else:
        print_line(reply.text)


def _decide_commit(session: Session, task: TaskView, *, deny: bool, as_json: bool) -> None:
    from covey.operations.delivery import RecordMerges
    from covey.project.approval import ApprovalStore
    from covey.protocol.delivery import MergeRecord

    task_id = task.task_id
    # Approval is local, so a commit that another machine has merged may still need it here.
    if task.merge is None or (task.merge == "merged" and (deny or not task.commit_missing)):
        problem = "is already merged" if task.merge else f"is {task.status}, and has no request or commit"
        raise CoveyError(
            f'"{task_id}" {problem}.', hint="Answer it with `covey task answer`." * bool(task.question)
        )
    if not deny:
        with open_repository() as repository:
            _require_commit(repository, session, task_id, task.commit)
            ApprovalStore(session.state_directory, repository.key).approve_commit(task.commit)
    if deny or task.merge in ("needs_approval", "rejected", "removed"):
        session.call(
            RecordMerges(records={task_id: MergeRecord("rejected" if deny else "unmerged", task.commit)})
        )
    if as_json:
        print_json(fetch_task(session, task_id))
    elif deny:
        print_line(f'"{task_id}" will not be merged. `covey task retry {task_id} FEEDBACK` has it redone.')
    else:
        print_line(
            f'Approved commit {task.commit[:12]} of "{task_id}". `covey merge` or a merging worker takes it.'
        )


@contextlib.contextmanager
def open_repository() -> Iterator[Repository]:
    from covey.git.repository import Repository
    from covey.system.process_runner import ProcessRunner

    with contextlib.closing(ProcessRunner()) as runner:
        yield Repository(os.getcwd(), runner)


def _require_commit(repository: Repository, session: Session, task_id: str, commit: str) -> None:
    if repository.has_commit(commit):
        return
    from covey.cli.progress import log_progress
    from covey.merge_queue.remote_work import fetch_commits

    reason = fetch_commits(session, [task_id], log_progress).get(task_id)
    if not repository.has_commit(commit):
        raise CoveyError(
            f'Commit {commit[:12]} of "{task_id}" is not in {repository.root}'
            + (f": {reason}." if reason else "."),
            code="commit_missing",
            hint="" if reason else "Run this in the task's repository.",
            details={"task_id": task_id, "commit": commit},
        )


def require_task_change(repository: Repository, session: Session, task: TaskView) -> TaskChange:
    """Return the commits of `task`, after fetching them from another machine if need be."""
    from covey.project.task_change import find_task_change, find_task_commit

    if not (commit := find_task_commit(repository, task)):
        hint = "Only the finished work of a repository run has one." * bool(task.role)
        raise CoveyError(
            f'"{task.task_id}" is {task.status}, and has no commit.', code="no_commit", hint=hint
        )
    if task.role and not repository.has_commit(commit):
        from covey.cli.commands.task.run_commits import fetch_run_commit

        fetch_run_commit(repository, task.task_id, commit)
    else:
        _require_commit(repository, session, task.task_id, commit)
    return find_task_change(repository, session.state_directory, task, commit)
