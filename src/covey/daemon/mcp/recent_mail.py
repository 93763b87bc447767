"""Restores the messages in a result that the MCP client discards."""

import contextlib
from collections.abc import Callable

from covey.errors import CoveyError
from covey.node.node import Node
from covey.tools.call_context import Caller
from covey.tools.mail import restore_unread_messages

_MAX_RECENT_RESULTS = 16


class RecentMail:
    """The messages in one agent's latest results, by request ID.

    A client that cancels a request discards its result, even if the result was already sent.
    """

    def __init__(self, node: Node, get_caller: Callable[[], Caller]) -> None:
        self._node = node
        self._get_caller = get_caller
        self._seqs_by_request_id: dict[int | str, list[int]] = {}

    def record_result(self, request_id: int | str, seqs: list[int]) -> None:
        self._seqs_by_request_id[request_id] = seqs
        if len(self._seqs_by_request_id) > _MAX_RECENT_RESULTS:
            del self._seqs_by_request_id[next(iter(self._seqs_by_request_id))]

    def restore_cancelled(self, request_id: int | str) -> None:
        """Mark the messages in the result of `request_id` as unread, if it had any."""
        if seqs := self._seqs_by_request_id.pop(request_id, None):
            with contextlib.suppress(CoveyError):
                restore_unread_messages(self._node, self._get_caller(), seqs)
