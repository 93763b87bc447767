"""A worker's question to a goal's owner. It suspends the task until it is answered, and uses no failover."""

from covey.hub import events
from covey.hub.db.tables import Run
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError
from covey.hub.identity.authentication import Caller
from covey.hub.runs import guidance, permissions, scheduler, settlement, task_actions, transitions
from covey.hubclient.runs import QuestionAnswer


def ask_question(tx: Transaction, context: task_actions.AssignmentContext, question: str) -> None:
    """End the assignment, and suspend its task. Idempotent."""
    run, task, assignment = context
    if assignment.state in ("cancelled", "failed"):
        return
    # Only a goal has an owner who follows it. Any other run would wait until it expired.
    if run.terms.origin != "goal" or task.housekeeping:
        task_actions.abandon_assignment(tx, run, task, assignment, "fail", question)
        return
    transitions.end_assignment(tx, assignment, "cancel")
    transitions.transition_task(
        tx, task, "suspend", claimed_by=None, preferred=None, avoided=[], question=question
    )
    transitions.emit_task_event(tx, task, "needs_input", node_id=assignment.node_id)
    settlement.notify_owner(tx, run, events.QuestionAsked(run.id, task.id))


def answer_question(tx: Transaction, caller: Caller, request: QuestionAnswer) -> Run:
    """Record the owner's answer, and offer the task again. Return its run."""
    run, task = permissions.find_task(tx, caller, request.task_id, lock=True)
    permissions.require_owner(caller, run)
    if task.state != "needs_input":
        raise ApiError(
            409,
            "no_question_waiting",
            f"{task.id} is not waiting for an answer.",
            "Read the run's `questions`.",
        )
    guidance.append_guidance(tx, run, guidance.describe_answer(task, request.answer))
    transitions.transition_task(tx, task, "resume", question="")
    transitions.emit_task_event(tx, task, "open")
    scheduler.dispatch_task(tx, run, task)
    return run
