"""Run one version of Covey in subprocesses, through its commands, Python API and HTTP API only."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from pathlib import Path

RELEASE_COMMIT = "5bd9fcb"
REPOSITORY_ROOT = Path(__file__).parents[2]
TIMEOUT_SECONDS = 90


class AgentError(Exception):
    """A `CoveyError` raised in the driver process."""


class AgentProxy:
    """Forwards method calls to the `covey.Agent` named `seat` in the `driver` process."""

    def __init__(self, driver, seat):
        self._driver, self._seat = driver, seat

    def __getattr__(self, method):
        return functools.partial(self._call_method, method)

    def _call_method(self, method, /, *arguments, **keywords):
        print(json.dumps([self._seat, method, arguments, keywords]), file=self._driver.stdin, flush=True)
        response = json.loads(self._driver.stdout.readline())
        if "error" in response:
            raise AgentError(response["error"])
        return response["result"]


class Installation:
    """The Covey in `source_directory`, using `state_directory`. `settings` become COVEY_* variables."""

    def __init__(self, source_directory, state_directory, **settings):
        self._source_directory = source_directory
        self._driver = None
        defaults = {
            "config_dir": state_directory,
            "peer_label": state_directory.name,
            "network": "local",
            "hub_embeddings": "off",
            "hub_log_level": "warning",
        }
        variables = {f"COVEY_{name.upper()}": str(value) for name, value in (defaults | settings).items()}
        self._process_options = {
            "env": os.environ | variables | {"PYTHONPATH": str(source_directory)},
            "cwd": state_directory.parent,
            "encoding": "utf-8",
            "stdout": subprocess.PIPE,
        }

    def run_command(self, *arguments):
        """Run `covey` with `arguments`, assert that it succeeds, and return its stdout."""
        command = [sys.executable, "-P", "-m", "covey", *map(str, arguments)]
        process = subprocess.run(
            command, stderr=subprocess.PIPE, timeout=TIMEOUT_SECONDS, **self._process_options
        )
        assert process.returncode == 0, process.stderr
        return process.stdout.strip()

    def export_state(self):
        state = json.loads(self.run_command("export"))
        del state["exportedAt"]
        return state

    def open_agent(self, seat):
        """Return a proxy for `covey.Agent(seat)`. Its first call starts the node."""
        if self._driver is None:
            command = [sys.executable, "-P", Path(__file__).with_name("agent_driver.py")]
            self._driver = subprocess.Popen(command, stdin=subprocess.PIPE, **self._process_options)
            assert Path(json.loads(self._driver.stdout.readline())).is_relative_to(self._source_directory)
        return AgentProxy(self._driver, seat)

    @contextlib.contextmanager
    def serve_hub(self):
        """Yield the URL of a running hub, and kill its process on exit."""
        command = [sys.executable, "-P", "-m", "covey", "hub", "serve", "--port", "0"]
        with subprocess.Popen(command, **self._process_options) as server:
            try:
                first_line = server.stdout.readline()
                assert first_line, "`covey hub serve` exited before printing its URL"
                yield first_line.split()[-1]
            finally:
                server.kill()

    def close(self):
        """Stop the driver process and the node, if an agent was opened."""
        if self._driver is not None:
            driver, self._driver = self._driver, None
            with driver:
                driver.kill()
            self.run_command("stop")
