"""Answers an agent's permission requests: by policy, or else by waiting for a user."""

import contextlib
import time

import msgspec

from covey.errors import CoveyError
from covey.operations.supervision import PermissionState, RequestPermission
from covey.project.project import Log
from covey.protocol.canonical_json import compute_short_hash, replace_surrogates
from covey.protocol.supervision import MAX_PERMISSION_LENGTH
from covey.system.process_runner import POLL_SECONDS
from covey.worker.drivers.supervision import PermissionRequest
from covey.worker.lease import LeaseMonitor
from covey.worker.permission_policy import Scope, compute_request_digest, describe_request, is_allowed
from covey.worker.permission_store import PermissionStore
from covey.worker.pool import WorkerPool


class PermissionGate:
    """The gate of one attempt."""

    def __init__(self, pool: WorkerPool, lease: LeaseMonitor, log: Log) -> None:
        self.unanswered_question = ""
        """Set once a request has timed out. It stays open, so that a later decision resumes the task."""
        self._pool = pool
        self._lease = lease
        self._log = log
        key = pool.project.repository.key if pool.project else compute_short_hash(bytes(pool.directory))
        self._store = PermissionStore(pool.state_directory, key)

    def request_permission(self, request: PermissionRequest, scope: Scope) -> bool | None:
        """Return the decision, or None if there was none before the timeout or the attempt must stop."""
        if self._pool.options.permissions == "all" or is_allowed(request, scope):
            return True
        digest = compute_request_digest(request, scope)
        if self._store.has_request(digest):
            return True
        if self.unanswered_question:
            return None
        description = _shorten(self._pool.redactor.redact_text(describe_request(request, scope)))
        operation = RequestPermission(
            task_id=self._lease.assignment.task_id, digest=digest, description=description
        )
        state = self._wait_for_decision(operation)
        if state and state.choice is None:
            is_proxy = state.task_id not in ("", operation.task_id)
            self.unanswered_question = state.question + f" (covey task approve {state.task_id})" * is_proxy
            return None
        with contextlib.suppress(CoveyError, OSError):
            self._lease.call_node(msgspec.structs.replace(operation, close=True))
        if state is None:
            return None
        if state.choice == "always":
            self._store.add_request(digest, description)
            self._log(f"may {description} from now on. To undo that, edit {self._store.path}")
        else:
            self._log(f"{'may not' if state.choice == 'deny' else 'may'} {description}")
        return state.choice != "deny"

    def _wait_for_decision(self, operation: RequestPermission) -> PermissionState | None:
        """Return the request's last state, or None if the attempt must stop."""
        deadline = time.monotonic() + self._pool.options.approval_timeout_seconds
        state: PermissionState | None = None
        while not self._lease.should_stop():
            # The node may be restarting. A lost lease ends the loop.
            with contextlib.suppress(CoveyError, OSError):
                previous_state, state = state, self._lease.session.call(operation)
                if previous_state is None and state.choice is None:
                    self._log(
                        f"asks for permission to {operation.description}\n"
                        f"Decide with: covey task approve {state.task_id} [--always | --deny]"
                    )
            if (state and state.choice) or time.monotonic() >= deadline:
                return state or PermissionState(question=f"Permission to {operation.description}")
            self._lease.interrupted.wait(POLL_SECONDS)
        return None


def _shorten(description: str) -> str:
    description, length = replace_surrogates(description), MAX_PERMISSION_LENGTH // 2 - 50
    if len(description) <= MAX_PERMISSION_LENGTH:
        return description
    omitted_count = len(description) - 2 * length
    return f"{description[:length]}\n[{omitted_count:,} characters are not shown]\n{description[-length:]}"
