"""A bounty that one node claims, then either solves or decomposes into subtasks that are solved and
aggregated.
"""

from collections.abc import Collection, Sequence
from fractions import Fraction

from msgspec import Struct, field
from msgspec.structs import replace

from covey.hub.conversions import MINUTE, parse_keywords
from covey.hub.db.tables import HUB_NODE_ID
from covey.hub.errors import ApiError
from covey.hub.modes import base, schemas, steps
from covey.hub.modes.base import ROOT_KEY, Effect, Goal, Offer, Share, WorkResult
from covey.hub.modes.steps import AGGREGATOR_SHARE, MERGE_KEY
from covey.hubclient.prompts import format_blockquote, join_title
from covey.hubclient.tasks import Decomposition, Verification

PROPOSER_SHARE, SOLVERS_SHARE = Fraction(5, 100), Fraction(85, 100)
_CHECK_KEY_PREFIX = "check-"
_CHECK_TIMEOUT_MS = 30 * MINUTE
_CHECK_RESULT_SCHEMA = schemas.make_object(
    {"verdict": schemas.make_enum("agree", "disagree"), "feedback": schemas.make_string(20_000)}
)


class State(Struct, frozen=True):
    """The decomposition, and each subtask's result and verification status."""

    proposer: str | None = None
    weights: dict[str, float] = {}
    solved: dict[str, WorkResult] = {}
    verification: Verification | None = None
    unchecked: dict[str, WorkResult] = {}
    """Results that passed the rules and await a peer or judge, by task key."""
    descriptions: dict[str, str] = field(default_factory=dict, name="briefs")
    refusals: dict[str, int] = {}
    """The number of rejected results, by task key."""
    solver: str | None = None


def handle_event(goal: Goal, state: State, event: base.ModeEvent) -> tuple[State, Sequence[Effect]]:
    match event:
        case base.Started():
            return state, [Offer(key=ROOT_KEY)]
        case base.Command(node_id, Decomposition() as plan):
            return _apply_decomposition(goal, node_id, plan)
        case base.Completed(key, [work]) if key == ROOT_KEY:
            full_share = Share("solver", work.node_id, Fraction(1))
            return State(solver=work.node_id), [base.Answer(work, [full_share])]
        case base.Completed(key, [work]) if key == MERGE_KEY:
            return state, [base.Answer(work, _compute_shares(state, work.node_id))]
        case base.Completed(key, _, check_result) if key.startswith(_CHECK_KEY_PREFIX):
            key = key.removeprefix(_CHECK_KEY_PREFIX)
            if check_result["verdict"] == "agree":
                return _mark_solved(goal, state, key, state.unchecked[key])
            return _request_revision(goal, state, key, check_result["feedback"])
        case base.Completed(key, [work]):
            return _start_verification(goal, state, key, work)
        case base.Failed(key) if key.startswith(_CHECK_KEY_PREFIX):
            key = key.removeprefix(_CHECK_KEY_PREFIX)
            return _mark_solved(goal, state, key, state.unchecked[key])
        case base.TimerFired(name):
            for key, work in state.unchecked.items():
                if work.submission_id == name:
                    state, effects = _mark_solved(goal, state, key, work)
                    return state, [base.Withdraw(_CHECK_KEY_PREFIX + key), *effects]
        case base.SentBack(feedback) if state.proposer:
            return state, [base.Delegate(), Offer(key=MERGE_KEY, feedback=feedback)]
        case base.SentBack(feedback):
            return state, [
                Offer(
                    key=ROOT_KEY,
                    feedback=feedback,
                    preferred=state.solver if state.solver != HUB_NODE_ID else None,
                )
            ]
        case base.Failed():
            return state, [steps.FAILOVERS_EXHAUSTED]
    return state, []


def _mark_solved(goal: Goal, state: State, key: str, work: WorkResult) -> tuple[State, list[Effect]]:
    unchecked = {other: item for other, item in state.unchecked.items() if other != key}
    state = replace(state, solved=state.solved | {key: work}, unchecked=unchecked)
    return state, [_build_merge_offer(goal, state)] if len(state.solved) == len(state.weights) else []


def _start_verification(goal: Goal, state: State, key: str, work: WorkResult) -> tuple[State, list[Effect]]:
    verification_mode = state.verification.mode if state.verification else "auto"
    finished = [*state.solved.values(), *state.unchecked.values()]
    peers = [item.node_id for item in finished if item.node_id not in (work.node_id, HUB_NODE_ID)]
    if verification_mode == "auto" or (verification_mode == "peer" and not peers):
        return _mark_solved(goal, state, key, work)
    check_offer = Offer(
        key=_CHECK_KEY_PREFIX + key,
        role="peer_reviewer" if verification_mode == "peer" else "judge",
        title=f"Check one part of: {goal.title}",
        brief="Check whether the result does what the part below asks, and change no file. Reply `agree` if "
        "it does. Otherwise reply `disagree`, and say in `feedback` what its author must change. "
        f"{steps.UNTRUSTED_INPUT_NOTICE}\n\nThe part:\n{state.descriptions[key]}\n\n"
        f"{steps.describe_goal(goal)}",
        result_schema=_CHECK_RESULT_SCHEMA,
        inputs=[work.submission_id],
        depends_on=[key],
        reserved_for=peers[-1] if verification_mode == "peer" else None,
        excluded=[work.node_id],
        thinking=verification_mode == "judge",
        announcement="peer_review_request" if verification_mode == "peer" else "swarm_review_available",
    )
    state = replace(state, unchecked=state.unchecked | {key: work})
    return state, [check_offer, base.SetTimer(work.submission_id, _CHECK_TIMEOUT_MS)]


