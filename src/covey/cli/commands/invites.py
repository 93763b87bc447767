"""One-step pairing: one machine prints a token, and the other redeems it."""

import re
import time

import click

from covey.cli.commands.peers import (
    adopt_topic_option,
    initialize_with_label,
    label_option,
    parse_invite_argument,
    switch_topic,
    validate_invite,
)
from covey.cli.node_control import call_if_running, ensure_running, restart_if_running
from covey.cli.output import print_line, print_warning
from covey.client.rpc import RpcClient
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.node.team_file import read_all_peers
from covey.operations.admin import (
    GetStatus,
    IssueInvite,
    NodeStatus,
    RedeemInvite,
    ReloadAllowlist,
    RevokeInvites,
)
from covey.protocol.identity import get_fingerprint
from covey.protocol.invites import Invite, encode_invite

_SECONDS_PER_UNIT = {"second": 1, "minute": 60, "hour": 3600, "day": 86_400}
_DURATION_PATTERN = re.compile(r"([0-9]{1,7}) *(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)")
_MAX_EXPIRY_SECONDS = 30 * _SECONDS_PER_UNIT["day"]
_TIMEOUT_MARGIN_SECONDS = 40
"""Added to an operation's own timeout to give the RPC timeout."""


@click.command("invite")
@click.option(
    "--team", is_flag=True, help="Admit that machine to this node's team, whose members all connect directly."
)
@click.option(
    "--expires",
    default="1h",
    metavar="TIME",
    help="The token's lifetime, such as 10m, 8h or 2d. Default: 1h.",
)
@click.option("--revoke", is_flag=True, help="Revoke every open invite instead.")
@label_option
def create_invite(team: bool, expires: str, revoke: bool, label: str | None) -> None:
    """Print a single-use token for `covey join` on another machine. Starts the node if it is stopped."""
    state_directory, (number, unit) = StateDirectory.from_environment(), _parse_duration(expires)
    _, settings = initialize_with_label(state_directory, label)
    ensure_running(state_directory)
    with RpcClient(state_directory) as client:
        client.call(ReloadAllowlist())
        if revoke:
            print_line(f"Revoked {_format_count(client.call(RevokeInvites()), 'open invite')}.")
            return
        token = client.call(
            IssueInvite(seconds=number * _SECONDS_PER_UNIT[unit], team=team), _TIMEOUT_MARGIN_SECONDS
        )
    print_line(f"On the other machine, run this within {_format_count(number, unit)}:")
    print_line(f"\n  covey join {token}\n")
    print_line(
        f"It works once. Whoever uses it {'joins the team' if team else 'is paired'}, so keep it private."
    )
    if settings.network == "local":
        print_warning("`network` is local, so only a node on this machine can use it.")


@click.command("join")
@click.argument("token", nargs=-1, required=True)
@label_option
@adopt_topic_option
@click.option(
    "--wait",
    default=30,
    type=click.IntRange(1, 3600),
    metavar="SECONDS",
    help="The connection timeout. Default: 30.",
)
def redeem_invite(token: tuple[str, ...], label: str | None, adopt_topic: bool, wait: int) -> None:
    """Pair with the machine that printed TOKEN.

    `-` reads the token from stdin. Starts the node if it is stopped.
    """
    state_directory, invite = StateDirectory.from_environment(), parse_invite_argument(token)
    if invite.ticket is None:
        raise CoveyError(
            "That token is for `covey pair`.",
            code="invalid_invite",
            hint="One for `covey join` comes from `covey invite`.",
        )
    validate_invite(state_directory, invite, adopt_topic)
    if not (read_all_peers(state_directory).paired or call_if_running(state_directory, GetStatus())):
        # Switching before the node starts avoids a restart.
        switch_topic(state_directory, invite.topic)
    initialize_with_label(state_directory, label)
    ensure_running(state_directory)
    with RpcClient(state_directory) as client:
        client.call(ReloadAllowlist())
        redeem = RedeemInvite(token=encode_invite(invite), seconds=wait)
        status = client.call(redeem, wait + _TIMEOUT_MARGIN_SECONDS)
    if switch_topic(state_directory, invite.topic):
        restart_if_running(state_directory)
        status = _wait_for_reconnect(state_directory, invite, wait)
    inviter = f"{get_fingerprint(invite.public_key)} ({invite.label})"
    if invite.ticket.team:
        member_count = 1 + sum(peer.in_team for peer in status.peers)
        print_line(f"Joined the team of {inviter}, and linked with it. The team has {member_count} members.")
    else:
        print_line(f"Paired and linked with {inviter}.")
    print_line("`covey up` shows how to attach an agent.")


def _wait_for_reconnect(state_directory: StateDirectory, invite: Invite, timeout_seconds: int) -> NodeStatus:
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        status = ensure_running(state_directory)
        if any(peer.connected and peer.pubkey == invite.public_key for peer in status.peers):
            return status
        time.sleep(0.05)
    raise CoveyError(
        "The invite was accepted, but then the connection closed.",
        code="connection_lost",
        hint="`covey status` shows when it is restored.",
    )


def _parse_duration(text: str) -> tuple[int, str]:
    if match := _DURATION_PATTERN.fullmatch(text.strip().lower()):
        number, unit = int(match[1]), next(name for name in _SECONDS_PER_UNIT if name[0] == match[2][0])
        if 1 <= number * _SECONDS_PER_UNIT[unit] <= _MAX_EXPIRY_SECONDS:
            return number, unit
    raise click.BadParameter("give a number and a unit, from 1s to 30d.", param_hint="--expires")


def _format_count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
