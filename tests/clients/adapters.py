"""Installs the pinned ACP adapters into $AGENT_CLIENTS_DIR/adapters, since the tests have no network."""

import contextlib
import os
from pathlib import Path

from covey.system.process_runner import ProcessRunner
from covey.worker.drivers.acp.adapters import CLAUDE_ADAPTER, CODEX_ADAPTER, prepare_adapter


def get_adapters_directory():
    return Path(os.environ["AGENT_CLIENTS_DIR"]).absolute() / "adapters"


if __name__ == "__main__":
    with contextlib.closing(ProcessRunner()) as runner:
        for adapter in CLAUDE_ADAPTER, CODEX_ADAPTER:
            prepare_adapter(adapter, get_adapters_directory(), runner, print)
