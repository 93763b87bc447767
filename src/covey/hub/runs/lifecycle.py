"""The state machines of runs, tasks and assignments."""

from msgspec import Struct

from covey.hub.errors import ApiError


class StateMachine(Struct, frozen=True):
    """A transition table for one kind of record."""

    kind: str
    transitions: dict[str, tuple[set[str], str]]
    """Maps each transition to its source states and its target state."""
    error_code: str

    def can_transition(self, state: str, transition: str) -> bool:
        return state in self.transitions[transition][0]

    def get_next_state(self, state: str, transition: str) -> str:
        """Return the target of `transition`. Raise a 409 if it is not allowed from `state`."""
        if not self.can_transition(state, transition):
            message = f"Cannot {transition.replace('_', ' ')}: the {self.kind} is {state.replace('_', ' ')}."
            raise ApiError(409, self.error_code, message, "Read its current state, or claim another task.")
        return self.transitions[transition][1]


RUN_LIFECYCLE = StateMachine(
    "bounty",
    {
        "answer": ({"running"}, "awaiting_acceptance"),
        "accept": ({"awaiting_acceptance"}, "settled"),
        "send_back": ({"awaiting_acceptance"}, "running"),
        "overrule": ({"running", "awaiting_acceptance"}, "cancelled"),
        "cancel": ({"running"}, "cancelled"),
        "expire": ({"running"}, "expired"),
        "fail": ({"running"}, "failed"),
        "retry": ({"failed", "expired"}, "running"),
        "close": ({"running"}, "closed"),
    },
    "wrong_bounty_state",
)

UNFINISHED_STATES = {"new", "open", "claimed", "needs_input", "delegated"}
TASK_LIFECYCLE = StateMachine(
    "task",
    {
        "offer": ({"new", "completed", "failed", "cancelled"}, "open"),
        "claim": ({"open"}, "claimed"),
        # A shared task stays open to more workers.
        "join": ({"open"}, "open"),
        "reopen": ({"open", "claimed"}, "open"),
        "suspend": ({"claimed"}, "needs_input"),
        "resume": ({"needs_input"}, "open"),
        # Retrying a run makes its interrupted tasks new, and then offers or delegates those that had begun.
        "reset": ({"failed", "expired"}, "new"),
        "delegate": ({"new", "claimed", "completed"}, "delegated"),
        "complete": ({"open", "claimed", "delegated"}, "completed"),
        "fail": (UNFINISHED_STATES, "failed"),
        "expire": (UNFINISHED_STATES, "expired"),
        "cancel": (UNFINISHED_STATES, "cancelled"),
    },
    "task_not_open",
)
WIRE_STATUS = {"new": "claimed", "delegated": "claimed", "needs_input": "claimed", "failed": "expired"}
"""Clients treat an unknown status as `open`, so the exact state is sent as `phase` instead."""

ACTIVE_STATES = {"pending", "accepted", "in_progress"}
ASSIGNMENT_LIFECYCLE = StateMachine(
    "assignment",
    {
        "accept": ({"pending"}, "accepted"),
        "start": ({"accepted"}, "in_progress"),
        "complete": (ACTIVE_STATES, "completed"),
        "expire": (ACTIVE_STATES, "expired"),
        "fail": (ACTIVE_STATES, "failed"),
        "cancel": (ACTIVE_STATES, "cancelled"),
    },
    "assignment_not_active",
)
