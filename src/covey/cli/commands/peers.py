"""`covey pair` and `covey peers`."""

from collections.abc import Collection

import click

from covey.cli.commands.node import format_peer_state
from covey.cli.context import read_stdin_text
from covey.cli.node_control import call_if_running, ensure_running, restart_if_running
from covey.cli.output import print_line, print_table, print_warning
from covey.client.rpc import RpcClient
from covey.config.config_file import edit_config
from covey.config.node_settings import NodeSettings
from covey.config.peers import (
    Peer,
    SavedIdentity,
    add_peer,
    initialize_node,
    read_identity,
    remove_peer,
    write_identity,
)
from covey.config.settings import load_settings, save_setting
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.net.addresses import get_local_addresses
from covey.net.hyperswarm import get_node_js_error
from covey.node.peers import PeerRegistry
from covey.node.team_file import read_all_peers, read_team
from covey.operations.admin import GetStatus, LeaveTeam, NodeStatus, ReloadAllowlist, RemoveMember
from covey.protocol.identity import Identity, derive_node_id, get_fingerprint
from covey.protocol.invites import Invite, decode_invite, encode_invite
from covey.protocol.labels import sanitize_label

adopt_topic_option = click.option(
    "--adopt-topic", is_flag=True, help="Switch to the token's topic even if existing peers use another."
)
label_option = click.option("--label", help="Rename this node.")


@click.command("pair")
@click.argument("token", nargs=-1)
@label_option
@adopt_topic_option
def pair_node(token: tuple[str, ...], label: str | None, adopt_topic: bool) -> None:
    """Print this node's pairing token, or accept another node's.

    Each node must accept the other's TOKEN. `-` reads it from stdin.
    """
    state_directory = StateDirectory.from_environment()
    invite = parse_invite_argument(token) if token else None
    topic_changed = invite is not None and _accept_invite(state_directory, invite, adopt_topic)
    identity, settings = initialize_with_label(state_directory, label)
    if topic_changed:
        restart_if_running(state_directory)
    status = call_if_running(state_directory, ReloadAllowlist())
    addresses = get_local_addresses((status and status.port) or settings.port, settings.network)
    own_token = encode_invite(
        Invite(settings.topic, Identity(identity.seed).public_key, identity.label, addresses)
    )
    if invite is None:
        print_line("On the other machine, run this. It prints a command to run back here.")
    else:
        print_line(f"Paired with {get_fingerprint(invite.public_key)} ({invite.label}).")
        print_line("If that machine has not accepted this one yet, run this there:")
    print_line(f"\n  covey pair {own_token}\n")
    if invite is not None and status is None:
        print_line("They connect once both nodes run: `covey up`, or attach an agent.")
    is_p2pa = invite is not None and invite.addresses is None
    if is_p2pa:
        print_line(
            "If P2PA is running there, restart it after `p2pa pair`, or it goes on refusing this node."
        )
    if (is_p2pa or settings.transports == "hyperswarm") and (warning := get_node_js_error()):
        print_warning(warning)


@click.group("peers", invoke_without_command=True)
@click.pass_context
def peers_group(ctx: click.Context) -> None:
    """List the paired nodes and the team's members."""
    if ctx.invoked_subcommand is not None:
        return
    state_directory = StateDirectory.from_environment()
    known_peers, status = read_all_peers(state_directory), call_if_running(state_directory, GetStatus())
    if not known_peers.paired:
        print_line("No peers. `covey invite` adds one.")
        return
    states = {peer.pubkey: format_peer_state(peer) for peer in status.peers} if status else {}
    rows = [["FINGERPRINT", "LABEL", "KEY", "ADDED", "AS", "STATE" if status else ""]]
    for key, peer in known_peers.paired.items():
        kind = "member" if key in known_peers.teammates else "pair"
        rows.append([get_fingerprint(key), peer.label, key, peer.added_at[:10], kind, states.get(key, "")])
    print_table(rows)


@peers_group.command("remove")
@click.argument("peer")
def unpair_node(peer: str) -> None:
    """Unpair a node and close its connection.

    PEER is a label, fingerprint or public key. A team member is removed from the whole team.
    """
    state_directory = StateDirectory.from_environment()
    known_peers = read_all_peers(state_directory)
    target = _find_peer(known_peers.paired.values(), peer)
    is_member = target.pubkey in known_peers.teammates
    if is_member:
        # Only a running node can notify the other members.
        ensure_running(state_directory)
        call_if_running(state_directory, RemoveMember(pubkey=target.pubkey))
    remove_peer(state_directory, target.pubkey)
    status = call_if_running(state_directory, ReloadAllowlist())
    known_peers = read_all_peers(state_directory)
    if target.pubkey in known_peers.paired:
        raise CoveyError("The node stopped before it had removed that peer. Try again.")
    print_line(f"Removed {_format_peer(target)}{' from the team' if is_member else ''}.")
    if is_member:
        _print_team_removal_status(state_directory, target, known_peers, status)
    _warn_of_indirect_access(target, known_peers, status, is_member)
    if load_settings(state_directory, NodeSettings).auth == "open" and not is_member:
        print_warning(
            "Auth is open and it knows the topic, so it can connect again. `covey auth strict` ends that."
        )


