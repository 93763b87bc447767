"""Reads a task by its id or, for a hub's run or step, also by its short name."""

from covey.client.session import Session
from covey.operations.results import TaskView


def fetch_task(session: Session, task_id: str) -> TaskView:
    # This test spares a backlog task's commands the imports that only a hub's task needs.
    if not task_id.startswith(("task_", "swarm-")):
        return session.get_task(task_id)
    from covey.operations.work import GetWorkDetails

    return session.call(GetWorkDetails(task_id=task_id)).tasks[0]
