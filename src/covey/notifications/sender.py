"""The process that delivers one batch to one target: `python -m covey.notifications.sender`.

The node runs it so that it loads no notification library, and waits for no target. This process records the
delivery, so a node that stops meanwhile neither loses nor repeats it.
"""

import os
import sys

import msgspec

from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.notifications.ledger import TargetLedger
from covey.notifications.message import Notice, format_message
from covey.notifications.targets import Target


class Batch(msgspec.Struct):
    """The sender's standard input. `notices` has all current ones, including those already sent."""

    state_path: str
    target: Target
    notices: list[Notice]


def deliver_batch(batch: Batch) -> None:
    """Send the notices that the target has not received, and record the result."""
    from filelock import FileLock

    ledger = TargetLedger(StateDirectory(batch.state_path), batch.target)
    ledger.lock_path.parent.mkdir(mode=0o700, exist_ok=True)
    with FileLock(ledger.lock_path):
        state = ledger.read_state()
        try:
            if notices := state.select_unsent(batch.notices):
                _send_message(batch.target, *format_message(notices))
            state.mark_sent(batch.notices)
        except CoveyError as error:
            state.error_message = str(error)
        # A library's message may quote the URL.
        except Exception as error:
            state.error_message = f"Sending raised {type(error).__name__}."
        ledger.write_state(state)


def _send_message(target: Target, title: str, body: str) -> None:
    if target.url:
        from covey.notifications.apprise_client import send_message

        send_message(target, title, body)
    else:
        from covey.system.desktop_notifications import show_notification

        show_notification(title, body)


if __name__ == "__main__":
    deliver_batch(msgspec.json.decode(sys.stdin.buffer.read(), type=Batch))
    # After a timeout, a normal exit would wait for Apprise's thread.
    os._exit(0)
