"""The tools that announce an agent and list the team."""

import os
from collections.abc import Iterator

from msgspec import UNSET
from msgspec.structs import replace

from covey.errors import CoveyError
from covey.node.agents.registry import AgentInfo, has_capabilities
from covey.node.node import Node
from covey.operations import table
from covey.operations.results import Agents, AgentView, Briefing
from covey.protocol.hlc import format_iso
from covey.protocol.presence import AgentProfile
from covey.tools.briefing import build_briefing
from covey.tools.call_context import UNTRUSTED_TEXT_NOTICE, Caller, Reply
from covey.tools.pagination import fill_page, parse_offset
from covey.tools.task_router import TaskRouter


async def announce_self(
    router: TaskRouter, node: Node, caller: Caller, call: table.AnnounceSelf
) -> Reply[Briefing]:
    # Keep the previous capabilities when an agent announces only a new status.
    previous_profile = node.agents.seats.known[caller.seat].profile
    profile = AgentProfile(
        role=call.role,
        status=call.status,
        capabilities=previous_profile.capabilities
        if call.capabilities is None
        else tuple(dict.fromkeys(call.capabilities)),
        model=call.model or previous_profile.model,
        task=call.task or UNSET,
        note=call.note or UNSET,
    )
    # A worker chooses the directory of the agent that it runs.
    if call.directory and not caller.is_worker:
        caller.change_directory(_resolve_directory(caller, call.directory))
    await node.replication.peer_manager.wait_for_catch_up()
    project = await node.tasks.projects.resolve_project(caller.checkout)
    node.agents.seats.set_profile(caller.seat, profile)
    return build_briefing(node, caller, project, has_hub=router.hub is not None)


def _resolve_directory(caller: Caller, path: str) -> str:
    directory = os.path.join(caller.working_directory, os.path.expanduser(path))
    if not (os.path.isabs(directory) and os.path.isdir(directory)):
        raise CoveyError(
            f"directory={path[:200]!r} is not a directory on this machine.",
            code="invalid_argument",
            hint="Give the absolute path of your git checkout, or leave it out.",
        )
    return os.path.realpath(directory)


async def list_agents(node: Node, caller: Caller, call: table.ListAgents) -> Reply[Agents]:
    agents = [
        a
        for a in _add_leased_tasks(node, node.agents.registry.list_visible_agents())
        if not call.capability or has_capabilities(a.profile.capabilities, [call.capability])
    ]
    if call.idle_only:
        agents = [a for a in agents if a.live and a.profile.status == "idle" and a.actor != caller.actor]
    agents.sort(key=lambda agent: (agent.age if call.idle_only else not agent.live, agent.actor))
    start = parse_offset(call.cursor)
    page, next_view = fill_page(
        (_build_agent_view(node, caller, agent) for agent in agents[start:]), caller.page_bytes
    )
    result = Agents(
        agents=page,
        cursor=str(start + len(page)) if next_view else None,
        note_on_content=UNTRUSTED_TEXT_NOTICE,
    )
    return Reply(
        result,
        "" if page else "No agents match. Each agent appears here once it attaches or announces itself.",
    )


def _add_leased_tasks(node: Node, agents: list[AgentInfo]) -> Iterator[AgentInfo]:
    """Report each idle agent that holds a task as working on it, even if it has not announced that."""
    task_ids_by_holder = {
        lease.holder: lease.task_id
        for lease in node.tasks.leases.list_active()
        if lease.task_id in node.tasks.backlog.recent
    }
    for agent in agents:
        if agent.profile.status == "idle" and agent.actor in task_ids_by_holder:
            agent = replace(
                agent, profile=replace(agent.profile, status="working", task=task_ids_by_holder[agent.actor])
            )
        yield agent


def _build_agent_view(node: Node, caller: Caller, agent: AgentInfo) -> AgentView:
    profile = agent.profile
    return AgentView(
        address=str(agent.actor),
        node_id=agent.actor.node,
        role=profile.role,
        capabilities=list(profile.capabilities),
        status=profile.status,
        model=profile.model or "",
        task=profile.task or "",
        note=profile.note or "",
        at=format_iso(max(0, node.now() - agent.age)),
        age_ms=agent.age,
        live=agent.live,
        is_self=agent.actor == caller.actor,
    )
