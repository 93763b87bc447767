"""Reports each notification target whose latest delivery failed. It sends nothing."""

from collections.abc import Iterator

from covey.cli.commands.doctor.models import Finding
from covey.config.node_settings import NodeSettings
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.notifications.apprise_client import create_client
from covey.notifications.ledger import TargetLedger
from covey.notifications.targets import list_targets

_TEST_HINT = "`covey notify test` tries it again."


def check_notifications(state_directory: StateDirectory, settings: NodeSettings) -> Iterator[Finding]:
    for target in list_targets(settings):
        error_message = TargetLedger(state_directory, target).read_state().error_message
        failure = f"The latest delivery to {target.name} failed. {error_message}"
        if not target.url:
            # A machine with no desktop is not misconfigured.
            if error_message:
                fix = "`covey config set notify_desktop false` turns them off."
                yield Finding("note", "notifications", failure, (_TEST_HINT, fix))
            continue
        try:
            create_client(target)
        except CoveyError as error:
            yield Finding("problem", "notifications", error.message, (error.hint,))
            continue
        if error_message:
            yield Finding("problem", "notifications", failure, (_TEST_HINT,))
        else:
            yield Finding("ok", "notifications", f"{target.name} is valid")
