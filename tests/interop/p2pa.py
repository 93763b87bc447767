"""An installed, unmodified P2PA, run as its users run it."""

import asyncio
import contextlib
import json
import os
import re
import subprocess
from pathlib import Path

import psutil
from mcp import Client, StdioServerParameters

from covey.protocol.invites import decode_invite
from tests.interop.hyperswarm_setup import INTEROP_DIRECTORY
from tests.support.machines import McpAgent

P2PA_DIR = os.environ.get("P2PA_DIR")


def supports_tasks():
    version = json.loads((Path(P2PA_DIR) / "package.json").read_bytes())["version"]
    return not version.startswith("0.8.")


class P2pa:
    """One P2PA installation with a temporary home."""

    def __init__(self, home, dht):
        home.mkdir()
        self.state_directory = home / ".p2pa"
        self._program = Path(P2PA_DIR).resolve() / "dist"
        self._env = {"PATH": os.environ["PATH"], "HOME": str(home), "USERPROFILE": str(home), "TEST_DHT": dht}
        self._env["NODE_OPTIONS"] = f"--require {json.dumps(str(INTEROP_DIRECTORY / 'own_dht.cjs'))}"
        self.token = self.create_invite("--label", home.name)
        invite = decode_invite(self.token)
        self.key, self.id, self.topic = invite.public_key, invite.public_key[:16], invite.topic

    def run_command(self, *arguments):
        command = ["node", self._program / "cli.js", *arguments]
        return subprocess.run(
            command, env=self._env, capture_output=True, text=True, timeout=60, check=True
        ).stdout

    def create_invite(self, *arguments):
        return re.search(r"p2pa1\.\S+", self.run_command("pair", *arguments))[0]

    def pair_with(self, machine):
        self.run_command("pair", machine.create_invite(self.token))

    def is_outbox_acknowledged(self):
        """Read the outbox file, because P2PA's own pending count includes acknowledged messages."""
        return all(
            mail["ackedBy"]
            for mail in json.loads((self.state_directory / "outbox.json").read_bytes())["messages"]
        )

    @contextlib.asynccontextmanager
    async def connect_agent(self):
        server = StdioServerParameters(command="node", args=[str(self._program / "index.js")], env=self._env)
        async with Client(server, read_timeout_seconds=90, mode="legacy") as client:
            try:
                yield McpAgent(client)
            # P2PA keeps running after its stdin closes.
            finally:
                process = psutil.Process(
                    int((self.state_directory / "state-writer.lock").read_text().split()[0])
                )
                process.terminate()
                with contextlib.suppress(psutil.Error):
                    await asyncio.to_thread(process.wait, 10)
