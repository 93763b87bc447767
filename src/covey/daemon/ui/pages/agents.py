"""The agents of each machine, with what each does or waits for."""

from covey.daemon.ui.page_context import PageContext
from covey.daemon.ui.routing import Page, register_page, use_template
from covey.operations.admin import GetStatus
from covey.operations.work import AgentSummary, ListTeam, MachineSummary


@register_page("/agents")
async def show_agents(context: PageContext) -> Page:
    team = await context.call(ListTeam())
    machines = [
        (machine, [agent for agent in team.agents if _runs_on(agent, machine)]) for machine in team.machines
    ]
    return use_template("agents", machines=machines, problems=(await context.call(GetStatus())).problems)


def _runs_on(agent: AgentSummary, machine: MachineSummary) -> bool:
    """Two machines can have one name, so an agent that has an address is matched by that."""
    node_id = agent.address.partition("/")[0]
    return node_id == machine.node_id and (bool(node_id) or agent.machine == machine.name)
