"""Goal construction and run formatting, shared by the tools and `covey swarm`."""

from covey.errors import CoveyError
from covey.hubclient.files import ArtifactView
from covey.hubclient.runs import NewGoal, PlanPart, RunView, Step
from covey.protocol.canonical_json import replace_surrogates
from covey.protocol.repository_runs import COMMIT_FILE_TYPES

_MAX_TITLE_LENGTH = 120
_TITLE_PREFIXES = {"planner": "Plan: ", "reviewer": "Review: "}
"""What a title would repeat of its role."""
_STATE_LABELS = {"claimed": "working", "needs_input": "has a question"}


def build_goal(text: str, mode: str, bounty: float) -> NewGoal:
    """Return a goal whose title is the first line of `text`."""
    if not (text := replace_surrogates(text).strip()):
        raise CoveyError("The goal is empty.", code="invalid_argument")
    title = text.splitlines()[0][:_MAX_TITLE_LENGTH]
    return NewGoal(title=title, body="" if title == text else text, strategy=mode, amount=bounty)


def list_output_files(run: RunView) -> list[ArtifactView]:
    """Return the latest version of each file that a worker added to `run`."""
    return [
        file
        for file in run.files
        if file.latest and file.node_id and file.artifact_type not in COMMIT_FILE_TYPES
    ]


def list_deleted_files(run: RunView) -> list[str]:
    """Return the names of the owner's files that a worker deleted or renamed."""
    current_names = {file.filename for file in run.files if file.latest}
    return sorted({file.filename for file in run.files if not file.node_id} - current_names)


def format_step(step: Step) -> str:
    assignee = step.holder_name or step.holder
    details = [_STATE_LABELS.get(step.state, step.state), assignee and f"by {assignee}"]
    details += [f"attempt {step.attempt}"] * (step.attempt > 1) + [f"failovers {step.failovers}"] * bool(
        step.failovers
    )
    title = " ".join(step.title.removeprefix(_TITLE_PREFIXES.get(step.role, "")).split())[:_MAX_TITLE_LENGTH]
    return f"{step.role}: {title} [{', '.join(filter(None, details))}]"


def format_plan(plan: list[PlanPart]) -> str:
    lines = []
    for position, subtask in enumerate(plan, 1):
        after = f" (after {', '.join(map(str, subtask.depends_on))})" if subtask.depends_on else ""
        lines.append(f"  {subtask.number or position}. {' '.join(subtask.title.split())}{after}")
        lines += (f"       {line}" for line in subtask.body.splitlines() if line.strip())
        lines += [f"       Files: {', '.join(subtask.files)}"] * bool(subtask.files)
        lines += (f"       Done when: {' '.join(criterion.split())}" for criterion in subtask.criteria)
    return "\n".join(["The plan:", *lines]) if lines else ""
