"""Updates the shared memory, and notifies topic subscribers, as a run changes."""

from typing import override

from covey.hub.db.tables import Run, Task
from covey.hub.db.transaction import Transaction
from covey.hub.memory import knowledge, learning, topics
from covey.hub.runs.extensions import RunListener
from covey.hubclient.memory import Learnt


class MemoryListener(RunListener):
    """Records the outcome and lessons of each run."""

    @override
    def on_task_offered(self, tx: Transaction, task: Task) -> None:
        is_restricted = task.thinking or task.reserved_for or task.panel
        if task.attempt == 1 and task.state == "open" and not is_restricted:
            topics.announce_task(tx, task)

    @override
    def on_knowledge_extracted(self, tx: Transaction, run: Run, root: Task, learnt: Learnt) -> None:
        knowledge.store_learnings(tx, run.org_id, run.terms.source_id or run.id, root, learnt)

    @override
    def on_answer_rejected(self, tx: Transaction, run: Run) -> None:
        learning.record_outcome(tx, run, 0)

    @override
    def on_run_ended(self, tx: Transaction, run: Run) -> None:
        if run.status == "settled":
            learning.learn_from_run(tx, run)
        elif run.status == "failed":
            learning.record_outcome(tx, run, 0)
