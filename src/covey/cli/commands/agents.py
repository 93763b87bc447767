"""`covey agents`."""

from typing import TYPE_CHECKING

import click

from covey.cli.context import create_completer, pass_session
from covey.cli.output import print_json, print_line
from covey.client.session import Session
from covey.operations.results import Agents, AgentView
from covey.operations.table import ListAgents

if TYPE_CHECKING:
    from covey.operations.work import AgentSummary

_MAX_WAIT_LENGTH = 300


def _list_agent_names(team: Agents) -> list[str]:
    seats = [agent.address.partition("/")[2] for agent in team.agents]
    return [
        seat if seat and seats.count(seat) == 1 else agent.address
        for seat, agent in zip(seats, team.agents, strict=True)
    ]


complete_agent = create_completer(ListAgents(), _list_agent_names)


@click.command("agents")
@click.option("--can", "capability", metavar="CAP", help="List only agents with this capability.")
@click.option("--idle", is_flag=True, help="List only agents that are online and idle.")
@pass_session
def list_agents(session: Session, capability: str | None, idle: bool, as_json: bool) -> None:
    """List the agents, with what each works on or waits for."""
    from covey.cli.attention import warn_of_hub_problem
    from covey.cli.table import print_fitted_table
    from covey.operations.work import ListTeam

    views = session.call(ListAgents(capability=capability, idle_only=idle)).agents
    team, addresses = session.call(ListTeam()), {view.address for view in views}
    warn_of_hub_problem(team.hub)
    agents = [
        agent
        for agent in team.agents
        if (agent.address in addresses if capability or idle else True)
        and (agent.state == "idle" or not idle)
    ]
    if as_json:
        summaries = {agent.address: agent for agent in agents}
        print_json(
            [_update_view(view, summaries[view.address]) for view in views if view.address in summaries]
        )
    elif agents:
        print_fitted_table([["AGENT", "ROLE", "STATUS", "CAN", "DOING"], *map(_format_agent, agents)], (3, 4))
    else:
        print_line(
            "No agents match." if capability or idle else "No agents yet. `covey connect` attaches one."
        )


def _update_view(view: AgentView, agent: AgentSummary) -> AgentView:
    if agent.state != "offline":
        view.status = "blocked" if agent.state == "waiting" else agent.state
    view.task, view.waiting_for = view.task or next(iter(agent.holds), ""), agent.waiting_for
    return view


def _format_agent(agent: AgentSummary) -> list[str]:
    activity = ", ".join(agent.holds) + f" ({agent.task_title})" * bool(agent.task_title) or agent.note
    if agent.waiting_for:
        activity = f"for {agent.waiting_for[:_MAX_WAIT_LENGTH]}" + f"; holds {', '.join(agent.holds)}" * bool(
            agent.holds
        )
    status = "away" if agent.state == "offline" else agent.state
    role = agent.role + f" ({agent.model})" * bool(agent.model)
    return [agent.name, role, status, ",".join(agent.capabilities), activity]
