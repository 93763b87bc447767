"""Words for the items that need a user, shared by `covey top`, `covey report` and `covey task`."""

from typing import TYPE_CHECKING

from covey.cli.output import print_warning

if TYPE_CHECKING:
    from covey.operations.work import AttentionItem, AttentionKind, HubState

KIND_LABELS: dict[AttentionKind, str] = {
    "permission": "permission",
    "question": "question",
    "plan": "plan",
    "acceptance": "answer",
    "approval": "approval",
    "budget": "budget",
    "merge_failure": "merge",
    "failure": "failed",
    "stuck": "stuck",
}
_AGE_UNITS = ((86_400_000, "d"), (3_600_000, "h"), (60_000, "m"))


def format_age(age_ms: int) -> str:
    """Return `age_ms` in its largest whole unit, as in 45s or 3h."""
    unit_ms, unit = next((pair for pair in _AGE_UNITS if age_ms >= pair[0]), (1000, "s"))
    return f"{max(age_ms, 0) // unit_ms}{unit}"


def summarize_item(item: AttentionItem) -> str:
    """A plan or an answer is too long for a line, so its run's title stands for it."""
    return item.title if item.kind in ("plan", "acceptance") or not item.text else item.text


def describe_hub_problem(hub: HubState) -> str:
    if hub.status == "connecting":
        return "The hub has not answered yet, so its runs are missing."
    return f"The hub's runs may be out of date. {hub.error_message}" if hub.status == "unreachable" else ""


def warn_of_hub_problem(hub: HubState) -> None:
    if problem := describe_hub_problem(hub):
        print_warning(problem)
