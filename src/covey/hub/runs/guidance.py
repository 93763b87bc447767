"""What a run's owner agreed, edited or answered. Every later task of the run receives it."""

from collections.abc import Iterator, Sequence

from covey.hub.db.tables import Run, Task, runs
from covey.hub.db.transaction import Transaction
from covey.hubclient.prompts import format_blockquote, join_title
from covey.hubclient.runs import PlanPart, Turn

_HEADING = (
    "## The owner's instructions\n"
    "The goal's owner gave these, oldest first. Follow those that apply to your task. They override the text "
    "above, and a later one overrides an earlier one."
)


def format_guidance(run: Run) -> str:
    return run.guidance and f"{_HEADING}\n\n{run.guidance}"


def append_guidance(tx: Transaction, run: Run, text: str) -> None:
    """Requires the run's lock."""
    if text:
        runs.update_row(tx, run, guidance="\n\n".join(filter(None, [run.guidance, text])))


def describe_instruction(occasion: str, instruction: str) -> str:
    """`occasion` completes a sentence that starts with "The owner"."""
    return instruction.strip() and f"The owner {occasion}:\n{format_blockquote(instruction)}"


def describe_answer(task: Task, answer: str) -> str:
    question = f"The {task.role} of {task.title!r} asked:\n{format_blockquote(task.question)}"
    return f"{question}\n{describe_instruction('answered', answer)}"


def describe_conversation(turns: Sequence[Turn], goal_text: str) -> str:
    """Return the owner's messages in `turns`, each with the planner's turn that it replies to."""
    paragraphs = []
    for previous, turn in zip([None, *turns], turns, strict=False):
        if turn.type != "user" or (previous is None and turn.content.strip() in goal_text):
            continue
        if previous is None or previous.type not in ("clarify", "plan"):
            paragraphs.append(describe_instruction("wrote", turn.content))
            continue
        lines = [previous.content, *(f"{part.number}. {part.title}" for part in previous.subtasks)]
        verb = "asked" if previous.type == "clarify" else "proposed an earlier plan"
        paragraphs.append(
            f"The planner {verb}:\n{format_blockquote('\n'.join(lines))}\n"
            + describe_instruction("replied", turn.content)
        )
    return "\n\n".join(paragraphs)


def describe_plan_edits(proposed: Sequence[PlanPart], confirmed: Sequence[PlanPart]) -> str:
    """Return how the owner changed the plan `proposed`. Both plans must be numbered."""
    return "\n\n".join(_iter_plan_edits(proposed, confirmed)) if proposed and confirmed else ""


def _iter_plan_edits(proposed: Sequence[PlanPart], confirmed: Sequence[PlanPart]) -> Iterator[str]:
    # Removing a part may renumber the others, so only a part with a new title is matched by number.
    confirmed_titles, proposed_by_title = {part.title for part in confirmed}, {p.title: p for p in proposed}
    unmatched = {part.number: part for part in proposed if part.title not in confirmed_titles}
    for part in confirmed:
        original = proposed_by_title.get(part.title) or unmatched.pop(part.number, None)
        if original is None:
            yield describe_instruction("added this part to the plan", join_title(part.title, part.body))
        elif original.body.split() != part.body.split():
            yield describe_instruction(
                f"rewrote the part {original.title!r} as", join_title(part.title, part.body)
            )
        elif original.title != part.title:
            yield describe_instruction(
                f"gave the part {original.title!r} this title, which overrides its description", part.title
            )
    for part in unmatched.values():
        yield describe_instruction("removed this part from the plan, so no step is to do it", part.title)