@peers_group.command("leave")
def leave_team() -> None:
    """Remove this node from its team. It keeps its copy of the data."""
    state_directory = StateDirectory.from_environment()
    members = read_all_peers(state_directory).teammates
    if not members:
        raise CoveyError("This node is not in a team with others.")
    ensure_running(state_directory)
    with RpcClient(state_directory) as client:
        were_notified = client.call(LeaveTeam())
    for key in members:
        remove_peer(state_directory, key)
    call_if_running(state_directory, ReloadAllowlist())
    print_line(
        "Left the team."
        if were_notified
        else "Left the team, but no member was linked. Ask one to remove it too."
    )


def parse_invite_argument(words: tuple[str, ...]) -> Invite:
    return decode_invite(read_stdin_text() if words == ("-",) else "".join(words))


def initialize_with_label(
    state_directory: StateDirectory, label: str | None
) -> tuple[SavedIdentity, NodeSettings]:
    identity, settings = initialize_node(state_directory)
    if label is not None:
        write_identity(state_directory, identity := SavedIdentity(identity.seed, sanitize_label(label)))
    return identity, settings


def validate_invite(state_directory: StateDirectory, invite: Invite, adopt_topic: bool) -> None:
    """Reject this node's own `invite`, and one for another topic than its peers use, unless `adopt_topic`."""
    identity, topic = read_identity(state_directory), load_settings(state_directory, NodeSettings).topic
    if identity is not None and Identity(identity.seed).public_key == invite.public_key:
        raise CoveyError("That is this node's own invite. Run the command on the other machine.")
    # A node with no other peers can change its topic safely.
    others = read_all_peers(state_directory).paired.keys() - {invite.public_key}
    if topic not in ("", invite.topic) and others and not adopt_topic:
        raise CoveyError(
            "That invite is for another topic than this node's peers use. Have that node accept this one's "
            "invite first, or pass --adopt-topic to switch, or use --space NAME to keep two teams apart."
        )


def switch_topic(state_directory: StateDirectory, topic: str) -> bool:
    """Save `topic`, and return whether the effective topic changed."""
    before = load_settings(state_directory, NodeSettings).topic
    with edit_config(state_directory) as config:
        save_setting(config, "topic", topic)
    return load_settings(state_directory, NodeSettings).topic != before


def _accept_invite(state_directory: StateDirectory, invite: Invite, adopt_topic: bool) -> bool:
    """Add or relabel the peer. Returns whether the topic changed."""
    if invite.ticket is not None:
        raise CoveyError("That token is for `covey join`, which completes both sides at once.")
    validate_invite(state_directory, invite, adopt_topic)
    if invite.public_key in read_all_peers(state_directory).removed_keys:
        raise CoveyError("This node's team has removed that one. `covey invite --team` here brings it back.")
    add_peer(state_directory, invite.public_key, invite.label, invite.addresses)
    return switch_topic(state_directory, invite.topic)


def _print_team_removal_status(
    state_directory: StateDirectory, removed: Peer, known_peers: PeerRegistry, status: NodeStatus | None
) -> None:
    connected_keys = {peer.pubkey for peer in status.peers if peer.connected} if status else set()
    if disconnected := [peer for key, peer in known_peers.teammates.items() if key not in connected_keys]:
        print_line(
            f"Not linked just now: {_format_peer_list(disconnected)}. "
            "Each drops it on meeting a member who knows."
        )
    team = read_team(state_directory).build_membership()
    if invited := [
        p for key, p in known_peers.teammates.items() if team.get_admission(key).by == removed.pubkey
    ]:
        print_line(f"Those that it admitted stay in the team: {_format_peer_list(invited)}.")


def _warn_of_indirect_access(
    removed: Peer, known_peers: PeerRegistry, status: NodeStatus | None, was_member: bool
) -> None:
    """Warn that `removed` can still exchange state through any peer that is connected to both nodes."""
    others = [
        peer for key, peer in known_peers.paired.items() if not (was_member and key in known_peers.teammates)
    ]
    neighbor_keys = (
        {p.pubkey for p in status.peers if derive_node_id(removed.pubkey) in p.links} if status else set()
    )
    if intermediaries := [peer for peer in others if peer.pubkey in neighbor_keys]:
        print_warning(
            f"It can still reach this node's shared state through {_format_peer_list(intermediaries)}. "
            "Remove it there too."
        )
    elif others:
        print_line(
            f"It could still reach this node's shared state "
            f"if it is paired with {_format_peer_list(others, 'or')}."
        )


def _format_peer(peer: Peer) -> str:
    return f"{get_fingerprint(peer.pubkey)} ({peer.label})"


def _format_peer_list(peers: list[Peer], conjunction: str = "and") -> str:
    *first, last = map(_format_peer, peers)
    return f"{', '.join(first)} {conjunction} {last}" if first else last


def _find_peer(paired: Collection[Peer], name: str) -> Peer:
    normalized_name = name.strip().casefold()
    by_key = [
        p
        for p in paired
        if normalized_name in (p.pubkey, derive_node_id(p.pubkey), get_fingerprint(p.pubkey))
    ]
    matches = (
        by_key
        or [p for p in paired if p.label == name]
        or [p for p in paired if p.label.casefold() == normalized_name]
    )
    if len(matches) > 1:
        raise CoveyError(
            f'"{name}" could be {" or ".join(get_fingerprint(p.pubkey) for p in matches)}. Name one of those.'
        )
    if not matches:
        raise CoveyError(f'No peer is called "{name}". `covey peers` lists them.')
    return matches[0]
