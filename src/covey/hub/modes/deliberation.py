"""Deliberation: rounds of blind analyses, critiques and a synthesis, until the participants converge."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from covey.hub import events
from covey.hub.modes import base, schemas, steps
from covey.hub.modes.base import Effect, Goal, Offer, SetPhase, Share, WorkResult
from covey.hubclient.events import OfferEventType
from covey.hubclient.runs import Round

STANCES = ("challenge", "agree", "disagree", "build_on")
_ASSENTING_STANCES = ("agree", "build_on")
_OPINION_FIELDS = {
    "reasoning": schemas.make_string(20_000, min_length=1),
    "confidence": schemas.make_number(1),
}
_EVIDENCE_SCHEMA = schemas.make_array(schemas.make_string(2000), 20)
_POINTS_SCHEMA = schemas.make_array(schemas.make_string(500, min_length=1), 5)
_ANALYSIS_SCHEMA = schemas.make_object(
    _OPINION_FIELDS | {"conclusion": schemas.make_string(4000, min_length=1)}, evidence=_EVIDENCE_SCHEMA
)
_CRITIQUE_SCHEMA = schemas.make_object(
    _OPINION_FIELDS | {"dialog_type": schemas.make_enum(*STANCES)},
    conclusion=schemas.make_string(4000),
    evidence=_EVIDENCE_SCHEMA,
    reference_id=schemas.make_string(128, "The submission_id of the analysis that this is about"),
)
_SYNTHESIS_SCHEMA = schemas.make_merge_schema(
    consensus=_POINTS_SCHEMA,
    dissent=_POINTS_SCHEMA,
    insights=_POINTS_SCHEMA | {"description": "Only what no analysis held, and came from combining them"},
)


class Stance(Struct, frozen=True):
    """A participant's position in a critique. Also the command for a further critique from the same
    participant.
    """

    dialog_type: str
    confidence: float
    node_id: str


class State(Struct, frozen=True):
    """The current round and stage, and the summaries of completed rounds."""

    round: int = 1
    stage: int = 0
    """0 for the analyses, then the number of the critique stage."""
    waiting: list[str] = []
    completed_keys: list[str] = field(default_factory=list, name="heard")
    """The keys of this stage's completed tasks."""
    said: dict[str, WorkResult] = {}
    """This round's results, by task key."""
    stances: list[Stance] = []
    speakers: list[str] = []
    """The ids of the nodes that have submitted an analysis or a critique."""
    seats: list[str] = []
    """The preferred nodes: the authors of the latest analyses."""
    synthesis: WorkResult | None = None
    rounds: list[Round] = []


Transition = tuple[State, Sequence[Effect]]


def handle_event(goal: Goal, state: State, event: base.ModeEvent) -> Transition:
    match event:
        case base.Started():
            state, effects = _open_stage(goal, State(seats=goal.terms.team), [])
            return state, [base.Delegate(), *effects]
        case base.Completed(key, [work], result) if key == _get_synthesis_key(state):
            return _record_synthesis(goal, state, work, result)
        case base.Completed(key, [work], result):
            return _record_response(goal, state, key, work, result)
        case base.Command(_, Stance() as stance):
            return replace(state, stances=[*state.stances, stance]), []
        case base.Failed(key) if key == _get_synthesis_key(state):
            return state, [steps.FAILOVERS_EXHAUSTED]
        case base.Failed(key):
            state = replace(state, waiting=[other for other in state.waiting if other != key])
            return (state, []) if state.waiting else _close_stage(goal, state)
        case base.TimerFired(name) if name == _get_panel_key(state) and state.waiting:
            return _close_stage(goal, state)
        case base.SentBack(feedback):
            earlier_rounds = state.rounds[: state.round - 1]
            return replace(state, rounds=earlier_rounds), steps.restart_merge(
                feedback, _get_synthesis_key(state)
            )
    return state, []


def compute_convergence(stances: list[Stance]) -> float:
    """Return the confidence-weighted share of assenting `stances`. Posting more gives a participant no more
    weight.
    """
    stance_counts = Counter(stance.node_id for stance in stances)
    weights = [(stance.dialog_type, stance.confidence / stance_counts[stance.node_id]) for stance in stances]
    total = sum(weight for _, weight in weights)
    return sum(weight for kind, weight in weights if kind in _ASSENTING_STANCES) / total if total else 0


def _get_panel_key(state: State) -> str:
    return f"round-{state.round}-" + (f"critique-{state.stage}" if state.stage else "analysis")


def _get_synthesis_key(state: State) -> str:
    return f"round-{state.round}-synthesis"


