"""Selects a run's mode: the requested one, or the one that did best on similar runs."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from covey.hub.core import matching
from covey.hub.db.tables import Run, Task
from covey.hub.db.transaction import Transaction
from covey.hub.errors import build_validation_error
from covey.hub.modes import order, pdri, session, single
from covey.hub.modes.base import Mode
from covey.hub.modes.registry import MODES, list_strategies
from covey.hub.runs import placement
from covey.hub.runs.extensions import get_extensions
from covey.hubclient.tasks import NewBounty

MIN_SIMILAR_RUNS = 5
_INVITEE_COUNT = 4
# An optimistic prior: each strategy starts with three runs of this quality. One that does better stays
# selected, and one that does worse lets the others be tried.
_PRIOR_QUALITY, _PRIOR_RUN_COUNT = 0.85, 3


class ModeChoice(Struct, frozen=True):
    """The selected mode, the reason shown to the owner, and the initial team."""

    mode: str
    reason: str
    team: list[str] = []


def choose_mode(tx: Transaction, run: Run, root: Task, request: NewBounty) -> ModeChoice:
    """Validate the strategy options in `request`, and select the mode and team of `run`."""
    requested = _resolve_strategy(request.strategy)
    _validate_options(run, request, requested)
    if request.execution_mode:
        return ModeChoice(order.MODE.name, "It has an execution_mode.")
    root_without_requester = replace(root, excluded=[run.node_id] if run.node_id else [])
    choice = (
        ModeChoice(requested.name, "Its poster chose this mode.")
        if requested
        else _choose_from_history(tx, run, root_without_requester)
    )
    return _add_team(tx, run, root_without_requester, choice, request.solvers)


def _resolve_strategy(name: str) -> Mode[Any] | None:
    """Return the mode that `name` selects, or None for "auto". Raise a 400 if it selects none."""
    if name == "auto":
        return None
    strategies = list_strategies()
    for mode in strategies:
        if name in (mode.name, *mode.aliases):
            return mode
    raise build_validation_error(
        f"This hub has no strategy {name!r}.", f"Use one of: auto, {_join_names(strategies)}."
    )


def _validate_options(run: Run, request: NewBounty, requested: Mode[Any] | None) -> None:
    solver_modes = [mode for mode in list_strategies() if mode.panel and mode.panel.accepts_solver_count]
    if request.solvers and (requested not in solver_modes or request.execution_mode):
        raise build_validation_error(
            f"Only the strategy {_join_names(solver_modes)} accepts solvers.",
            "Choose that strategy, or remove solvers.",
        )
    if request.execution_mode == "exclusive" and not request.provider_node_id:
        raise build_validation_error(
            "execution_mode exclusive requires provider_node_id.", "Add provider_node_id."
        )
    if request.execution_mode:
        return
    if request.provider_node_id:
        raise build_validation_error(
            "provider_node_id requires execution_mode.", "Add execution_mode, or remove provider_node_id."
        )
    if run.terms.plan and requested and not requested.accepts_plan:
        planned_modes = [mode for mode in list_strategies() if mode.accepts_plan]
        raise build_validation_error(
            f"The strategy {requested.name} does not accept subtasks.",
            f"Use one of: {_join_names(planned_modes)}.",
        )


def _join_names(modes: Sequence[Mode[Any]]) -> str:
    return ", ".join(mode.name for mode in modes)


def _add_team(
    tx: Transaction, run: Run, root: Task, choice: ModeChoice, solver_count: int | None
) -> ModeChoice:
    """Return `choice` with its invitees or panel, or a single solver if too few nodes can form the panel."""
    mode, is_node_initiated = MODES[choice.mode], run.terms.origin == "node"
    if mode.membership == "open" and is_node_initiated:
        return replace(choice, team=run.terms.team)
    if mode.membership == "open":
        return replace(choice, team=placement.form_team(tx, root, _INVITEE_COUNT, matching.TEAM_WEIGHTS))
    if mode.panel is None:
        return choice
    size = mode.panel.get_size(run.terms, solver_count)
    weights = matching.TEAM_WEIGHTS if mode.panel.values_synergy else matching.PANEL_WEIGHTS
    team = placement.form_team(tx, root, size, weights, min_count=size if is_node_initiated else 2)
    if len(team) < 2:
        return ModeChoice(
            single.MODE.name, f"{mode.name} needs two agents, and {len(team)} that can take it are online."
        )
    return replace(choice, team=team)


def choose_best_strategy(history: Sequence[tuple[str, float]], options: Sequence[str]) -> ModeChoice:
    """Select from `options`, given the (strategy, quality) `history` of similar runs. Ties go to the earlier
    option.
    """
    qualities = {name: [quality for strategy, quality in history if strategy == name] for name in options}
    name = max(
        options,
        key=lambda option: (
            (sum(qualities[option]) + _PRIOR_QUALITY * _PRIOR_RUN_COUNT)
            / (len(qualities[option]) + _PRIOR_RUN_COUNT)
        ),
    )
    means = [
        f"{option} {sum(values) / len(values):.2f} over {len(values)}"
        for option, values in qualities.items()
        if values
    ]
    reason = "It looks best" if qualities[name] else "It is untried, and the others have not done well,"
    return ModeChoice(name, f"{reason} on {len(history)} similar runs. Mean quality: {', '.join(means)}.")


def _choose_from_history(tx: Transaction, run: Run, root: Task) -> ModeChoice:
    if run.terms.repository:
        return ModeChoice(pdri.MODE.name, "A change to a repository is planned and reviewed.")
    if run.terms.origin == "goal":
        default_choice = ModeChoice(
            pdri.MODE.name, "A goal is planned and reviewed until similar runs show a better way."
        )
    else:
        name = (single.MODE if root.complexity < 0.5 else session.MODE).name
        default_choice = ModeChoice(
            name, f"Its complexity is {root.complexity:.2f}, and there are few similar runs."
        )
    history = get_extensions(tx).list_similar_runs(tx, root)
    if len(history) < MIN_SIMILAR_RUNS:
        return default_choice
    strategies = list_strategies()
    options = [default_choice.mode, *(mode.name for mode in strategies if mode.accepts_plan)]
    if not (run.terms.plan or run.terms.confirm_plan):
        can_form_panel = len(placement.list_candidate_nodes(tx, root, 2)) >= 2
        options += [mode.name for mode in strategies if can_form_panel or not mode.panel]
    return choose_best_strategy(history, list(dict.fromkeys(options)))
