"""Routes for the planner conversation that precedes a goal."""

import msgspec

from covey.hub.api import run_views, streams
from covey.hub.api.routing import Access, DeferredResponse, route
from covey.hub.collaboration import workspace
from covey.hub.conversions import to_credits
from covey.hub.core import ledger
from covey.hub.db.tables import Run, runs, tasks
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_not_found_error
from covey.hub.identity.authentication import Caller
from covey.hub.modes import base, chat, steps
from covey.hub.modes.registry import get_mode
from covey.hub.runs import bounties, engine, permissions
from covey.hubclient import runs as api
from covey.hubclient.fields import Page
from covey.hubclient.tasks import NewBounty

_MAX_TITLE_LENGTH = 200


@route(
    "POST /a2a/task/swarm-chat",
    Access.MEMBER,
    operation_id="swarm_chat",
    response_type=api.ChatReply,
    allows_large_body=True,
)
def send_chat_message(
    tx: Transaction, caller: Caller, request: api.ChatMessage
) -> api.ChatReply | DeferredResponse:
    """Talk to the planner. If it has not replied within `wait_ms`, the type is `pending`."""
    if ledger.get_balance(tx, caller.user.id) < chat.MODE.min_llm_call_cents:
        hint = "Ask the hub's operator to run `covey hub credit`."
        raise ApiError(402, "insufficient_credits", "Chat needs a balance of 1 credit.", hint)
    if request.conversation_id:
        run = lock_open_conversation(tx, caller, request.conversation_id)
        plan = steps.require_valid_plan(request.subtasks, run.terms.policy.max_subtasks)
        message = chat.UserMessage(
            request.message, plan if plan != decode_chat_state(run).current_plan else []
        )
        workspace.add_artifacts(tx, run, run.id, None, request.attachments)
        engine.advance_run(tx, run, base.Command(caller.node_id, message))
    else:
        title = request.message.strip().splitlines()[0][:_MAX_TITLE_LENGTH]
        bounty = NewBounty(title=title, body=request.message, org_id=request.org_id)
        run = bounties.start_run(
            tx, caller, bounty, fixed_mode=chat.MODE, attachments=request.attachments, origin="hub"
        )

    def read_reply(tx: Transaction, caller: Caller) -> tuple[api.ChatReply, bool]:
        conversation = _build_conversation_view(tx, runs.require_row(tx, run.id))
        last_turn = api.Turn("pending", "") if conversation.pending else conversation.turns[-1]
        reply = api.ChatReply(
            **msgspec.structs.asdict(last_turn), conversation_id=run.id, waiting_for=conversation.waiting_for
        )
        return reply, not conversation.pending or bool(conversation.waiting_for)

    pending = read_reply(tx, caller)[0]
    return (
        streams.respond_when_ready(run.id, request.wait_ms, read_reply, pending)
        if request.wait_ms
        else pending
    )


@route("GET /a2a/task/swarm-chat", Access.MEMBER, operation_id="chat_list")
def list_conversations(tx: Transaction, caller: Caller, request: Page) -> api.Runs:
    """Your conversations that have not led to a goal yet."""
    filters = {"user_id": caller.user.id, "mode": chat.MODE.name, "status": "running"}
    chat_runs = runs.find_rows(tx, order="-created_at", limit=request.limit, **filters)
    return run_views.build_run_summaries(tx, [run for run in chat_runs if permissions.is_owner(caller, run)])


@route("GET /a2a/task/swarm-chat/{conversation_id}", Access.MEMBER, operation_id="chat_read")
def get_conversation(tx: Transaction, caller: Caller, request: api.ConversationRef) -> api.Conversation:
    """A whole conversation."""
    return _build_conversation_view(tx, _find_conversation(tx, caller, request.conversation_id))


def lock_open_conversation(tx: Transaction, caller: Caller, conversation_id: str) -> Run:
    """Lock and return the run of `conversation_id`. Raise a 409 error if it has ended."""
    run = _find_conversation(tx, caller, conversation_id, lock=True)
    if run.status != "running":
        raise ApiError(409, "conversation_closed", "The conversation has ended.", "Start a new conversation.")
    return run


def decode_chat_state(run: Run) -> chat.State:
    return msgspec.convert(run.state, chat.State)


def _find_conversation(tx: Transaction, caller: Caller, conversation_id: str, *, lock: bool = False) -> Run:
    run = runs.get_row(tx, conversation_id, lock=lock)
    if not (run and get_mode(run) is chat.MODE and permissions.is_owner(caller, run)):
        raise build_not_found_error("conversation", conversation_id)
    return run


def _build_conversation_view(tx: Transaction, run: Run) -> api.Conversation:
    state, waiting_for = (
        decode_chat_state(run),
        run_views.list_stalled_tasks(tx, tasks.find_rows(tx, run_id=run.id)),
    )
    pending = state.is_reply_pending and run.status == "running"
    files = [file for file in workspace.list_artifacts(tx, run, None) if file.node_id is None]
    return api.Conversation(
        run.id, state.turns, pending, waiting_for, to_credits(run.model_cents), state.task_id, files
    )
