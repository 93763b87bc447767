"""Formats tasks for the terminal."""

from msgspec import UNSET

from covey.cli.output import print_fields, print_json, print_line, print_warning
from covey.client.rpc import RpcReply
from covey.operations.results import TaskChanged, TaskView
from covey.protocol.canonical_json import to_text

_MAX_NOTE_LENGTH = 60


def format_task_state(task: TaskView) -> str:
    if task.status != "open":
        return "replaced" if task.replaced_by else task.status
    if task.permission or task.decision:
        return "needs_input"
    if task.holder:
        return "held"
    if task.paused:
        return "paused"
    if task.question:
        return "needs_input"
    if task.blocked_by or task.awaited_commits:
        return "blocked"
    if task.retry_at:
        return "delayed"
    if task.role == "run":
        return "running"
    return "untrusted" if task.untrusted else "ready"


def format_task_note(task: TaskView) -> str:
    notes = (
        task.question and f"asks: {task.question}",
        task.answered_revision not in (None, task.revision) and "answers an earlier revision",
        task.merge,
        task.no_change and "no change",
        task.check and f"check {task.check}",
        task.fixed_by and f"fix task {task.fixed_by}",
        task.holder and f"by {task.seat or task.holder}",
        task.replaced_by and f"by {', '.join(task.replaced_by)}",
        task.blocked_by and f"after {', '.join(task.blocked_by)}",
        task.awaited_commits and f"waits for the commit of {task.awaited_commits[0].task_id}",
        task.untrusted and f"signed by unpaired {', '.join(sorted(set().union(*task.untrusted.values())))}",
        task.needs and f"needs {', '.join(task.needs)}",
        task.assignee and f"for {task.assignee}",
        task.attempts and f"failed {task.attempts}×",
        task.elsewhere and "not for this directory",
        task.last_error,
        task.result is not UNSET and to_text(task.result),
    )
    note = "; ".join(map(str, filter(None, notes)))
    return note[:_MAX_NOTE_LENGTH] + "…" if len(note) > _MAX_NOTE_LENGTH else note


