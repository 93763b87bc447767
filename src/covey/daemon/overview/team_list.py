"""Lists the agents, with what each does or waits for, and their machines."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import get_args

from covey.daemon.overview.names import Names
from covey.node.agents.registry import AgentInfo
from covey.node.agents.seats import UNANNOUNCED_PROFILE
from covey.node.node import Node
from covey.operations.admin import PeerStatus
from covey.operations.work import (
    AgentState,
    AgentSummary,
    AttentionItem,
    AttentionKind,
    MachineSummary,
    WorkItem,
)
from covey.protocol.identity import derive_node_id
from covey.protocol.ops import Actor


def list_agents(
    node: Node, names: Names, hub_items: Iterable[WorkItem], requests: Iterable[AttentionItem]
) -> list[AgentSummary]:
    """Return every agent that has announced itself or holds something. `requests` are for permission."""
    leased_ids = defaultdict[Actor, list[str]](list)
    for lease in node.tasks.leases.list_active():
        leased_ids[lease.holder].append(lease.task_id)
    steps = defaultdict[str, list[WorkItem]](list)
    for item in hub_items:
        if item.holder and item.state in ("running", "needs_input"):
            steps[item.holder].append(item)
    requests_by_agent = {request.agent: request for request in requests}
    agents = []
    for agent in node.agents.registry.list_agents():
        summary = _build_summary(node, names, agent, leased_ids.get(agent.actor, []))
        _add_steps(summary, steps.pop(names.format_hub_name(agent.actor), []))
        _apply_activity(node, names, summary, agent)
        if agent.live and (request := requests_by_agent.get(summary.name)):
            summary.state, summary.waiting_since = "waiting", request.since
            summary.waiting_for = f"permission to {request.text}"
        if agent.live or summary.holds or summary.role:
            agents.append(summary)
    for name, items in steps.items():
        agents.append(summary := AgentSummary(name=name, machine=name.partition("/")[0], state="idle"))
        _add_steps(summary, items)
    ranks = {state: rank for rank, state in enumerate(get_args(AgentState))} | {"idle": 1}
    return sorted(agents, key=lambda each: (ranks[each.state], "/" in each.name, each.name))


def list_machines(
    node: Node, names: Names, agents: Iterable[AgentSummary], peers: Iterable[PeerStatus]
) -> list[MachineSummary]:
    own_machine = MachineSummary(
        name=names.format_machine(node.id), node_id=node.id, is_local=True, link="local", counts={}
    )
    machines = {node.id: own_machine}
    for peer in sorted(peers, key=lambda peer: peer.label):
        node_id = derive_node_id(peer.pubkey)
        machines[node_id] = MachineSummary(
            name=names.format_machine(node_id),
            node_id=node_id,
            link="connected" if peer.connected else "disconnected",
            transport=peer.transport,
            round_trip_ms=peer.round_trip_ms,
            counts={},
        )
    counts = defaultdict[str, Counter[AgentState]](Counter)
    for agent in agents:
        node_id = agent.address.partition("/")[0]
        if (key := node_id or agent.machine) not in machines:
            machines[key] = MachineSummary(
                name=agent.machine, node_id=node_id, link="indirect" if node_id else "hub", counts={}
            )
        counts[key][agent.state] += 1
    for key, machine in machines.items():
        machine.counts = dict(counts[key])
    return list(machines.values())


def _build_summary(node: Node, names: Names, agent: AgentInfo, leased_ids: list[str]) -> AgentSummary:
    actor, profile = agent.actor, agent.profile
    tasks = list(filter(None, map(node.tasks.backlog.recent.get, leased_ids)))
    summary = AgentSummary(
        name=names.format_actor(actor),
        address=str(actor),
        machine=names.format_machine(actor.node),
        role="" if profile.role == UNANNOUNCED_PROFILE.role else profile.role,
        capabilities=list(profile.capabilities),
        model=profile.model or "",
        state="working" if tasks or profile.status == "working" else "idle",
        holds=sorted(leased_ids, key=lambda task_id: task_id not in node.tasks.backlog.recent),
        task_title=tasks[0].title if tasks else "",
        note=profile.note or "",
        unread_count=node.agents.inbox.count_unread(actor.seat) if actor.node == node.id else 0,
    )
    if not agent.live:
        summary.state = "offline"
    elif profile.status == "blocked":
        summary.state = "waiting"
    elif profile.activity:
        summary.state = "idle" if profile.activity.state == "idle" else "working"
    return summary


def _apply_activity(node: Node, names: Names, summary: AgentSummary, agent: AgentInfo) -> None:
    if not (agent.live and (activity := agent.profile.activity)):
        return
    detail = node.agents.seats.wait_details.get(agent.actor.seat, "") if agent.actor.node == node.id else ""
    suffix = f": {detail}" * bool(detail)
    match activity.state:
        case "permission":
            summary.waiting_for = f"permission to use {activity.subject}{suffix}"
        case "question":
            summary.waiting_for = f"an answer from its user{suffix}"
        case "reply":
            summary.waiting_for = f"an answer from {names.format_actor(Actor.from_address(activity.subject))}"
        case "idle" if activity.ends_with_question:
            summary.waiting_for = "an answer from its user"
        case "idle" if summary.holds:
            summary.waiting_for = "its user's next prompt"
        case _:
            return
    summary.state, summary.waiting_since = "waiting", activity.since


def iter_client_prompts(node: Node, agents: Iterable[AgentSummary]) -> Iterator[AttentionItem]:
    """Yield an item for each interactive client that cannot go on until its user responds to it."""
    for summary in (each for each in agents if each.waiting_since):
        agent = node.agents.registry.get_agent(Actor.from_address(summary.address))
        if not (agent and (activity := agent.profile.activity)):
            continue
        # A conversation's closing question holds nothing up unless the agent has a task.
        if activity.state in ("permission", "question") or (activity.ends_with_question and summary.holds):
            kind: AttentionKind = "permission" if activity.state == "permission" else "question"
            yield AttentionItem(
                key=f"{kind}:{summary.address}:{activity.since}",
                kind=kind,
                task_id="",
                name=summary.name,
                title=summary.task_title or summary.name,
                text=f"Its client on {summary.machine} waits for {summary.waiting_for}",
                since=activity.since,
                actions=[],
                agent=summary.name,
            )


def _add_steps(summary: AgentSummary, steps: list[WorkItem]) -> None:
    if steps:
        summary.holds = [*(step.name for step in steps), *summary.holds]
        summary.task_title = steps[0].title
        summary.state = "working" if summary.state == "idle" else summary.state
