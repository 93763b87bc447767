"""Redis, an S3 server and hub processes on loopback, each of which can be killed and started again."""

import contextlib
import itertools
import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
from obstore.exceptions import BaseError
from obstore.store import S3Store

from tests.support.programs import require_program
from tests.support.waiting import wait_until

_LOW_PORTS = itertools.count(random.randrange(10_000, 30_000))


def find_free_port():
    """Return a port below the ephemeral range, so that it stays free while its server is down."""
    for port in itertools.islice(_LOW_PORTS, 1000):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("No free port")


class Service:
    """A server subprocess that can be killed and restarted."""

    def __init__(self, directory, command, environment=None):
        self.directory, self._command, self._environment = Path(directory), command, environment or {}
        self.directory.mkdir(parents=True, exist_ok=True)
        self.log, self.process = self.directory / "log", None

    def spawn_process(self):
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, env=os.environ | self._environment, cwd=self.directory, stdout=log, stderr=log
            )

    def start(self):
        self.spawn_process()
        self.wait_until_up()

    def wait_until_up(self):
        def is_up():
            assert self.process.poll() is None, self.log.read_text()[-2000:]
            with contextlib.suppress(OSError, httpx2.TransportError, BaseError):
                return self.is_responding()

        wait_until(is_up, 90)

    def is_responding(self):
        raise NotImplementedError

    def kill(self):
        self.process.kill()
        self.process.wait(30)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.kill()
            raise
        return self

    def __exit__(self, *_):
        self.kill()


class Redis(Service):
    """A Redis server without persistence."""

    def __init__(self, directory):
        self._port = find_free_port()
        self.url = f"redis://127.0.0.1:{self._port}"
        bind_options = ["--bind", "127.0.0.1", "--port", str(self._port)]
        super().__init__(directory, [require_program("redis-server"), *bind_options, "--save", ""])

    def is_responding(self):
        socket.create_connection(("127.0.0.1", self._port), 1).close()
        return True


class S3(Service):
    """SeaweedFS. Without `variables`, an S3 client would ask the cloud for an endpoint and keys."""

    url = "s3://covey/hub"

    def __init__(self, directory):
        parts = ("s3", "master", "volume", "filer")
        ports = {f"{part}.port{kind}": find_free_port() for part in parts for kind in ("", ".grpc")}
        self.variables = {
            "AWS_ENDPOINT": f"http://127.0.0.1:{ports['s3.port']}",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "covey",
            "AWS_SECRET_ACCESS_KEY": "covey-test-key",
        }
        options = ports | {
            "dir": ".",
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 64,
            "master.peers": "none",
            "volume.max": 40,
            "s3.port.iceberg": 0,
            "s3.localSocket": "s3.sock",
            "filer.localSocket": "filer.sock",
        }
        flags = [f"-{name}={value}" for name, value in options.items()]
        super().__init__(
            directory, [require_program("weed"), "-logtostderr", "server", "-s3", *flags], self.variables
        )

    def is_responding(self):
        """The first write creates the bucket. It can succeed before a warm-up that blocks the next write for
        15 s.
        """
        config = {name.lower(): value for name, value in self.variables.items()}
        store = S3Store(
            "covey", config=config, client_options={"allow_http": True}, retry_config={"max_retries": 0}
        )
        return store.put("probe", b"up") and store.put("probe", b"ready")


class HubProcess(Service):
    """`covey hub serve` with the given settings."""

    def __init__(self, directory, variables=None, **settings):
        port = find_free_port()
        self.url = f"http://127.0.0.1:{port}"
        all_settings = {"config_dir": directory, "hub_port": port, "hub_embeddings": "off"} | settings
        environment = {f"COVEY_{name.upper()}": str(value) for name, value in all_settings.items()}
        super().__init__(
            directory, [sys.executable, "-m", "covey", "hub", "serve"], environment | (variables or {})
        )

    def is_responding(self):
        return httpx2.get(f"{self.url}/health", verify=False, trust_env=False, timeout=30).is_success

    def read_log_entries(self):
        return [json.loads(line) for line in self.log.read_text().splitlines() if line.startswith("{")]
