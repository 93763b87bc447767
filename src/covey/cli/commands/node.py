"""Commands that start, stop and inspect the node."""

import os

import click
import msgspec

from covey.cli.commands.config import check_unknown_settings
from covey.cli.commands.connect import format_attach_instructions
from covey.cli.node_control import call_if_running, ensure_running
from covey.cli.output import print_fields, print_line, print_warning
from covey.config.endpoint import LOG_FILE, SERVICES_DIRECTORY
from covey.config.node_settings import NodeSettings
from covey.config.peers import initialize_node, read_identity
from covey.config.settings import load_settings
from covey.config.state_directory import StateDirectory
from covey.node.team_file import read_all_peers
from covey.operations.admin import CLOSE_NOT_ACCEPTED, GetStatus, NodeStatus, PeerStatus, StopNode
from covey.protocol.identity import Identity, derive_discovery_key, get_fingerprint
from covey.protocol.labels import sanitize_label

_MIN_SAFE_TOPIC_LENGTH = 12


@click.command("up")
@click.option("--hub", is_flag=True, help="Also run a hub on this machine, and join it.")
@click.option("--work", is_flag=True, help="Allow this node's agents to claim that hub's tasks.")
def bring_up_node(hub: bool, work: bool) -> None:
    """Start the node if it is stopped, and show how to attach an agent."""
    if work and not hub:
        raise click.UsageError("--work goes with --hub. For another's hub, use `covey hub join`.")
    state_directory = StateDirectory.from_environment()
    identity, settings = initialize_node(state_directory)
    status = ensure_running(state_directory)
    name = f"{Identity(identity.seed).node_id} ({sanitize_label(identity.label)})"
    print_line(f"Covey is running as {name}, in {state_directory.path}.\n")
    if hub:
        from covey.cli.commands.hub.membership import host_hub

        host_hub(work)
        print_line()
        status = ensure_running(state_directory)
    print_line(format_attach_instructions(state_directory))
    _print_warnings(state_directory, settings, status)


@click.command("start")
@click.option("--topic", help="Save this topic, the secret group name that paired nodes share.")
def start_node(topic: str | None) -> None:
    """Start or restart the node in the background. Attached agents reconnect automatically."""
    state_directory = StateDirectory.from_environment()
    if topic is not None:
        if not 1 <= len(topic.strip()) <= 512:
            raise click.BadParameter("a topic has 1 to 512 characters.", param_hint="--topic")
        os.environ["COVEY_TOPIC"] = topic
    _, settings = initialize_node(state_directory)
    was_running = call_if_running(state_directory, StopNode())
    status = ensure_running(state_directory)
    print_line(f"{'Restarted' if was_running else 'Started'} the node (process {status.pid}).")
    print_fields({"Topic": settings.topic, **_get_path_fields(state_directory)})
    if len(settings.topic) < _MIN_SAFE_TOPIC_LENGTH:
        print_warning(f"A topic under {_MIN_SAFE_TOPIC_LENGTH} characters can be guessed.")
    if settings.auth == "strict" and not status.peers:
        print_warning(
            "No peers are paired, so only this machine's agents take part. `covey invite` adds one."
        )
    _print_warnings(state_directory, settings, status)


@click.command("stop")
def stop_node() -> None:
    """Stop the node. An attached agent's next call starts it again."""
    state_directory = StateDirectory.from_environment()
    was_running = call_if_running(state_directory, StopNode())
    print_line("Stopped the node." if was_running else "The node is not running.")
    if os.path.isdir(state_directory.get_path(SERVICES_DIRECTORY, "node")):
        print_line(
            "Its service starts it again at your next login, or when a command or a pool's running task "
            "needs it. `covey service remove` stops the pools too."
        )


@click.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print the running node's status as JSON, or null.")
def show_status(as_json: bool) -> None:
    """Show the node, its peers and its agents."""
    state_directory = StateDirectory.from_environment()
    status = call_if_running(state_directory, GetStatus())
    if as_json:
        click.echo(msgspec.json.encode(status))
        return
    identity, settings = read_identity(state_directory), load_settings(state_directory, NodeSettings)
    fields = {"Node": f"running (process {status.pid}, version {status.version})" if status else "stopped"}
    if identity is not None:
        node_id = Identity(identity.seed).node_id
        fields["Identity"] = (
            f"{get_fingerprint(node_id)} ({sanitize_label(identity.label)}), node id {node_id}"
        )
    if settings.topic:
        fields["Topic"] = f"fingerprint {derive_discovery_key(settings.topic).hex()[:8]}"
    fields["Auth"] = settings.auth + (", signatures required" if settings.require_signatures else "")
    fields["Peers"] = f"{len(read_all_peers(state_directory).paired)} paired"
    if status:
        connected_count = sum(peer.connected for peer in status.peers)
        fields["Peers"] = f"{sum(peer.paired for peer in status.peers)} paired, {connected_count} connected"
        fields |= {
            f"  {get_fingerprint(peer.pubkey)}": f"{peer.label}: {format_peer_state(peer)}"
            for peer in status.peers
        }
        fields["Network"] = f"{settings.network}, UDP port {status.port}" if status.port else "not listening"
        fields["Agents"] = ", ".join(status.seats) or "none attached"
        fields["Shared"] = f"{status.keys:,} keys, {status.open_tasks:,} open tasks"
    print_fields(fields | _get_path_fields(state_directory))
    _print_warnings(state_directory, settings, status)


@click.command("mcp")
@click.option(
    "--as", "name", metavar="NAME", help="The agent's seat. Default: derived from its client and checkout."
)
def serve_mcp(name: str | None) -> None:
    """Serve MCP on stdio for one agent. Starts the node if it is stopped."""
    from covey.client.mcp_proxy import run_mcp_proxy

    run_mcp_proxy(name)


def format_peer_state(peer: PeerStatus) -> str:
    if peer.connected:
        return f"connected over {peer.transport}" + (", runs P2PA" if peer.runs == "P2PA" else "")
    if peer.last_close == "unauthorized":
        return "not connected; one side has removed the other"
    if peer.last_close == CLOSE_NOT_ACCEPTED:
        return "not connected (last: it has not accepted this node)"
    return "not connected" + (f" (last: {sanitize_label(peer.last_close)})" if peer.last_close else "")


def _get_path_fields(state_directory: StateDirectory) -> dict[str, str]:
    return {
        "Directory": state_directory.path,
        "View": state_directory.get_path("shared_context.md"),
        "Log": state_directory.get_path(LOG_FILE),
    }


def _print_warnings(
    state_directory: StateDirectory, settings: NodeSettings, status: NodeStatus | None
) -> None:
    if settings.auth == "open":
        print_warning("Auth is open: anyone who knows the topic can connect. `covey auth strict` ends that.")
    if status and not settings.require_signatures and sum(peer.runs == "P2PA" for peer in status.peers) > 1:
        print_warning(
            "P2PA peers can pass on unsigned values. `covey auth require-signatures` refuses those."
        )
    for message in [*check_unknown_settings(state_directory), *(status.problems if status else [])]:
        print_warning(message)
