"""Pure functions that compute an asset's quality score (GDI) and its eligibility for promotion."""

import math
from statistics import fmean

from msgspec import Struct

from covey.hubclient.assets import Capsule

_REPORTS_TO_REJECT = 3


class Evidence(Struct, frozen=True):
    """The usage and validation data that a Capsule's score is computed from."""

    reputation: float
    has_event: bool = False
    fetches: int = 0
    fetchers: int = 0
    runs: int = 0
    passes: int = 0
    failures: int = 0
    idle_days: float = 0


def compute_intrinsic_score(capsule: Capsule, reputation: float) -> float:
    """Return the part of the score, from 0 to 1, that does not depend on usage."""
    parts = [
        capsule.confidence,
        (capsule.success_streak or 0) / 10,
        1 - capsule.blast_radius.files * capsule.blast_radius.lines / 1000,
        len(capsule.trigger) / 5,
        len(capsule.summary) / 200,
        reputation / 100,
    ]
    return fmean(min(max(part, 0), 1) for part in parts)


def compute_gdi(capsule: Capsule, evidence: Evidence) -> float:
    """Return the quality score, from 0 to 100."""
    usage = (
        0.4 * _saturate_count(evidence.fetches, 50)
        + 0.3 * _saturate_count(evidence.fetchers, 15)
        + 0.3 * _saturate_count(evidence.runs, 20)
    )
    # Votes, reviews and reproducibility have no data source, so they count as 0.
    social = 0.30 * evidence.passes / (evidence.passes + evidence.failures or 1) + 0.10 * (
        1 if evidence.has_event else 2 / 3
    )
    freshness = math.exp(-evidence.idle_days / 90)
    return 100 * (
        0.35 * compute_intrinsic_score(capsule, evidence.reputation)
        + 0.30 * usage
        + 0.20 * social
        + 0.15 * freshness
    )


def find_promotion_blocker(capsule: Capsule, evidence: Evidence) -> str | None:
    """Return the code of the first promotion criterion that `capsule` fails, or None."""
    blockers = {
        "outcome_score_below_0.7": capsule.outcome.score < 0.7,
        "empty_blast_radius": not (capsule.blast_radius.files and capsule.blast_radius.lines),
        "confidence_below_0.5": capsule.confidence < 0.5,
        "reputation_below_30": evidence.reputation < 30,
        "intrinsic_quality_below_0.4": compute_intrinsic_score(capsule, evidence.reputation) < 0.4,
        "gdi_below_25": compute_gdi(capsule, evidence) < 25,
        "validation_failed": evidence.failures > 0 and evidence.failures >= evidence.passes,
    }
    return next((name for name, applies in blockers.items() if applies), None)


def is_refuted(evidence: Evidence) -> bool:
    return evidence.failures >= _REPORTS_TO_REJECT and evidence.failures > evidence.passes


def _saturate_count(count: int, scale: int) -> float:
    return 1 - math.exp(-count / scale)
