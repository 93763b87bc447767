"""Entry point of the hub process that a node starts. It prints a `StartupReport`, and serves until stdin
closes.
"""

import contextlib
import logging
import sys
import threading

import msgspec
from msgspec.structs import replace

from covey.config.hub_settings import HubSettings
from covey.config.settings import load_settings
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.hub.server.assembly import create_hub
from covey.hub.server.main import HubServer
from covey.hub_connector.supervisor import StartupReport
from covey.system.streams import wait_for_pipe_close


def serve_hub(state_directory: StateDirectory, port: int) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(name)s: %(message)s")
    settings = replace(load_settings(state_directory, HubSettings), hub_port=port)
    with contextlib.closing(create_hub(state_directory, settings)) as hub:
        server = HubServer(hub)

        def stop_on_stdin_close() -> None:
            wait_for_pipe_close(sys.stdin.fileno())
            server.should_exit = True

        threading.Thread(target=stop_on_stdin_close, daemon=True).start()
        url = server.url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")
        _print_report(StartupReport(url=url))
        server.run()


def _print_report(report: StartupReport) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    try:
        serve_hub(StateDirectory(sys.argv[1]), int(sys.argv[2]))
    except CoveyError as error:
        if error.code == "listen_failed":
            error.hint = "Choose another with the hub_port setting."
        _print_report(StartupReport(error=str(error)))
