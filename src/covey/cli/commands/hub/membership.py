"""The `covey hub` commands that link this node to a hub."""

import re

import click
import msgspec

from covey.cli.commands.hub.admin import hub_group, print_sign_in_link
from covey.cli.commands.hub.database import open_hub
from covey.cli.context import read_text_argument, require_user
from covey.cli.output import print_fields, print_line, print_warning
from covey.client.rpc import RpcClient
from covey.config.kept_directories import list_kept_directories
from covey.config.peers import initialize_node
from covey.config.state_directory import StateDirectory
from covey.config.unreported import UNREPORTED_DIRECTORY
from covey.errors import CoveyError
from covey.hub_connector.membership import read_membership
from covey.operations.base import Operation
from covey.operations.hub import HubReport, JoinHub, LeaveHub, ShareHub, ShowHub
from covey.protocol.identity import Identity, get_fingerprint

__all__ = ["get_hub_credentials", "host_hub", "hub_group"]

_INVITE_DAYS = 30
_NOT_JOINED_MESSAGE = "No hub is joined. `covey up --hub` starts one, and `covey hub join` joins another's."


@hub_group.command("join")
@click.argument("target", metavar="URL|PEER")
@click.option("--token", default="", help="A join token, or a user's token. - reads it from stdin.")
@click.option("--work", is_flag=True, help="Allow this node's agents to claim the hub's tasks.")
def join_hub(target: str, token: str, work: bool) -> None:
    """Connect this node to the hub at URL, or to the one that a paired node shares.

    Run it again to enable or disable --work, or to replace the token.
    """
    require_user("manage this node's hub membership")
    report = _call_node(JoinHub(target=target, token=read_text_argument(token), work=work))
    through = f", through {report.through}" if report.through else ""
    print_line(f"Joined the hub at {report.url}{through}.")
    if not re.match(r"https:|http://(127\.0\.0\.1|localhost|\[::1\])([:/]|$)", report.url):
        print_warning(
            "This link is not encrypted. `covey hub share`, or an https:// proxy, gives one that is."
        )
    _print_work_status(report)


@hub_group.command("leave")
def leave_hub() -> None:
    """Disconnect this node, and stop the hub that `covey up --hub` started. The hub's data is kept."""
    require_user("manage this node's hub membership")
    report = _call_node(LeaveHub())
    print_line(f"Left the hub at {report.url}." if report.url else "No hub was joined.")
    if report.undelivered:
        directory = StateDirectory.from_environment().get_path(UNREPORTED_DIRECTORY)
        print_warning(f"Results that the hub did not get are in {directory}.")


@hub_group.command("share")
@click.option("--stop", is_flag=True, help="Stop sharing the hub.")
def share_hub(stop: bool) -> None:
    """Tunnel this machine's hub to paired nodes, without opening a port."""
    require_user("manage this node's hub membership")
    report = _call_node(ShareHub(shared=not stop))
    if stop:
        print_line("The hub is no longer shared.")
        return
    token = "TOKEN"
    if report.hosted:
        with open_hub(None) as hub:
            from covey.hub.conversions import DAY
            from covey.hub.identity import users

            token = hub.run_transaction(
                lambda tx: users.issue_token(
                    tx, users.get_user(tx, "admin"), "join", tx.now + _INVITE_DAYS * DAY
                )
            )
    own_fingerprint = get_fingerprint(
        Identity(initialize_node(StateDirectory.from_environment())[0].seed).node_id
    )
    print_line("Paired nodes can now reach the hub. On each, run:\n")
    print_line(f"    covey hub join {own_fingerprint} --token {token} --work\n")
    if report.hosted:
        print_line(
            f"The token lets machines join for {_INVITE_DAYS} days; their agents spend the admin's credits."
        )
    else:
        print_line("`covey hub invite` gives a token.")


@hub_group.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def show_status(as_json: bool) -> None:
    """Show the hub that this node has joined."""
    report = _call_node(ShowHub())
    if as_json:
        click.echo(msgspec.json.encode(report))
    elif not report.url:
        print_line(report.error_message or _NOT_JOINED_MESSAGE)
    else:
        location = (
            f" (process {report.pid})" if report.pid else report.through and f", through {report.through}"
        )
        print_fields(
            {
                "Hub": report.url + location + ", shared with paired nodes" * report.shared,
                "Work": "agents here take its tasks" if report.work else "agents here take none of its tasks",
                "Agents": ", ".join(f"{seat} ({name})" for seat, name in report.seats.items()) or "none",
                "Results": f"{report.undelivered:,} waiting to be delivered",
                "Error": report.error_message or "none",
            }
        )
    if not as_json:
        for path, task_id in list_kept_directories(StateDirectory.from_environment()).items():
            print_line(f"Files of {task_id} that were not delivered are kept in {path}")


def host_hub(work: bool) -> None:
    """Make the node run its own hub, and join it as admin. With `work`, its agents take the hub's tasks."""
    require_user("manage this node's hub membership")
    with open_hub(None) as hub:
        from covey.hub.identity import users

        token = hub.run_transaction(lambda tx: users.issue_token(tx, users.get_user(tx, "admin"), "user"))
        report = _call_node(JoinHub(host_on_port=hub.settings.hub_port, token=token, work=work))
        print_line(f"Its hub is at {report.url}.")
        print_sign_in_link(hub, report.url)
    _print_work_status(report)


def get_hub_credentials() -> tuple[str, str]:
    """Return the joined hub's URL on this machine, and the token of the user who joined it."""
    require_user("manage this node's hub membership")
    membership = read_membership(StateDirectory.from_environment())
    if membership is None:
        raise CoveyError(_NOT_JOINED_MESSAGE, code="hub_not_joined")
    report = _call_node(ShowHub())
    if not report.url or (report.hosted and not report.pid):
        raise CoveyError(report.error_message or _NOT_JOINED_MESSAGE, code="hub_unavailable")
    return report.url, membership.operator_token


def _print_work_status(report: HubReport) -> None:
    if report.work:
        print_line("Agents here will take its tasks. To start one, and to give a goal:")
        print_line("  covey work --agent claude")
        print_line('  covey swarm "GOAL"')
    else:
        print_line("Agents here will take none of its tasks, until you run this again with --work.")


def _call_node(operation: Operation[HubReport]) -> HubReport:
    with RpcClient(StateDirectory.from_environment()) as client:
        return client.call(operation)
