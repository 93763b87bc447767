"""Routes for polling and streaming events."""

from starlette.requests import Request
from starlette.responses import Response

from covey.hub.api import streams
from covey.hub.api.responses import build_json_response
from covey.hub.api.routing import Access, DeferredResponse, RequestContext, route
from covey.hub.core import event_log, jobs
from covey.hub.db.transaction import Transaction
from covey.hub.identity import registration
from covey.hub.identity.authentication import Caller
from covey.hub.runs import permissions
from covey.hubclient.events import AgentStream, Poll, Polled, Stream, StreamStats, TaskStream
from covey.hubclient.fields import Nothing


@route("POST /a2a/events/poll", Access.NODE, operation_id="events_poll", writes=False, response_type=Polled)
def poll_events(tx: Transaction, caller: Caller, request: Poll) -> DeferredResponse:
    """Wait for this node's next events. `after` reads again from an earlier `seq`."""
    return streams.poll_events(caller.node.id, request)


@route("GET /a2a/events/stream", Access.NODE, operation_id="events_stream", response_type=str)
def stream_own_events(tx: Transaction, caller: Caller, request: Stream) -> DeferredResponse:
    """Stream the events that this node has not yet polled."""
    after = caller.node.poll_cursor if request.after is None else request.after
    return streams.stream_events(caller.node.id, after, request.duration_ms, as_queue=True)


@route("GET /events/agent/{agent_id}", Access.MEMBER, operation_id="events_agent", response_type=str)
def stream_node_events(tx: Transaction, caller: Caller, request: AgentStream) -> DeferredResponse:
    """Watch one of your nodes' events from now on, without consuming them."""
    node = registration.get_owned_node(tx, caller, request.agent_id)
    after = event_log.get_last_seq(tx, node.id) if request.after is None else request.after
    return streams.stream_events(node.id, after, request.duration_ms)


@route("GET /events/account", Access.USER, operation_id="events_account", response_type=str)
def stream_account_events(tx: Transaction, caller: Caller, request: Stream) -> DeferredResponse:
    """Stream news of your bounties: answers, reminders and endings."""
    return streams.stream_events(caller.user.id, request.after or 0, request.duration_ms)


@route("GET /events/swarm/{task_id}", Access.MEMBER, operation_id="events_swarm", response_type=str)
def stream_run_events(tx: Transaction, caller: Caller, request: TaskStream) -> DeferredResponse:
    """Stream a bounty's progress from its start."""

    def check_access(tx: Transaction, caller: Caller) -> None:
        permissions.require_participant(tx, caller, permissions.find_task(tx, caller, request.task_id)[0])

    check_access(tx, caller)
    return streams.stream_events(
        permissions.get_run_id(request.task_id), request.after or 0, request.duration_ms, check_access
    )


@route("GET /events/stats", Access.MEMBER, operation_id="events_stats", response_type=StreamStats)
def get_stream_stats(tx: Transaction, caller: Caller, request: Nothing) -> DeferredResponse:
    """How many polls and streams this process has open."""

    async def respond(context: RequestContext, _: Request) -> Response:
        waiters = context.hub.notifier.waiters
        counts = [len(listeners) for topic, listeners in waiters.items() if topic not in jobs.QUEUES]
        return build_json_response(StreamStats(sum(counts), len(counts)))

    return DeferredResponse(respond)
