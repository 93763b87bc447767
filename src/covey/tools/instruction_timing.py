"""Tells a sender when an agent will receive an instruction or a message."""

from collections.abc import Iterable

from covey.node.agents.registry import AgentInfo
from covey.node.node import Node
from covey.operations.results import Arrival
from covey.protocol.presence import WORKER_ROLE, ActivityState

_READING_TIMES: dict[ActivityState, Arrival] = {
    "working": "next_tool_call",
    "idle": "next_prompt",
    "permission": "after_user_input",
    "question": "after_user_input",
    "reply": "now",
}


def predict_arrivals(node: Node, agents: Iterable[AgentInfo]) -> dict[str, Arrival]:
    """Return, by address, when each live worker among `agents` receives an instruction that is sent now.

    A worker of a node that is not paired with this one ignores it, and is left out.
    """
    arrivals: dict[str, Arrival] = {}
    trusted_ids = node.peers.list_trusted_ids()
    for agent in agents:
        timing, is_local = agent.profile.instruction_timing, agent.actor.node == node.id
        if not (agent.live and (timing or agent.profile.role == WORKER_ROLE)):
            continue
        if agent.actor.node not in trusted_ids:
            continue
        if not (timing or _is_busy(node, agent)):
            arrival: Arrival = "next_task"
        elif is_local or node.peers.find_key(agent.actor.node) in node.replication.peer_manager.sessions:
            arrival = timing or "not_rerun"
        else:
            arrival = "disconnected"
        arrivals[str(agent.actor)] = arrival
    return arrivals


def predict_reading(node: Node, agents: Iterable[AgentInfo]) -> dict[str, Arrival]:
    """Return, by address, when each live agent among `agents` that is not a worker reads mail sent now."""
    arrivals: dict[str, Arrival] = {}
    for agent in agents:
        profile = agent.profile
        is_connected = agent.actor.node == node.id or (
            node.peers.find_key(agent.actor.node) in node.replication.peer_manager.sessions
        )
        if agent.live and is_connected and not (profile.instruction_timing or profile.role == WORKER_ROLE):
            arrival = _READING_TIMES[profile.activity.state] if profile.activity else "next_mail_check"
            can_wake = profile.activity and profile.activity.can_wake
            arrivals[str(agent.actor)] = "now" if arrival == "next_prompt" and can_wake else arrival
    return arrivals


def _is_busy(node: Node, agent: AgentInfo) -> bool:
    """A hub's step has no lease, so the announced status counts too."""
    return agent.profile.status == "working" or any(
        lease.holder == agent.actor for lease in node.tasks.leases.list_active()
    )
