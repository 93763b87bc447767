"""Records what a finished run shows: its strategy's quality, its team's synergy and its lessons."""

import itertools

from covey.hub.assets import bundles, session_results
from covey.hub.core import matching
from covey.hub.db import counters
from covey.hub.db.tables import (
    HUB_WIDE,
    Run,
    RunOutcome,
    Synergy,
    Task,
    members,
    outcomes,
    submissions,
    synergies,
    tasks,
)
from covey.hub.db.transaction import Transaction
from covey.hub.memory import knowledge
from covey.hub.modes.registry import get_mode
from covey.hubclient.prompts import format_value

_SYNERGY_SMOOTHING = 0.3
_MAX_HISTORY_RUNS = 200
_MIN_SIMILARITY = 0.5


def learn_from_run(tx: Transaction, run: Run) -> None:
    """Record the outcome, lessons and answer of `run`. Only an accepted answer is stored."""
    if not get_mode(run).is_strategy or run.answer_id is None:
        return
    root, answer = (
        tasks.require_row(tx, run.id),
        format_value(bundles.get_asset_content(submissions.require_row(tx, run.answer_id).asset)),
    )
    record_outcome(tx, run, 1 if run.review_score is None else run.review_score / 100)
    if run.review_score is not None:
        counters.increment_counter(tx, "reviewed_runs", run.user_id)
        counters.increment_counter(tx, "run_points", run.user_id, round(run.review_score))
    scope = run.org_id or (run.user_id if run.is_private else HUB_WIDE)
    knowledge.store_learnings(tx, scope, run.id, root, run.learnt)
    knowledge.store_result(tx, run, root, answer)
    if get_mode(run).publishes_answer and (run.org_id or run.terms.origin == "node"):
        session_results.publish_session_answer(tx, run, root, answer)


def record_outcome(tx: Transaction, run: Run, quality: float) -> None:
    """Record the `quality` of `run` once. The first outcome is final, so a rejected answer counts against its
    strategy.
    """
    if not get_mode(run).is_strategy:
        return
    root, team = (
        tasks.require_row(tx, run.id),
        sorted(member.node_id for member in members.find_rows(tx, run_id=run.id)),
    )
    duration_ms = (run.ended_at or tx.now) - run.created_at
    row = RunOutcome(
        run.id,
        run.org_id,
        run.mode,
        _get_subject(root),
        root.complexity,
        len(team) or 1,
        quality,
        duration_ms,
        tx.now,
    )
    if not outcomes.insert_if_absent(tx, row):
        return
    for pair in itertools.permutations(team, 2):
        if not synergies.insert_if_absent(
            tx, Synergy(*pair, _update_moving_average(matching.INITIAL_SYNERGY, quality))
        ):
            existing = synergies.require_row(tx, *pair, lock=True)
            synergies.update_row(tx, existing, value=_update_moving_average(existing.value, quality))


def list_similar_runs(tx: Transaction, root: Task) -> list[tuple[str, float]]:
    """Return the (strategy, quality) of recent runs that resemble `root`."""
    latest = outcomes.find_rows(tx, org_id=root.org_id, order="-created_at", limit=_MAX_HISTORY_RUNS)
    similarities = matching.score_matches(_get_subject(root), [row.subject for row in latest])
    return [
        (row.strategy, row.quality)
        for row, similarity in zip(latest, similarities, strict=True)
        if similarity >= _MIN_SIMILARITY
    ]


def _get_subject(root: Task) -> str:
    return " ".join(root.signals) or root.title


def _update_moving_average(average: float, quality: float) -> float:
    return average + _SYNERGY_SMOOTHING * (quality - average)
