"""The sealed mode: one subtask per partition of the blobs, and one payment per triggered execution."""

from collections.abc import Sequence
from fractions import Fraction

from msgspec import Struct
from msgspec.structs import replace

from covey.hub.conversions import MINUTE
from covey.hub.modes.base import (
    Answer,
    Command,
    Completed,
    Delegate,
    Effect,
    Failed,
    Goal,
    Mode,
    ModeEvent,
    Offer,
    SetPhase,
    SetTimer,
    Share,
    Started,
    TimerFired,
    Withdraw,
    WorkResult,
)
from covey.hubclient.sealed import SEALED_ROLE

_GRACE_PERIOD_MS = MINUTE
_PROMPT_TEMPLATE = """\
Trigger a sealed tool on {count} encrypted blobs. You will see neither the data nor the results.
POST this task's id as `task_id` to /a2a/privacy/subtask/execute until the reply says `finished`, or each \
blob to /a2a/privacy/tool/execute. Then complete this task with any result.

[PRIVACY_PARAMS]
tool_id: {tool_id}
blob_ids: {blob_ids}
[/PRIVACY_PARAMS]"""


class BlobsPartitioned(Struct, frozen=True):
    """The manifest's blobs have been partitioned into subtasks."""

    tool_id: str
    parts: dict[str, list[str]]
    """The blob ids of each subtask, by task key."""


class SubtaskExecuted(Struct, frozen=True):
    """Every blob of the subtask `key` has a result."""

    key: str
    is_claimed: bool


class PublisherTriggered(Struct, frozen=True):
    """The publisher triggered all remaining blobs, so the open subtasks in `keys` need no worker."""

    keys: list[str]


class ResultsIndexed(Struct, frozen=True):
    """Every blob of the job has a result."""

    index: WorkResult
    total: int
    triggered: dict[str, int]
    """The number of executions that each worker triggered, by node id."""


class State(Struct, frozen=True):
    """Persisted state of a sealed run.

    `unrun` lists the subtasks that still lack results. `shirkers` lists the nodes that completed a subtask
    before its blobs had results.
    """

    unrun: list[str] = []
    offered: list[str] = []
    shirkers: list[str] = []
    indexed: ResultsIndexed | None = None


def handle_event(goal: Goal, state: State, event: ModeEvent) -> tuple[State, Sequence[Effect]]:
    match event:
        case Started():
            return state, [Delegate(), SetPhase("uploading")]
        case Command(_, BlobsPartitioned(tool_id, parts)):
            return State(list(parts), list(parts)), [
                SetPhase("executing"),
                *_build_offers(goal, tool_id, parts),
            ]
        case Command(_, SubtaskExecuted(key, is_claimed)):
            state = replace(state, unrun=[other for other in state.unrun if other != key])
            return (state, []) if is_claimed else (_remove_offers(state, key), [Withdraw(key)])
        case Command(_, PublisherTriggered(keys)):
            return _remove_offers(state, *keys), [Withdraw(key) for key in keys]
        case Completed(key, work) if key in state.unrun:
            excluded_node_ids = [*state.shirkers, work[0].node_id]
            return replace(state, shirkers=excluded_node_ids), [Offer(key=key, excluded=excluded_node_ids)]
        case Completed(key) | Failed(key):
            state = _remove_offers(state, key)
            return state, [] if state.offered else _build_answer(goal, state)
        case Command(_, ResultsIndexed() as indexed):
            state = replace(state, indexed=indexed)
            # The results are already readable. Give workers a grace period to complete their claimed
            # subtasks.
            return state, [SetTimer("grace", _GRACE_PERIOD_MS)] if state.offered else _build_answer(
                goal, state
            )
        case TimerFired():
            return state, _build_answer(goal, state)
    return state, []


def _remove_offers(state: State, *keys: str) -> State:
    return replace(state, offered=[key for key in state.offered if key not in keys])


def _build_offers(goal: Goal, tool_id: str, parts: dict[str, list[str]]) -> list[Offer]:
    total, worker_fraction = sum(map(len, parts.values())), 1 - goal.terms.fee_percent / 100
    return [
        Offer(
            key=key,
            role=SEALED_ROLE,
            title=f"Trigger a sealed tool, part {number} of {len(parts)}",
            brief=_PROMPT_TEMPLATE.format(count=len(blob_ids), tool_id=tool_id, blob_ids=",".join(blob_ids)),
            weight=round(worker_fraction * len(blob_ids) / total, 9),
            announcement="privacy_task_ready",
        )
        for number, (key, blob_ids) in enumerate(parts.items(), 1)
    ]


def _build_answer(goal: Goal, state: State) -> list[Effect]:
    if (indexed := state.indexed) is None:
        return []
    fraction_per_blob = Fraction(100 - goal.terms.fee_percent, 100 * indexed.total)
    shares = [
        Share(SEALED_ROLE, node_id, fraction_per_blob * count) for node_id, count in indexed.triggered.items()
    ]
    shares.append(Share("platform_fee", None, 1 - sum((share.part for share in shares), Fraction())))
    return [Answer(indexed.index, shares, needs_acceptance=False)]


MODE = Mode(
    name="sealed",
    state=State,
    step=handle_event,
    commands=(BlobsPartitioned, PublisherTriggered, SubtaskExecuted, ResultsIndexed),
    is_strategy=False,
)
