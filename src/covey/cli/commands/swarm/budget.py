"""Reports a run's tokens and cost while `covey swarm` follows it."""

from collections.abc import Callable

from covey.errors import CoveyError
from covey.hubclient.client import HubClient
from covey.hubclient.runs import RunView
from covey.protocol.usage import Usage

_NO_COST_WARNING = (
    "warning: an agent of this run has reported no cost, so --max-cost does not count its work."
)


async def require_budget(hub: HubClient, run_id: str) -> None:
    """Cancel the new run `run_id` if `hub` ignored its budget, as one of an earlier release does."""
    if not (await hub.run(run_id)).spending.budget:
        await hub.cancel(run_id)
        raise CoveyError(
            "The hub cannot enforce --max-cost or --max-tokens, so the goal was cancelled.",
            code="hub_too_old",
            hint="Upgrade the hub.",
        )


def report_spending(run: RunView, print_if_changed: Callable[[str, str], None]) -> bool:
    """Print the warnings and totals of `run`. Return whether it now waits for a higher limit."""
    budget, usage = run.spending.budget, run.spending.usage
    is_running, is_idle = run.status == "running", all(step.state != "claimed" for step in run.steps)
    if is_running and budget.get_state(usage) == "warning":
        print_if_changed("budget", f"warning: the run has used 80% of its limit of {budget.describe()}.")
    # A turn's cost is unreported while it runs, so only a step that has ended proves anything.
    if budget.max_cost_usd and usage.has_unreported_cost and _lacks_cost(run, usage, is_idle=is_idle):
        print_if_changed("cost", _NO_COST_WARNING + " --max-tokens does." * (usage.total_tokens is not None))
    if not is_running and (usage.total_tokens, usage.cost_usd) != (None, None):
        print_if_changed("usage", f"Used: {usage.describe()}.")
    is_paused = is_running and is_idle and run.spending.is_exhausted and not run.needs
    if is_paused:
        option = budget.get_nearest_option(usage)
        print_if_changed(
            "budget",
            f"The run has used {budget.describe_use(usage)}, and is paused with its work kept. "
            f"Raise the limit with: covey swarm --resume {run.task_id} {option}",
        )
    return is_paused


def _lacks_cost(run: RunView, usage: Usage, *, is_idle: bool) -> bool:
    has_ended_step = any(step.state == "completed" and step.holder != "hub" for step in run.steps)
    return has_ended_step and (usage.cost_usd is None or is_idle)
