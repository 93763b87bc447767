"""The table of modes, by the name that a run stores."""

from typing import Any

from covey.hub.db.tables import Run
from covey.hub.modes import (
    chat,
    deliberation,
    diverge,
    extraction,
    order,
    pdri,
    pipeline,
    repository_diverge,
    repository_pdri,
    sealed,
    session,
    single,
)
from covey.hub.modes.base import Mode

MODES: dict[str, Mode[Any]] = {
    module.MODE.name: module.MODE
    for module in (single, pdri, session, pipeline, diverge, deliberation, order, sealed, chat, extraction)
}
REPOSITORY_MODES: dict[str, Mode[Any]] = {
    module.MODE.name: module.MODE for module in (repository_pdri, repository_diverge)
}
"""The state machines that replace those of `MODES` in a repository run. Other modes need no change."""


def get_mode(run: Run) -> Mode[Any]:
    return (run.terms.repository and REPOSITORY_MODES.get(run.mode)) or MODES[run.mode]


def list_strategies() -> list[Mode[Any]]:
    """Return the modes that a bounty can select."""
    return [mode for mode in MODES.values() if mode.is_strategy]
