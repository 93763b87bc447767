"""Words for when an agent receives an instruction or a message."""

from collections import Counter, defaultdict
from collections.abc import Mapping

from covey.operations.results import Arrival

_MAX_NAMES = 10
_PHRASES: dict[Arrival, str] = {
    "during_turn": "during its current turn",
    "next_turn": "in its next turn, before its task completes",
    "disconnected": "once its node is connected, unless its task has completed by then",
    "not_rerun": "only if it asks for it or declares an outcome, since it is a script or has finished",
    "next_task": "with its next task",
    "now": "now",
    "next_tool_call": "after its next tool call, or when its turn ends",
    "next_prompt": "only when its user next prompts it, since it is idle",
    "after_user_input": "once its user has responded to it, since it waits for that",
    "next_mail_check": "when it next checks its mail",
}


def format_arrivals(arrivals: Mapping[str, Arrival]) -> str:
    """Return one sentence, with a leading space, for each distinct value of `arrivals`."""
    addresses = defaultdict[Arrival, list[str]](list)
    seat_counts = Counter(address.partition("/")[2] for address in arrivals)
    for address, arrival in arrivals.items():
        seat = address.partition("/")[2]
        addresses[arrival].append(seat if seat and seat_counts[seat] == 1 else address)
    return "".join(
        f" {_format_subject(names)} gets it {_PHRASES[arrival]}." for arrival, names in addresses.items()
    )


def _format_subject(names: list[str]) -> str:
    omitted = f" and {len(names) - _MAX_NAMES:,} more" if len(names) > _MAX_NAMES else ""
    return "Each of " * (len(names) > 1) + ", ".join(names[:_MAX_NAMES]) + omitted
