"""The hints that a `covey` command receives instead of those that name MCP tools."""

from covey.errors import CoveyError


def get_command_hint(error: CoveyError) -> str:
    """Return the remedy for `error` in terms of commands. A hint that names no tool is unchanged."""
    if not error.hint or error.details.get("suggestion"):
        return error.hint
    match error.code, error.details:
        case "task_exists", {"status": "open"}:
            return "Use `covey task edit` to change it, or choose another --id."
        case "task_exists", {"task_id": task_id}:
            return f"Use `covey task retry {task_id}` to redo it, or choose another --id."
        case "task_closed", {"task_id": task_id}:
            return f"To redo it, use `covey task retry {task_id}`."
    return _HINTS_BY_CODE.get(error.code, error.hint)


_HINTS_BY_CODE = {
    "agent_not_found": "`covey agents` shows the addresses.",
    "key_not_found": "`covey get` with no key lists what does.",
    "key_reserved": "Choose another key.",
    "peer_not_paired": "Pair the two with `covey pair`; until then use `covey set` or `covey task add`.",
    "task_assigned": "`covey task edit --for` moves it.",
    "task_blocked": "Finish those first, or drop them with `covey task edit --after`.",
    "task_not_found": "`covey task list` shows the ids.",
    "task_paused": "`covey task edit --resume` resumes it.",
}
