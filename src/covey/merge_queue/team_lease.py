"""The lease with which connected machines take turns to merge one repository."""

import contextlib
import random
import threading
import time
from collections.abc import Iterator

from covey.client.session import Session
from covey.errors import CoveyError
from covey.git.command import OperationStopped
from covey.operations.table import ClaimTask
from covey.project.project import Log
from covey.system.process_runner import POLL_SECONDS, StopCondition

_LEASE_SECONDS = 30
"""How long a machine that crashes while merging delays the others."""
_RENEWAL_SECONDS = 10


@contextlib.contextmanager
def hold_team_lease(session: Session, name: str, log: Log, should_stop: StopCondition) -> Iterator[None]:
    """Wait for the lease `name`, and renew it until the context ends.

    It only saves work: machines that merge without it, as in a partition, are reconciled by a later run.
    """
    claim = ClaimTask(task_id=name, ttl_seconds=_LEASE_SECONDS, note="covey merge")
    _acquire_lease(session, claim, log, should_stop)
    is_finished = threading.Event()
    renewer = threading.Thread(target=_renew_lease, args=(session, claim, is_finished), daemon=True)
    renewer.start()
    try:
        yield
    finally:
        is_finished.set()
        renewer.join()
        with contextlib.suppress(CoveyError, OSError):
            session.release_task(name)


def _acquire_lease(session: Session, claim: ClaimTask, log: Log, should_stop: StopCondition) -> None:
    is_waiting = False
    while True:
        try:
            session.send_request(claim)
        except CoveyError as error:
            if error.code not in ("lease_held", "try_again"):
                raise
            if not is_waiting and (holder := error.details.get("holder")):
                log(f"waiting for the merge that {holder} is running")
                is_waiting = True
        else:
            return
        if should_stop():
            raise OperationStopped("The merge queue was stopped.")
        time.sleep(random.uniform(0, POLL_SECONDS))


def _renew_lease(holder: Session, claim: ClaimTask, is_finished: threading.Event) -> None:
    # A session is not thread-safe.
    with contextlib.closing(Session(holder.state_directory, holder.seat)) as session:
        while not is_finished.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(CoveyError, OSError):
                session.connect(start_node=False)
                session.send_request_once(claim)
