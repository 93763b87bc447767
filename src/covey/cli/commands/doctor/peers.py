"""Diagnoses peer connections from this node's status."""

import shutil
from collections.abc import Iterator

from covey.cli.commands.doctor.models import Finding
from covey.config.node_settings import NodeSettings
from covey.config.peers import Peer
from covey.node.replication.duplicate_identity import DUPLICATE_IDENTITY_REASON
from covey.operations.admin import CLOSE_NOT_ACCEPTED, DUPLICATE_IDENTITY_HINT, NodeStatus, PeerStatus

_PAIRING_HINT = "Run `covey pair` here, and on {} run `covey pair TOKEN` with the token that it prints."
_NETWORK_HINTS = {
    "local": "`network` is local, so only nodes on this machine can be reached. "
    "For another machine: `covey config set network lan`, or `internet`.",
    "lan": "`network` is lan, so both must be on one network that lets UDP port {port} through. "
    "Otherwise: `covey config set network internet`.",
    "internet": "Check that both machines are online, and that no firewall blocks both UDP and the relays.",
}


def check_network(status: NodeStatus, settings: NodeSettings, paired: list[Peer]) -> Iterator[Finding]:
    if status.port and status.port != settings.port:
        message = f"Another program has UDP port {settings.port}, so the node listens on {status.port}."
        fix = (
            f"Peers look for it on {settings.port}. End that program and run `covey start`, or move for good"
        )
        yield Finding(
            "problem", "network", message, (f"{fix} with `covey config set port PORT` and pair again.",)
        )
    elif status.port:
        yield Finding("ok", "network", f"{settings.network}, on UDP port {status.port}")
    if status.auth == "open":
        fix = "`covey auth strict` admits only paired nodes."
        yield Finding("note", "network", "Anyone who knows the topic can connect.", (fix,))
    if not status.peers:
        yield Finding("ok", "peers", "none paired, so only this machine's agents take part")
    p2pa_keys = {peer.pubkey for peer in paired if peer.addresses is None}
    for peer in status.peers:
        yield (
            _check_connected_peer(peer)
            if peer.connected
            else _diagnose_disconnected_peer(peer, settings, peer.pubkey in p2pa_keys)
        )
    reported_problems = {peer.clock_problem for peer in status.peers}
    for problem in status.problems:
        if problem not in reported_problems:
            yield Finding("problem", "node", problem)


def _check_connected_peer(peer: PeerStatus) -> Finding:
    subject = f"peer {peer.label}"
    if not peer.clock_problem:
        return Finding(
            "ok", subject, f"connected over {peer.transport}" + ", runs P2PA" * (peer.runs == "P2PA")
        )
    offset = (
        f"{round(abs(peer.clock_ahead_ms) / 1000):,} s {'ahead of' if peer.clock_ahead_ms > 0 else 'behind'}"
    )
    message = f"It is connected, but its clock is {offset} this one, so no lease can be confirmed."
    return Finding("problem", subject, message, ("Turn on automatic time (NTP) on both machines.",))


def _diagnose_disconnected_peer(peer: PeerStatus, settings: NodeSettings, runs_p2pa: bool) -> Finding:
    name, pairing_hint = peer.label, _PAIRING_HINT.format(peer.label)
    fixes: tuple[str, ...]
    if peer.last_close == "unauthorized":
        message, fixes = (
            "It has removed this node.",
            (pairing_hint, f"Or forget it: `covey peers remove {peer.pubkey}`."),
        )
    elif peer.last_close == CLOSE_NOT_ACCEPTED:
        message, fixes = (
            "It answers, but has not accepted this node: pairing takes both sides.",
            (pairing_hint,),
        )
    elif peer.last_close == DUPLICATE_IDENTITY_REASON:
        message, fixes = "It is connected to another copy of this node.", (DUPLICATE_IDENTITY_HINT,)
    elif peer.last_close == "shutdown":
        message, fixes = "Its node was stopped.", (f"Run `covey up` on {name}.",)
    elif runs_p2pa:
        message, fixes = (
            "It runs P2PA, which only Hyperswarm reaches, and does not answer.",
            _suggest_p2pa_fixes(settings),
        )
    else:
        message = (
            f"The link was lost ({peer.last_close})" if peer.last_close else "No message was received from it"
        )
        message += ", and it does not answer."
        fixes = (
            f"Run `covey doctor` on {name}: its node may be stopped, or the machine asleep.",
            *(() if peer.last_close else (f"A node that has no peers yet does not listen. {pairing_hint}",)),
            _NETWORK_HINTS[settings.network].format(port=settings.port),
        )
    return Finding("problem", f"peer {name}", message, fixes)


def _suggest_p2pa_fixes(settings: NodeSettings) -> tuple[str, ...]:
    if settings.transports == "iroh":
        return ("`transports` is iroh. Run `covey config set transports auto`.",)
    if not shutil.which("node"):
        return ("Hyperswarm needs Node.js. Install it, then run `covey start`.",)
    if settings.network != "internet" and not settings.dht_bootstrap:
        return (
            f"`network` is {settings.network}. Set it to internet, or set dht_bootstrap to your own DHT.",
        )
    return (
        "Check that P2PA is running there on the same topic, and was given this node's `covey pair` token.",
    )
