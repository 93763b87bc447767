"""Display labels for the states of work, of agents and of what needs the user."""

from covey.operations.work import AgentState, AttentionKind, WorkItem, WorkState
from covey.web.states import StateLabel

WORK_STATES: dict[WorkState, StateLabel] = {
    "needs_input": StateLabel("review", "Needs you"),
    "failed": StateLabel("failed", "Failed"),
    "stuck": StateLabel("failed", "Stuck"),
    "running": StateLabel("working", "Running"),
    "ready": StateLabel("open", "Ready"),
    "waiting": StateLabel("waiting", "Waiting"),
    "paused": StateLabel("waiting", "Paused"),
    "unmerged": StateLabel("checked", "To merge"),
    "done": StateLabel("done", "Done"),
    "cancelled": StateLabel("stopped", "Cancelled"),
}
ATTENTION_KINDS: dict[AttentionKind, StateLabel] = {
    "permission": StateLabel("working", "Permission"),
    "question": StateLabel("review", "Question"),
    "plan": StateLabel("review", "Plan ready"),
    "acceptance": StateLabel("review", "Answer ready"),
    "approval": StateLabel("review", "Approval"),
    "budget": StateLabel("working", "Over budget"),
    "merge_failure": StateLabel("failed", "Cannot merge"),
    "failure": StateLabel("failed", "Failed"),
    "stuck": StateLabel("failed", "Stuck"),
}
AGENT_STATES: dict[AgentState, StateLabel] = {
    "waiting": StateLabel("review", "Waiting"),
    "working": StateLabel("working", "Working"),
    "idle": StateLabel("open", "Idle"),
    "offline": StateLabel("stopped", "Offline"),
}
CONTINUED = StateLabel("stopped", "Continued")
CHECK_STATES = {True: StateLabel("done", "Check passed"), False: StateLabel("failed", "Check failed")}
MACHINE_LINKS = {
    "local": "This machine",
    "connected": "Connected",
    "disconnected": "Not connected",
    "indirect": "Through another peer",
    "hub": "Through the hub",
}
PRIORITY_OPTIONS = [(priority, f"P{priority}") for priority in range(9, -1, -1)]


def get_work_state(item: WorkItem) -> StateLabel:
    is_merged = item.state == "done" and item.merge == "merged"
    return StateLabel("done", "Merged") if is_merged else WORK_STATES[item.state]


def is_open_task(item: WorkItem) -> bool:
    """Return whether `item` is a task of the backlog that can be edited."""
    return item.kind == "task" and not item.finished_at


def capitalize_note(note: str) -> str:
    """Capitalize a clause that Covey wrote. `str.capitalize` would change the paths in it."""
    return note[:1].upper() + note[1:]
