"""`covey notify`."""

import click

from covey.cli.output import print_line
from covey.client.rpc import RpcClient
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations.notifications import SendTestNotification


@click.group("notify")
def notify_group() -> None:
    """Test the notifications that the settings notify_desktop and notify_url select."""


@notify_group.command("test")
def send_test_notification() -> int:
    """Have the node send a notification to each target. Exits 1 if one fails."""
    with RpcClient(StateDirectory.from_environment()) as client:
        results = client.call(SendTestNotification())
    if not results:
        raise CoveyError(
            "Notifications are off.",
            code="no_notification_target",
            hint="Run `covey config set notify_desktop true`, or set notify_url.",
        )
    for result in results:
        print_line(f"{result.name}: {f'failed. {result.error_message}' if result.error_message else 'sent'}")
    return int(any(result.error_message for result in results))
