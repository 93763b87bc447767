"""The `covey` command."""

import gc
import sys


def main() -> None:
    """Dispatch on `sys.argv`."""
    # Every agent starts an MCP proxy, and a hook at each tool call, so these two commands do not import
    # click.
    match sys.argv[1:]:
        case ["mcp"]:
            _start_mcp_proxy(None)
        case ["mcp", "--as", seat]:
            _start_mcp_proxy(seat)
        case ["hook", client, hook_event] if not hook_event.startswith("-"):
            _start_hook(client, hook_event, None)
        case ["hook", client, hook_event, "--folder", state_path]:
            _start_hook(client, hook_event, state_path)
        case _:
            _run_command()


def _run_command() -> None:
    # Imports allocate many objects and no garbage. `LazyGroup` enables GC again once the command is loaded.
    gc.disable()
    from covey.client.command_forwarding import forward_command
    from covey.system.streams import configure_standard_streams

    configure_standard_streams()
    repeated_nonce = forward_command(sys.argv[1:])
    from covey.cli.main import run_cli

    run_cli(repeated_nonce)


def _start_mcp_proxy(seat: str | None) -> None:
    from covey.client.mcp_proxy import run_mcp_proxy

    run_mcp_proxy(seat)


def _start_hook(client: str, hook_event: str, state_path: str | None) -> None:
    from covey.client.hook_runner import run_hook

    run_hook(client, hook_event, state_path)


if __name__ == "__main__":
    main()