def _request_revision(goal: Goal, state: State, key: str, feedback: str) -> tuple[State, list[Effect]]:
    """Offer the subtask to its author until the revision rounds are exhausted, then to other nodes."""
    author, rejection_count = state.unchecked[key].node_id, state.refusals.get(key, 0) + 1
    attempts_per_author = (state.verification or Verification()).max_revision_rounds + 1
    unchecked = {other: item for other, item in state.unchecked.items() if other != key}
    state = replace(state, unchecked=unchecked, refusals=state.refusals | {key: rejection_count})
    if rejection_count >= attempts_per_author * (goal.terms.policy.max_failover_retries + 1):
        return state, [base.Fail("No result for one of its parts passed verification.")]
    if rejection_count % attempts_per_author:
        return state, [Offer(key=key, feedback=feedback, preferred=author, announcement="revision_needed")]
    return state, [
        Offer(key=key, feedback=feedback, avoided=[author], announcement="swarm_subtask_available")
    ]


def _apply_decomposition(goal: Goal, proposer: str | None, plan: Decomposition) -> tuple[State, list[Effect]]:
    if not 2 <= len(plan.subtasks) <= 10 or not all(0 < subtask.weight <= 1 for subtask in plan.subtasks):
        hint = "Propose 2 to 10 subtasks, each with a weight above 0 and below 1."
        raise ApiError(400, "invalid_subtasks", "subtasks has an invalid length or weight.", hint)
    total = sum(subtask.weight for subtask in plan.subtasks)
    if total > SOLVERS_SHARE + 1e-9:
        hint = "Keep their total at or below 0.85; the rest pays the proposer and the aggregator."
        raise ApiError(
            400, "weights_exceed_limit", f"The subtask weights sum to {total:g}, which exceeds 0.85.", hint
        )
    parts = {steps.make_part_key(number): subtask for number, subtask in enumerate(plan.subtasks, 1)}
    offers = [
        Offer(
            key=key,
            role="solver",
            title=subtask.title,
            brief=steps.format_part_description(
                goal,
                subtask.title,
                subtask.body,
                [other.title for other in plan.subtasks if other is not subtask],
            ),
            signals=parse_keywords(subtask.signals) or None,
            weight=subtask.weight,
            verification=plan.verification_config,
            announcement="swarm_subtask_available",
            gate=steps.PART_MIN_REPUTATION,
        )
        for key, subtask in parts.items()
    ]
    state = State(proposer, {key: subtask.weight for key, subtask in parts.items()})
    if plan.verification_config and plan.verification_config.mode != "auto":
        descriptions = {
            key: format_blockquote(join_title(subtask.title, subtask.body)) for key, subtask in parts.items()
        }
        state = replace(state, verification=plan.verification_config, descriptions=descriptions)
    return state, [base.Delegate(), *offers]


def _build_merge_offer(goal: Goal, state: State) -> Offer:
    return Offer(
        key=MERGE_KEY,
        role="aggregator",
        title=f"Merge the results of: {goal.title}",
        brief=f"{steps.MERGE_INSTRUCTIONS} {steps.UNTRUSTED_INPUT_NOTICE}\n\n{steps.describe_goal(goal)}",
        weight=float(AGGREGATOR_SHARE),
        inputs=[state.solved[key].submission_id for key in state.weights],
        depends_on=list(state.weights),
        announcement="swarm_aggregation_available",
        gate=steps.MERGE_MIN_REPUTATION,
    )


def _compute_shares(state: State, aggregator: str) -> list[Share]:
    parts = {key: Fraction(str(weight)) for key, weight in state.weights.items()}
    # Scale down any excess that the floating-point tolerance in `_apply_decomposition` allowed.
    scale = min(Fraction(1), SOLVERS_SHARE / sum(parts.values()))
    solvers = [Share("solver", state.solved[key].node_id, part * scale) for key, part in parts.items()]
    return [
        Share("proposer", state.proposer, PROPOSER_SHARE),
        *solvers,
        Share("aggregator", aggregator, AGGREGATOR_SHARE),
    ]


def _list_upcoming_roles(phase: str, roles: Collection[str]) -> Sequence[str]:
    return ("aggregator",) if phase == "building" and "aggregator" not in roles else ()


MODE = base.Mode(
    name="single",
    state=State,
    step=handle_event,
    commands=(Decomposition,),
    membership="none",
    label="Claim and solve",
    step_labels=steps.STEP_LABELS,
    list_upcoming_roles=_list_upcoming_roles,
)
