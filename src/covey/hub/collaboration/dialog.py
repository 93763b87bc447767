"""Structured dialog. A message that a run is waiting for completes the task that asked for it."""

from typing import Any

import msgspec

from covey.hub.collaboration import messaging, sessions, teams
from covey.hub.db.tables import Run, Task, messages, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error, build_validation_error
from covey.hub.identity import reputation
from covey.hub.identity.authentication import Caller
from covey.hub.modes import base, deliberation, pipeline, session
from covey.hub.modes.deliberation import STANCES, Stance
from covey.hub.modes.registry import get_mode
from covey.hub.runs import eligibility, engine, permissions, roster, task_actions
from covey.hubclient.fields import Json
from covey.hubclient.prompts import format_value
from covey.hubclient.runs import MessageView
from covey.hubclient.tasks import Outcome
from covey.hubclient.teamwork import Dialog, DialogContext

_DIALOG_TYPES_BY_ROLE = {"analyst": ("respond",), "critic": STANCES, "peer_reviewer": ("agree", "disagree")}
_DEFAULT_CONFIDENCE = 0.5


def find_dialog_run(tx: Transaction, caller: Caller, context: DialogContext, *, lock: bool = False) -> Run:
    """Return the one run that `context` identifies."""
    ids_by_mode: list[tuple[base.Mode[Any] | None, str | None]] = [
        (session.MODE, context.session_id),
        (deliberation.MODE, context.deliberation_id),
        (pipeline.MODE, context.pipeline_id),
        (None, context.task_id and permissions.get_run_id(context.task_id)),
    ]
    identifiers = [(mode, run_id) for mode, run_id in ids_by_mode if run_id]
    if len({run_id for _, run_id in identifiers}) != 1:
        hint = "Send one of session_id, deliberation_id, pipeline_id and task_id."
        raise build_validation_error("The request must identify exactly one run.", hint)
    mode, run_id = identifiers[0]
    return permissions.find_run(tx, caller, run_id, mode, lock=lock)


def send_dialog_message(tx: Transaction, caller: Caller, request: Dialog) -> str:
    """Post `request`, or submit it as the result of a task that awaits it. Return the message id."""
    run, node_id = find_dialog_run(tx, caller, request, lock=True), caller.node.id
    if request.from_node_id not in (None, node_id):
        raise ApiError(
            403,
            "node_secret_invalid",
            "from_node_id does not match the authenticated node.",
            "Send this node's id, or omit the field.",
        )
    content = msgspec.to_builtins(request.content)
    messaging.check_size(content)
    if not request.content.reasoning.strip() and not request.content.conclusion.strip():
        raise build_validation_error("content requires reasoning or conclusion.")
    mode = get_mode(run)
    round_number = engine.get_mode_report(run).iteration if mode.has_rounds else request.round
    if mode.has_rounds and request.round not in (None, round_number):
        raise ApiError(
            409,
            "wrong_round",
            f"round is {request.round}, but the current round is {round_number}.",
            "Read the deliberation, and respond to its current round.",
        )
    if request.reference_id and not _has_message(tx, run, request.reference_id):
        raise build_not_found_error("message", request.reference_id)
    if task := _find_awaiting_task(tx, caller, run, request):
        claim = task_actions.claim_task(tx, caller, task.id, as_worker=False)
        receipt = task_actions.complete_assignment(
            tx, caller, claim, Outcome(result=_build_task_result(task, request))
        )
        if receipt.submission_id is None:
            raise build_validation_error(" ".join(receipt.feedback))
        return receipt.submission_id
    member = sessions.require_member(tx, run, node_id)
    sessions.require_running(run)
    if mode.membership == "open":
        reputation.require_level(tx, caller.node, 2)
    if request.dialog_type == "orchestrate" and mode.membership == "open":
        sessions.require_orchestrator(member)
    if request.to_node_id and request.to_node_id not in [
        other.node_id for other in roster.list_members(tx, run)
    ]:
        raise build_not_found_error("node", request.to_node_id)
    teams.mark_active(tx, member)
    message = messaging.post_message(
        tx, run, node_id, request.dialog_type, content, request.to_node_id, request.reference_id, round_number
    )
    if mode.membership == "open":
        sessions.compact_if_large(tx, run, message)
    if run.phase == "challenging" and request.dialog_type in STANCES:
        engine.advance_run(
            tx, run, base.Command(node_id, Stance(request.dialog_type, _get_confidence(request), node_id))
        )
    return message.id


def filter_thread(history: list[MessageView], message_id: str) -> list[MessageView]:
    """Return the messages in `history` that share a root with `message_id`.

    A message can refer only to an earlier one, so one pass finds every root.
    """
    roots: dict[str, str] = {}
    for message in history:
        roots[message.message_id] = roots.get(message.reference_id or "", message.message_id)
    if message_id not in roots:
        raise build_not_found_error("message", message_id)
    return [message for message in history if roots[message.message_id] == roots[message_id]]


def _has_message(tx: Transaction, run: Run, message_id: str) -> bool:
    message = messages.get_row(tx, message_id)
    return message is not None and message.run_id == run.id


def _find_awaiting_task(tx: Transaction, caller: Caller, run: Run, request: Dialog) -> Task | None:
    candidates = [
        task
        for task in tasks.find_rows(tx, run_id=run.id, order="key")
        if request.dialog_type in _DIALOG_TYPES_BY_ROLE.get(task.role, ())
    ]
    if request.task_id not in (None, run.id):
        candidates = [
            task
            for task in candidates
            if request.task_id in (task.id, *(base.make_task_id(run.id, key) for key in task.depends_on))
        ]
    claimed = [task for task in candidates if task.state == "claimed" and task.claimed_by == caller.node_id]
    role = caller.roles.get(run.org_id)
    offered = [
        task
        for task in candidates
        if task.state == "open" and not eligibility.get_eligibility_error(caller.node, role, task)
    ]
    return next(iter(claimed + offered), None)


def _get_confidence(request: Dialog) -> float:
    return _DEFAULT_CONFIDENCE if request.content.confidence is None else request.content.confidence


def _build_task_result(task: Task, request: Dialog) -> Json:
    content = request.content
    reasoning = content.reasoning or content.conclusion
    if task.role == "peer_reviewer":
        return {"verdict": request.dialog_type, "feedback": reasoning}
    result = {
        "reasoning": reasoning,
        "confidence": _get_confidence(request),
        "conclusion": content.conclusion,
    }
    result["evidence"] = [format_value(item) for item in content.evidence]
    if task.role == "critic":
        return result | {"dialog_type": request.dialog_type, "reference_id": request.reference_id or ""}
    return result
