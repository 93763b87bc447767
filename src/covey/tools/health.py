"""The tools that report the node's health and audit history."""

from covey.node.node import Node
from covey.node.report.render import render_report
from covey.operations import table
from covey.operations.results import Health, History, PeerVersion, ProtocolReport
from covey.protocol.frames import OLDEST_VERSION, VERSION
from covey.tools.call_context import Caller, Reply
from covey.tools.pagination import paginate_text, parse_offset


async def sync_health(node: Node, caller: Caller, call: table.SyncHealth) -> Reply[Health]:
    sessions, team, active_leases = (
        node.replication.peer_manager.sessions.values(),
        node.agents.registry.list_visible_agents(),
        node.tasks.leases.list_active(),
    )
    local_lease_count = sum(lease.holder.node == node.id for lease in active_leases)
    versions = [
        PeerVersion(node_id=session.peer_id, version=session.link.negotiated.version) for session in sessions
    ]
    health = Health(
        node_id=node.id,
        address=str(caller.actor),
        protocol=ProtocolReport(speaks=VERSION, oldest_supported=OLDEST_VERSION, peers=versions),
        state_hash=node.state.document.get_digest(),
        keys=node.state.document.size,
        connected_peers=len(sessions),
        agents_known=len(team),
        agents_live=sum(agent.live for agent in team),
        blocked_connections=node.replication.peer_manager.rejected_connection_count,
        rejected_connections=node.replication.peer_manager.protocol_error_count,
        concurrent_updates=len(node.state.conflicts.items),
        claims_hash=node.tasks.leases.compute_digest(),
        tasks_hash=node.tasks.backlog.get_digest(),
        latest_event_seq=node.state.journal.last_seq,
        outbox_pending=node.agents.outbox.count_pending(),
        claims_held_here=local_lease_count,
        claims_held_by_peers=len(active_leases) - local_lease_count,
    )
    return Reply(health)


async def read_context_history(node: Node, caller: Caller, call: table.ReadContextHistory) -> Reply[History]:
    tail = "\n".join(render_report(node, last_lines=call.lines).rstrip("\n").split("\n")[-call.lines :])
    reply = paginate_text(tail, parse_offset(call.cursor), caller.page_bytes)
    return Reply(History(text=tail), reply.text, data=reply.data)