def _open_stage(goal: Goal, state: State, depends_on: list[str]) -> Transition:
    announcement: OfferEventType
    if state.stage:
        instructions = (
            "Several agents have analysed the goal below. Read what they wrote, and set `dialog_type` to "
            "`agree` with where it leads, `build_on` it, `challenge` its reasoning or `disagree`. Give your "
            f"reasoning, and your confidence from 0 to 1. {steps.UNTRUSTED_INPUT_NOTICE}"
        )
        inputs, announcement = list(state.said.values()), "deliberation_challenge"
    else:
        instructions = (
            "Analyse the goal below on your own, and give your conclusion, your reasoning and your "
            "confidence from 0 to 1. No other participant sees this until all have answered."
        )
        if state.synthesis:
            instructions += f" Take account of the last round's synthesis. {steps.UNTRUSTED_INPUT_NOTICE}"
        inputs = [state.synthesis] if state.synthesis else []
        announcement = "deliberation_next_round" if state.synthesis else "deliberation_invite"
    tasks_per_participant = goal.terms.deliberation.max_rounds * (1 + goal.terms.deliberation.critiques)
    offers = [
        Offer(
            key=f"{_get_panel_key(state)}-{number}",
            role="critic" if state.stage else "analyst",
            title=f"{'Critique' if state.stage else 'Analyse'}: {goal.title}",
            brief=f"{instructions}\n\n{steps.describe_goal(goal)}",
            result_schema=_CRITIQUE_SCHEMA if state.stage else _ANALYSIS_SCHEMA,
            inputs=[work.submission_id for work in inputs],
            depends_on=depends_on,
            weight=float(steps.CONTRIBUTORS_SHARE) / len(state.seats) / tasks_per_participant,
            preferred=node_id,
            panel=_get_panel_key(state),
            announcement=announcement,
        )
        for number, node_id in enumerate(state.seats, 1)
    ]
    phase, timeout_ms = "challenging" if state.stage else base.BLIND_PHASE, goal.terms.deliberation.timeout_ms
    state = replace(state, waiting=[offer.key for offer in offers], completed_keys=[])
    return state, [SetPhase(phase), *offers, base.SetTimer(_get_panel_key(state), timeout_ms)]


def _record_response(goal: Goal, state: State, key: str, work: WorkResult, result: Any) -> Transition:
    kind = result["dialog_type"] if state.stage else "respond"
    content = {name: result[name] for name in _ANALYSIS_SCHEMA["properties"] if name in result}
    message = base.PostMessage(
        work, kind, content, state.round, result.get("reference_id") or None if state.stage else None
    )
    state = replace(
        state,
        waiting=[other for other in state.waiting if other != key],
        completed_keys=[*state.completed_keys, key],
        said=state.said | {key: work},
        stances=[*state.stances, Stance(kind, result["confidence"], work.node_id)] if state.stage else [],
        speakers=list(dict.fromkeys([*state.speakers, work.node_id])),
    )
    state, effects = (state, []) if state.waiting else _close_stage(goal, state)
    return state, [message, *effects]


def _close_stage(goal: Goal, state: State) -> Transition:
    if not state.said:
        return state, [base.Fail("No participant gave an analysis in time.")]
    withdrawals = [base.Withdraw(key) for key in state.waiting]
    if state.stage == 0:
        state = replace(state, seats=[work.node_id for work in state.said.values()])
    if state.stage < goal.terms.deliberation.critiques:
        state, effects = _open_stage(goal, replace(state, stage=state.stage + 1), state.completed_keys)
        return state, [*withdrawals, *effects]
    offer = replace(
        steps.build_merge_offer(goal, state.said),
        key=_get_synthesis_key(state),
        title=f"Synthesise: {goal.title}",
        brief="From the analyses and critiques, record what is agreed, what is disputed and what is new, and "
        f"give the best answer to the goal below. {steps.UNTRUSTED_INPUT_NOTICE}\n\n"
        f"{steps.describe_goal(goal)}",
        result_schema=_SYNTHESIS_SCHEMA,
        depends_on=state.completed_keys or list(state.said),
    )
    return replace(state, waiting=[]), [*withdrawals, SetPhase("converging"), offer]


def _record_synthesis(goal: Goal, state: State, work: WorkResult, result: Any) -> Transition:
    options, convergence = goal.terms.deliberation, compute_convergence(state.stances)
    summary = Round(
        state.round, [], [], convergence, result["consensus"], result["dissent"], result["insights"]
    )
    state = replace(state, rounds=[*state.rounds, summary], synthesis=work)
    if convergence < options.threshold - 1e-9 and state.round < options.max_rounds:
        next_state = replace(state, round=state.round + 1, stage=0, said={}, stances=[])
        return _open_stage(goal, next_state, [_get_synthesis_key(state)])
    part = steps.CONTRIBUTORS_SHARE / len(state.speakers)
    answer = steps.build_answer(
        goal, work, result, [Share("contributor", node, part) for node in state.speakers]
    )
    insights = [insight for round_summary in state.rounds for insight in round_summary.insights]
    learnt = replace(answer.learnt, lessons=list(dict.fromkeys(insights + answer.learnt.lessons)))
    notification = base.Notify(events.DeliberationCompleted(goal.task_id, convergence), state.speakers)
    return state, [notification, replace(answer, learnt=learnt)]


def build_report(state: State) -> base.ModeReport:
    current_round = [Round(state.round)] if len(state.rounds) < state.round else []
    return base.ModeReport(iteration=state.round, rounds=state.rounds + current_round)


MODE = base.Mode(
    name="deliberation",
    state=State,
    step=handle_event,
    commands=(Stance,),
    report=build_report,
    panel=base.Panel(lambda terms, _: terms.deliberation.seats, values_synergy=True),
    id_field="deliberation_id",
    has_rounds=True,
    label="Deliberation",
    step_labels={"analyst": "Position", "critic": "Critique", "aggregator": "Sum up the round"},
)