def print_task_details(task: TaskView, machine_names: dict[str, str]) -> None:
    """`machine_names` is by node id."""

    def format_address(address: str) -> str:
        node_id, slash, seat = address.rstrip("/").partition("/")
        return node_id and machine_names.get(node_id, node_id) + slash + seat

    commit = task.commit[:12] + f" on {task.branch}" * bool(task.branch)
    attempt, record = task.attempt, task.merge_record
    check = (record and record.check) or (attempt and attempt.check)
    name = task.task_id
    if task.role:
        from covey.protocol.run_names import shorten_task_id

        name = shorten_task_id(task.task_id)
    fields = {
        "Task": name + f" ({task.task_id})" * bool(task.role),
        "Role": task.role,
        "Title": task.title,
        "State": format_task_state(task) + ", not for this directory" * task.elsewhere,
        "Revision": _format_revision(task),
        "Priority": str(task.priority) * (not task.role),
        "After": ", ".join(task.deps),
        "Waits for": ", ".join(task.blocked_by)
        or "; ".join(each.describe() for each in task.awaited_commits),
        "Needs": ", ".join(task.needs),
        "Reserves": ", ".join(task.files),
        "For": format_address(task.assignee),
        "Held by": format_address(f"{task.holder}/{task.seat}"),
        "Attempts": f"{task.attempts} used" * bool(task.attempts),
        "Replaces": task.replaces.task_id if task.replaces else "",
        "Replaced by": ", ".join(task.replaced_by),
        "Created": task.created_at
        + f" by {format_address(f'{task.created_by}/{task.created_by_seat}')}" * bool(task.created_by),
        "Completed": task.completed_at + f" by {format_address(task.completed_by)}" * bool(task.completed_by),
        "Cancelled": task.cancelled_by
        and f"by {format_address(task.cancelled_by)}, on a node that did not know of the run",
        "Stale input": task.stale_deps
        and f"started from a result of {', '.join(task.stale_deps)} that an earlier completion replaced",
        "Commit": commit
        + ", with uncommitted changes" * task.dirty
        + " (not in this checkout's history)" * task.commit_missing
        + ", with no change" * task.no_change,
        "Earlier work": attempt.branch if attempt and not task.commit else "",
        "Other files": attempt.preserved if attempt else "",
        "Check": f"{task.check}: {check.command} ({check.seconds:g} s)" if check else "",
        "Merge": _format_merge_state(task),
        "Fixes": task.fixes,
        "Retry at": task.retry_at,
        "Bounty": f"{task.bounty:,.2f} credits, paid on acceptance" * bool(task.bounty),
        "Usage": task.usage.describe() if task.usage else "",
        "Limit": task.budget.describe() if task.budget else "",
    }
    print_fields({label: " ".join(text.split()) for label, text in fields.items() if text})
    if task.attempt_history:
        from covey.cli.commands.usage import print_attempts

        print_line(f"\nAttempts (covey task log {name} --attempt N):")
        print_attempts(task.attempt_history, show_task_id=False, indent="  ")
    # A hub task has its owner's instruction in `progress`, and a step has its review in `last_error`.
    sections = {
        "Detail": task.detail,
        "Instruction" if task.role else "Progress": task.progress,
        "Feedback" if task.role and task.role != "run" else "Last error": task.last_error,
    }
    sections["Earlier questions"] = "\n".join(
        f"Q: {each.question}\nA: {each.answer}" for each in task.answers
    )
    sections["Instructions"] = "\n".join(each.text for each in task.instructions)
    if task.permission:
        sections[f"Asks for permission (covey task approve {name} [--always | --deny]) to"] = task.permission
    elif task.is_over_budget:
        sections["Over its budget"] = task.question
    else:
        sections[f"Question (covey task answer {name} TEXT)"] = task.question
    sections["Plan"] = "\n".join(line.removeprefix("  ") for line in task.plan.splitlines()[1:])
    sections["Check log"] = check.log if check else ""
    if record:
        sections["Conflicts" if record.state == "conflict" else "Protected paths"] = record.detail
    if task.untrusted:
        from covey.cli.commands.doctor.tasks import explain_untrusted_task

        finding = explain_untrusted_task(task)
        sections["Untrusted"] = "\n".join([finding.what, *finding.fixes])
    sections["Result"] = "" if task.result is UNSET else to_text(task.result)
    sections |= {f"Late result from {late.completed_by}": to_text(late.result) for late in task.late_results}
    for heading, text in sections.items():
        if text:
            print_line(f"\n{heading}:\n" + "\n".join(f"  {line}" for line in text.splitlines()))
    _print_next_steps(task, name)
    if task.result_error:
        print_warning(task.result_error)


def print_change(reply: RpcReply[TaskChanged], as_json: bool) -> None:
    if not as_json:
        print_line(reply.text)
        return
    print_json(reply.result.task)
    for warning in reply.result.warnings:
        print_warning(warning)
    if reply.result.stranded:
        print_warning(f"That strands {', '.join(reply.result.stranded)}.")


def _print_next_steps(task: TaskView, name: str) -> None:
    if task.decision:
        verb = "confirms the plan" if task.decision == "plan" else "accepts the answer"
        print_line(
            f"\n`covey task approve {name}` {verb}.\n`covey task retry {name} FEEDBACK` sends it back."
        )
    elif (
        task.role == "run"
        and task.status == "open"
        and task.budget
        and task.usage
        and task.budget.get_state(task.usage) == "exhausted"
    ):
        print_line(
            f"\n`covey task edit {name} {task.budget.get_nearest_option(task.usage)}` raises its limit."
        )
    elif task.blocked_by and not task.role:
        print_line(f"\n`covey task edit {name} --after IDS` changes what it waits for.")
    elif task.status == "failed" and not task.replaced_by:
        print_line(f"\n`covey task retry {name}` runs it again, and `covey task cancel {name}` gives it up.")


def _format_revision(task: TaskView) -> str:
    if task.answered_revision:
        return f"{task.revision}; the result answers revision {task.answered_revision}"
    return str(task.revision) * (task.revision > 1)


def _format_merge_state(task: TaskView) -> str:
    record = task.merge_record
    if record is None:
        return task.merge or ""
    if record.state == "merged":
        return f"merged into {record.target} at {record.merged_as[:12]}"
    if record.state == "removed":
        return f"removed from {record.target}: covey merge {task.task_id}"
    if record.state == "needs_approval":
        return f"needs_approval: covey task approve {task.task_id}"
    return (
        record.state
        + f", in {record.pull_request}" * bool(record.pull_request)
        + f"; its fix task is {record.fix_task_id}" * bool(record.fix_task_id)
    )
