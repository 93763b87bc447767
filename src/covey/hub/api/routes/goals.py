"""Routes for swarm goals, run views and approval levels."""

from covey.hub.api import run_views, streams
from covey.hub.api.routes import chats
from covey.hub.api.routing import Access, DeferredResponse, route
from covey.hub.collaboration import workspace
from covey.hub.conversions import encode_json
from covey.hub.db.transaction import Transaction
from covey.hub.errors import ApiError, build_validation_error
from covey.hub.identity import orgs, reputation
from covey.hub.identity.authentication import Caller
from covey.hub.modes import base, chat, schemas, steps
from covey.hub.runs import approval, bounties, engine, guidance, permissions, questions
from covey.hubclient import runs as api
from covey.hubclient.fields import Nothing, Page
from covey.hubclient.tasks import NewBounty, Retry

_MAX_IGNORE_RULES_BYTES = 500_000


@route("POST /a2a/task/swarm-submit", Access.MEMBER, operation_id="swarm_submit", allows_large_body=True)
def submit_goal(tx: Transaction, caller: Caller, request: api.NewGoal) -> api.Submitted:
    """Give the swarm a goal. With `conversation_id`, it confirms that chat's plan or the given one."""
    if not caller.is_user:
        reputation.require_level(tx, caller.node, 3)
    if len(encode_json(request.ignore_rules)) > _MAX_IGNORE_RULES_BYTES:
        raise build_validation_error(f"ignore_rules exceeds the limit of {_MAX_IGNORE_RULES_BYTES:,} bytes.")
    conversation = (
        chats.lock_open_conversation(tx, caller, request.conversation_id) if request.conversation_id else None
    )
    chat_state = chats.decode_chat_state(conversation) if conversation else chat.State()
    org_id = request.org_id or (conversation and (conversation.org_id or orgs.PUBLIC)) or None
    max_subtasks = orgs.get_effective_policy(tx, caller, orgs.resolve_scope(caller, org_id)).max_subtasks
    plan = steps.require_valid_plan(request.subtasks or chat_state.current_plan, max_subtasks)
    agreements = (
        guidance.describe_conversation(chat_state.turns, f"{request.title}\n{request.body}"),
        guidance.describe_plan_edits(chat_state.proposed_plan, plan),
    )
    bounty = NewBounty(
        title=request.title,
        body=request.body,
        signals=request.signals,
        amount=request.amount,
        strategy=request.strategy,
        solvers=request.solvers,
        org_id=org_id,
    )
    run = bounties.start_run(
        tx,
        caller,
        bounty,
        attachments=request.attachments,
        budget=request.budget,
        origin="goal",
        approval=approval.get_approval(tx, caller.user).strategy,
        initial_guidance="\n\n".join(filter(None, agreements)),
        ignore_rules=request.ignore_rules,
        plan=plan,
        planner=chat_state.planner,
        confirm_plan=request.confirm_plan,
        source_id=request.conversation_id,
        repository=request.repository,
    )
    if conversation:
        workspace.copy_owner_files(tx, conversation, run)
        engine.advance_run(tx, conversation, base.Command(None, chat.Confirmed(run.id)))
    return api.Submitted(run.id, run.mode, run.terms.reason)


@route("GET /a2a/task/my-swarm", Access.MEMBER, operation_id="swarm_list")
def list_runs(tx: Transaction, caller: Caller, request: Page) -> api.Runs:
    """The runs that you started, newest first."""
    posted_runs = run_views.list_user_runs(tx, caller.user.id, request.limit)
    return run_views.build_run_summaries(
        tx, [run for run in posted_runs if permissions.is_owner(caller, run)]
    )


@route("GET /a2a/task/{task_id}/run", Access.MEMBER, operation_id="swarm_run", response_type=api.RunView)
def get_run(tx: Transaction, caller: Caller, request: api.RunQuery) -> api.RunView | DeferredResponse:
    """A whole run. With `wait_ms`, the reply waits until there is an event later than `after`."""

    def read_view(tx: Transaction, caller: Caller) -> tuple[api.RunView, bool]:
        run, _ = permissions.find_task(tx, caller, request.task_id)
        permissions.require_participant(tx, caller, run)
        view = run_views.build_run_view(tx, caller, run, request.after)
        return view, view.last_seq > request.after

    view, has_new_events = read_view(tx, caller)
    return (
        view
        if has_new_events or not request.wait_ms
        else streams.respond_when_ready(view.task_id, request.wait_ms, read_view)
    )


@route("POST /a2a/task/{task_id}/plan", Access.MEMBER, operation_id="swarm_plan")
def decide_plan(tx: Transaction, caller: Caller, request: api.PlanDecision) -> api.RunView:
    """Confirm the plan that a run waits with, replace it, or have it made again."""
    run, _ = permissions.find_task(tx, caller, request.task_id, lock=True)
    permissions.require_owner(caller, run)
    if (run.status, run.phase) != ("running", base.CONFIRMING_PHASE):
        raise ApiError(
            409, "no_plan_waiting", "No plan is waiting to be confirmed.", "Read the run's `needs`."
        )
    for text in (
        guidance.describe_plan_edits(
            engine.get_mode_report(run).plan, schemas.number_parts(request.subtasks)
        ),
        guidance.describe_instruction("rejected an earlier plan, with this feedback", request.feedback),
    ):
        guidance.append_guidance(tx, run, text)
    engine.advance_run(tx, run, base.Command(caller.node_id, request))
    return run_views.build_run_view(tx, caller, run)


@route("POST /a2a/task/{task_id}/answer", Access.MEMBER, operation_id="swarm_answer")
def answer_question(tx: Transaction, caller: Caller, request: api.QuestionAnswer) -> api.RunView:
    """Answer the question of the step `task_id`, which is then offered again."""
    return run_views.build_run_view(tx, caller, questions.answer_question(tx, caller, request))


@route("POST /a2a/task/{task_id}/retry", Access.MEMBER, operation_id="swarm_retry")
def retry_run(tx: Transaction, caller: Caller, request: Retry) -> api.RunView:
    """Resume a run that failed or expired. Its finished steps are kept."""
    return run_views.build_run_view(tx, caller, bounties.retry_run(tx, caller, request))


@route("GET /a2a/work/outlook", Access.NODE, operation_id="work_outlook")
def get_work_forecast(tx: Transaction, caller: Caller, request: Nothing) -> api.Outlook:
    """Whether a worker that was offered nothing has reason to wait."""
    return api.Outlook(run_views.is_more_work_expected(tx, caller))


@route("GET /a2a/swarm/approval-strategy", Access.MEMBER, operation_id="approval_read")
def get_approval_level(tx: Transaction, caller: Caller, request: Nothing) -> api.Approval:
    """The approval level of your goals."""
    return approval.get_approval(tx, caller.user)


@route("POST /a2a/swarm/approval-strategy", Access.MEMBER, operation_id="approval_write")
def set_approval_level(tx: Transaction, caller: Caller, request: api.ApprovalChoice) -> api.Approval:
    """Choose it, as the user or as their first node. It applies to goals submitted from now on."""
    return approval.set_approval_level(tx, caller, request.strategy)
