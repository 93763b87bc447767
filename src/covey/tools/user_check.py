"""Tells a user's call from one that a worker's agent makes through its shell."""

from covey.errors import CoveyError
from covey.node.node import Node
from covey.tools.call_context import Caller


def is_under_worker(node: Node, pid: int) -> bool:
    """Return whether a worker started the process `pid`, even if that has unset $COVEY_WORKER."""
    worker_pids = {each.pid for each in node.agents.seats.attached.values() if each.is_worker}
    if not (worker_pids and pid):
        return False
    # Imported lazily: most nodes never need psutil.
    from covey.system.process_ancestry import is_started_by_worker

    return is_started_by_worker(pid, worker_pids)


def require_user(node: Node, caller: Caller, action: str) -> None:
    require_user_process(node, caller.pid, action, is_worker=caller.is_worker)


def require_user_process(node: Node, pid: int, action: str, *, is_worker: bool = False) -> None:
    """Raise CoveyError, naming `action`, if the process `pid` is a worker or was started by one."""
    if is_worker or is_under_worker(node, pid):
        raise CoveyError(
            f"Only a user can {action}, and this command runs under a worker.", code="user_required"
        )
