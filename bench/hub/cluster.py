"""Hub subprocesses and a minimal HTTP client, since the load generator shares the hub's cores."""

import asyncio
import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from dataclasses import dataclass

import httpx2
import msgspec
import psycopg

from covey.config.hub_settings import HubSettings
from covey.config.state_directory import StateDirectory
from covey.hub.core.hub import Hub
from covey.hub.identity import users
from covey.hub.server.assembly import create_hub
from tests.hub.harness import HubHarness, build_envelope


def create_database(server):
    """Create a database and return its URL. `server` is the URL template of a PostgreSQL server."""
    name = f"bench_{secrets.token_hex(4)}"
    with psycopg.connect(server.format("postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return server.format(name)


@dataclass
class HubCluster:
    """Running hub processes that share one database."""

    hub: Hub
    """An in-process Hub on the same database."""
    urls: list[str]
    pid: int
    token: str


@contextlib.contextmanager
def run_cluster(database, embeddings="off", processes=1):
    """Start hub processes. One client simulates many, so the per-credential rate limit is raised."""
    with (
        tempfile.TemporaryDirectory() as directory,
        contextlib.closing(create_hub(StateDirectory(directory), HubSettings(hub_database=database))) as hub,
        contextlib.ExitStack() as stack,
    ):

        def fund_admin(tx):
            users.grant_credits(tx, admin := users.get_user(tx, "admin"), 10**9)
            return users.issue_token(tx, admin, "user")

        environment = os.environ | {
            "COVEY_CONFIG_DIR": directory,
            "COVEY_HUB_DATABASE": database,
            "COVEY_HUB_EMBEDDINGS": embeddings,
            "COVEY_HUB_REQUESTS_PER_SECOND": "1000000",
        }
        command = [sys.executable, "-m", "covey", "hub", "serve", "--port", "0"]
        servers = []
        for _ in range(processes):
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
            servers.append(
                stack.enter_context(subprocess.Popen(command, env=environment, text=True, **pipes))
            )
            stack.callback(servers[-1].terminate)
        urls = [server.stdout.readline().split()[-1] for server in servers]
        yield HubCluster(hub, urls, servers[0].pid, hub.run_transaction(fund_admin))


@contextlib.contextmanager
def open_harness(cluster):
    """Yield a test harness for `cluster`."""
    with httpx2.Client(base_url=cluster.urls[0], trust_env=False, verify=False, timeout=60) as http:
        yield HubHarness(cluster.hub, cluster.urls[0], http)


class Connection(asyncio.Protocol):
    """Posts JSON, one request at a time."""

    def __init__(self, token):
        self.token, self._received = token, b""

    @classmethod
    async def open(cls, cluster, token, index=0):
        """Connections with the same `index` go to the same process."""
        host, port = cluster.urls[index % len(cluster.urls)].removeprefix("http://").split(":")
        return (await asyncio.get_running_loop().create_connection(lambda: cls(token), host, int(port)))[1]

    @classmethod
    async def open_for_new_node(cls, cluster, index=0, **hello):
        node = await cls.open(cluster, "none", index)
        welcome = await node.post(
            "/a2a/hello", build_envelope("hello", {"join_token": cluster.token, **hello})
        )
        node.token, node.node_id = welcome["payload"]["node_secret"], welcome["payload"]["your_node_id"]
        return node

    def connection_made(self, transport):
        self.transport = transport

    def post(self, path, body):
        content, self._reply = msgspec.json.encode(body), asyncio.get_running_loop().create_future()
        head = f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {self.token}\r\n"
        self.transport.write(f"{head}content-length: {len(content)}\r\n\r\n".encode() + content)
        return self._reply

    def data_received(self, data):
        self._received += data
        head, ended, body = self._received.partition(b"\r\n\r\n")
        if ended and len(body) == int(head.partition(b"content-length: ")[2].partition(b"\r")[0]):
            self._received = b""
            if head.startswith(b"HTTP/1.1 200"):
                self._reply.set_result(msgspec.json.decode(body))
            else:
                self._reply.set_exception(RuntimeError(body))
