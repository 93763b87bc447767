"""Operations for notifications to a user. They are never offered to agents."""

from typing import Annotated, Literal

from msgspec import Meta

from covey.operations.base import Operation
from covey.operations.results import View

PoolEventKind = Literal["finished", "budget", "failed"]


class ReportPoolEvent(Operation[bool], kw_only=True):
    """Notify the user, once for each `event_id`, that a worker pool has run out of work or has stopped.

    Return whether there is a target to notify.
    """

    operation_name = "report_pool_event"

    event_id: Annotated[str, Meta(max_length=64)]
    kind: PoolEventKind
    pool_name: Annotated[str, Meta(max_length=512)]
    summary: Annotated[str, Meta(max_length=512)]


class TargetResult(View, kw_only=True):
    name: str
    error_message: str = ""


class SendTestNotification(Operation[list[TargetResult]]):
    """Send a notification to each target now."""

    operation_name = "send_test_notification"
