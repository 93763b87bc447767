"""The conversation before a goal: the planner asks clarifying questions, then proposes a plan."""

from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from covey.hub import events
from covey.hub.conversions import to_credits
from covey.hub.errors import ApiError
from covey.hub.modes import base, schemas, steps
from covey.hub.modes.base import Effect, Goal
from covey.hubclient.prompts import format_blockquote, format_value
from covey.hubclient.runs import PlanPart, Turn

MAX_TURNS = 100


class UserMessage(Struct, frozen=True):
    """Command: the user sent a message."""

    message: str
    edited_plan: list[PlanPart] = []


class Confirmed(Struct, frozen=True):
    """Command: the user confirmed the plan, which started the run `task_id`."""

    task_id: str


class State(Struct, frozen=True):
    """The conversation's turns and the model cost charged so far."""

    turns: list[Turn] = []
    charged: int = 0
    planner: str | None = None
    task_id: str | None = None

    @property
    def proposed_plan(self) -> list[PlanPart]:
        """The planner's last plan."""
        return next((turn.subtasks for turn in reversed(self.turns) if turn.type == "plan"), [])

    @property
    def current_plan(self) -> list[PlanPart]:
        """The planner's last plan, with the edits that the user has sent since."""
        return next((turn.subtasks for turn in reversed(self.turns) if turn.subtasks), [])

    @property
    def is_reply_pending(self) -> bool:
        return self.turns[-1].type == "user" and self.task_id is None


def handle_event(goal: Goal, state: State, event: base.ModeEvent) -> tuple[State, Sequence[Effect]]:
    match event:
        case base.Started():
            state = State([Turn("user", goal.description)])
            return state, [base.Delegate(), _build_planner_offer(goal, state)]
        case base.Command(_, UserMessage(message, edited_plan)):
            if state.is_reply_pending:
                raise ApiError(
                    409, "reply_pending", "The planner has not replied yet.", "Wait for its reply."
                )
            if len(state.turns) >= MAX_TURNS:
                raise ApiError(
                    409,
                    "conversation_full",
                    f"The conversation has reached the limit of {MAX_TURNS} turns.",
                    "Start a new conversation.",
                )
            state = replace(state, turns=[*state.turns, Turn("user", message, subtasks=edited_plan)])
            return state, [_build_planner_offer(goal, state)]
        case base.Command(_, Confirmed(task_id)):
            return replace(state, task_id=task_id), [base.Close()]
        case base.Completed(_, [work], result):
            plan = steps.parse_plan(result) if result["type"] == "plan" else []
            title, minutes = result.get("title") or goal.title, result.get("estimated_minutes")
            turn = Turn(result["type"], result["content"], title, plan, minutes and int(minutes))
            return _append_reply(goal, replace(state, planner=work.node_id if plan else state.planner), turn)
        case base.Failed(_, reason):
            return _append_reply(
                goal, state, Turn("error", f"{reason or 'No planner could reply.'} Send your message again.")
            )
    return state, []


def _append_reply(goal: Goal, state: State, turn: Turn) -> tuple[State, Sequence[Effect]]:
    turn = replace(turn, credits_charged=to_credits(goal.model_cents - state.charged))
    state = replace(state, turns=[*state.turns, turn], charged=goal.model_cents)
    return state, [
        base.Notify(events.ChatReplied(goal.task_id, turn.type)),
        base.NotifyOwner(events.ChatReplied(goal.task_id)),
    ]


def _build_planner_offer(goal: Goal, state: State) -> base.Offer:
    max_subtasks = goal.terms.policy.max_subtasks
    schema = schemas.make_object(
        {
            "type": schemas.make_enum("clarify", "plan"),
            "content": schemas.make_string(4000, "Your questions, or the plan in a sentence or two", 1),
        },
        title=schemas.make_string(200, "A title for the goal"),
        subtasks=schemas.make_subtasks_schema(max_subtasks, 0),
        estimated_minutes={"type": "integer", "minimum": 1, "maximum": 100_000},
    )
    return base.Offer(
        key=f"turn-{len(state.turns)}",
        role="planner",
        title="Plan a goal with its owner",
        brief="If you cannot plan the goal in this conversation without knowing more, reply with type "
        "`clarify` and your questions. Otherwise reply with type `plan` and its subtasks. Do not solve the "
        f"goal. {steps.describe_subtasks(max_subtasks)}",
        context="\n\n".join(map(_format_turn, state.turns)),
        result_schema=schema,
        thinking=True,
        announcement="swarm_plan_available",
    )


def _format_turn(turn: Turn) -> str:
    parts = [f"{part.number}. {part.title}: {format_value(part.body)}" for part in turn.subtasks]
    if turn.type != "user":
        return "The planner:\n" + format_blockquote("\n".join([turn.content, *parts]))
    text = f"The user:\n{format_blockquote(turn.content)}"
    introduction = "The user edited your plan to this. Keep their edits, unless their message says otherwise:"
    return f"{text}\n{introduction}\n{format_blockquote('\n'.join(parts))}" if parts else text


MODE = base.Mode(
    name="chat",
    is_conversation=True,
    state=State,
    step=handle_event,
    commands=(UserMessage, Confirmed),
    is_strategy=False,
    membership="none",
    min_llm_call_cents=100,
    agent_fallback="if_online",
    is_listed=False,
)
