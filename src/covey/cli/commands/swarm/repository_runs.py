"""What `covey swarm` does in addition for a repository run. For any other run, each method does nothing."""

import contextlib
import os
import time
from collections.abc import Callable, Coroutine
from typing import Any

from covey.cli.commands.service.environment import select_environment
from covey.cli.commands.swarm.owner_clone import OwnerClone, open_owner_clone
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.git.checkout import find_checkout
from covey.hubclient.client import HubClient
from covey.hubclient.runs import NewGoal, RunView
from covey.hubclient.tasks import is_task_id
from covey.merge_queue.report import MergeReport
from covey.project.pending_runs import Delivery, PendingRun
from covey.project.project import find_config_file
from covey.protocol.repository_runs import get_run_name

CallHub = Callable[[Callable[[], Coroutine[Any, Any, None]]], None]

_CLONE_POLL_SECONDS = 2


class RepositoryRuns:
    """Opens the working directory's repository at its first use."""

    def __init__(self, print_status: Callable[[str], None], *, should_merge: bool) -> None:
        self._print_status = print_status
        self.should_merge = should_merge
        self._cleanup = contextlib.ExitStack()
        self._clone: OwnerClone | None = None
        self._pending_run: PendingRun | None = None
        self._next_poll_at = 0.0
        self._has_warned = False

    def prepare_goal(self, goal: NewGoal, hub: HubClient, call_hub: CallHub) -> None:
        """Make `goal` a repository run if the working directory is in an initialised repository."""
        if clone := self._open_clone():
            repository = clone.describe_base(will_merge=self.should_merge)
            call_hub(lambda: clone.attach_base(hub, goal, repository))
            self._next_poll_at = time.monotonic() + _CLONE_POLL_SECONDS
        elif self.should_merge:
            hint = "Run `covey init` in its checkout."
            raise CoveyError("--merge needs an initialised repository.", code="missing_check", hint=hint)
        elif find_checkout(os.getcwd()):
            self._print_status("No agent sees this repository. After `covey init`, a goal works on its code.")

    def exchange_commits(self, run: RunView, hub: HubClient, call_hub: CallHub) -> None:
        """Send the base to new workers while `run` is running, and receive its answer afterwards."""
        if (clone := self._find_clone(run)) is None:
            return
        self._track_run(run, clone)
        if run.status != "running":
            call_hub(lambda: clone.receive_answer(hub, run))
        elif time.monotonic() >= self._next_poll_at:
            call_hub(lambda: clone.send_base(hub, run))
            self._next_poll_at = time.monotonic() + _CLONE_POLL_SECONDS

    def import_run(self, run: RunView, hub: HubClient, call_hub: CallHub) -> None:
        """Receive the answer of the accepted `run`, and add its task. It requires `should_merge`."""
        if clone := self._find_clone(run):
            call_hub(lambda: clone.receive_answer(hub, run))
            clone.record_run(run, will_merge=True)

    def finish_run(self, run: RunView) -> MergeReport | None:
        if not (clone := self._find_clone(run) if run.status == "settled" else None):
            return None
        try:
            report = clone.finish_run(run, should_merge=self.should_merge)
        except CoveyError:
            # The user has been told, so the node must not merge it later.
            self._discard_delivery()
            raise
        self._discard_delivery()
        return report

    def report_merge(self, run: RunView, report: MergeReport | None) -> int:
        """Print what the merge queue did with `run`, and return the exit status."""
        if report is None:
            return 0
        if (unmerged := report.unmerged.get(get_run_name(run.task_id))) is None:
            self._print_status(f"Merged into {report.target}, now at {report.head[:12]}.")
            return 0
        self._print_status(f"Not merged: {unmerged.reason}.\n{report.target_failure}".rstrip())
        if unmerged.fix_task_id:
            self._print_status("`covey work --merge` runs the fix task and merges it.")
        return 3 if unmerged.state == "needs_approval" else 1

    def close(self) -> None:
        self._cleanup.close()

    def _track_run(self, run: RunView, clone: OwnerClone) -> None:
        """Have the node deliver `run` to `clone` if this command exits first. An earlier --merge holds."""
        if self._pending_run:
            self._pending_run.try_lock()
            return
        if not is_task_id(run.task_id) or "-" in run.task_id:
            raise CoveyError(f"The hub returned the invalid run id {run.task_id!r}.", code="invalid_reply")
        pending_run = PendingRun(StateDirectory.from_environment(), run.task_id)
        if (earlier := pending_run.read_delivery()) and earlier.directory != clone.directory:
            return
        self._pending_run = pending_run
        self._cleanup.callback(pending_run.release_lock)
        pending_run.try_lock()
        if earlier and earlier.should_merge:
            self.should_merge = True
        elif run.status in ("running", "awaiting_acceptance") and (self.should_merge or not earlier):
            environment = select_environment(os.environ, ())[0] if self.should_merge else {}
            # Covey's own settings may be secrets.
            environment = {
                name: value for name, value in environment.items() if not name.startswith(("COVEY_", "P2PA_"))
            }
            pending_run.write_delivery(Delivery(clone.directory, self.should_merge, environment))

    def _discard_delivery(self) -> None:
        if self._pending_run:
            self._pending_run.discard_delivery()

    def _open_clone(self) -> OwnerClone | None:
        if self._clone is None and find_config_file(os.getcwd()):
            self._clone = self._cleanup.enter_context(open_owner_clone(self._print_status))
        return self._clone

    def _find_clone(self, run: RunView) -> OwnerClone | None:
        if run.repository and (clone := self._open_clone()) and clone.is_clone_of(run):
            return clone
        if self.should_merge:
            raise CoveyError(
                f"{run.task_id} is not a run on this repository, so there is nothing to merge.",
                code="wrong_repository",
            )
        if run.repository and not self._has_warned:
            self._print_status(
                "It is a repository run. Resume it in an initialised clone to get its commits."
            )
            self._has_warned = True
        return None
