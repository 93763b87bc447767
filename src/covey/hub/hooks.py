"""Runtime hooks: a chain of interceptors around each write that a node makes."""

import contextlib
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from importlib.metadata import entry_points
from typing import Any

import msgspec

from covey.errors import CoveyError
from covey.hub.errors import ApiError
from covey.hubclient.accounts import Policy

ENTRY_POINT_GROUP = "covey.hub.hooks"

log = logging.getLogger("covey.hub.hooks")
audit_log = logging.getLogger("covey.hub.audit")

_AUDIT_FORMAT = "tool=%s node=%s user=%s outcome=%s%s"
_batch_counts: ContextVar[Counter[tuple[str, ...]] | None] = ContextVar("tally", default=None)
_pending_records: ContextVar[list[tuple[str, ...]]] = ContextVar("held")


class ToolCall(msgspec.Struct):
    """A node's write request, as passed to hooks."""

    tool: str
    node_id: str
    user_id: str
    policy: Policy
    input: dict[str, Any]


class BlockableTools(msgspec.Struct, frozen=True):
    """The service that lists the values which `ToolCall.tool` can have."""

    names: list[str]


class Blocked(Exception):
    """Raised by a hook to stop a call. The caller is shown the message."""


class Hook:
    """Both methods run inside the call's transaction, on one of several threads, so keep them quick."""

    def before_tool_call(self, call: ToolCall) -> None:
        """Change `call.input`, or raise Blocked."""

    def after_tool_call(self, call: ToolCall, output: Any) -> Any:
        """Return the reply, changed or not."""
        return output


class BlockedToolsHook(Hook):
    """Enforces the policy's blockedTools list."""

    def before_tool_call(self, call: ToolCall) -> None:
        if call.tool in call.policy.blocked_tools:
            raise Blocked(f"The swarm policy lists {call.tool} in blockedTools.")


def load_hooks() -> list[Hook]:
    """Return the built-in hook, then those installed as entry points, sorted by name."""
    chain: list[Hook] = [BlockedToolsHook()]
    for entry in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda entry: entry.name):
        try:
            chain.append(entry.load()())
        except Exception as error:
            raise CoveyError(
                f"The hub hook {entry.name!r} did not load: {error}. Fix or uninstall it."
            ) from error
    return chain


def run_with_hooks(chain: Sequence[Hook], call: ToolCall, handler: Callable[[dict[str, Any]], Any]) -> Any:
    """Run `handler` between the hooks of `chain`. The audit log omits the input, which may hold secrets."""
    outcome = "error"
    try:
        for hook in chain:
            _call_hook(hook.before_tool_call, call)
        output = handler(call.input)
        for hook in chain:
            if type(hook).after_tool_call is not Hook.after_tool_call:
                output = _call_hook(hook.after_tool_call, call, msgspec.to_builtins(output))
        outcome = "ok"
        return output
    except ApiError as api_error:
        outcome = api_error.code
        raise
    finally:
        record = call.tool, call.node_id, call.user_id, outcome
        if (counts := _batch_counts.get()) is None:
            _pending_records.get().append((*record, ""))
        else:
            counts[record] += 1


@contextlib.contextmanager
def aggregate_audit_records() -> Iterator[None]:
    """Log identical calls in a batch as one record with a count."""
    counts: Counter[tuple[str, ...]] = Counter()
    try:
        with _batch_counts.set(counts):
            yield
    finally:
        _pending_records.get().extend((*record, f" count={count}") for record, count in counts.items())


@contextlib.contextmanager
def defer_audit_records() -> Iterator[None]:
    """Buffer audit records until the transaction ends, so that a call is logged as `ok` only after commit."""
    records: list[tuple[str, ...]] = []
    success_outcome = "uncommitted"
    try:
        with _pending_records.set(records):
            yield
        success_outcome = "ok"
    finally:
        for *names, outcome, count in records:
            audit_log.info(_AUDIT_FORMAT, *names, success_outcome if outcome == "ok" else outcome, count)


def _call_hook(method: Callable[..., Any], *arguments: object) -> Any:
    try:
        return method(*arguments)
    except Blocked as blocked:
        error_message = str(blocked)
    except Exception:
        log.exception("The hook %s crashed", method.__qualname__)
        error_message = "One of the hub's hooks failed, so the call was stopped."
    raise ApiError(403, "tool_blocked", error_message, "Ask your organisation's admin or the hub's operator.")
