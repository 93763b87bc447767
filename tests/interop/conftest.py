import subprocess

import pytest

from tests.interop.hyperswarm_setup import INTEROP_DIRECTORY, require_hyperswarm


@pytest.fixture(scope="session")
def dht():
    """The address of a DHT on loopback."""
    require_hyperswarm()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["node", INTEROP_DIRECTORY / "testnet.cjs"], text=True, **pipes) as process:
        yield process.stdout.readline().strip()


@pytest.fixture
def hyperswarm_machine(machine, dht):
    """A factory for machines that use the loopback DHT."""

    def create_machine(label, **settings):
        instance = machine(label, dht_bootstrap=dht, **settings)
        instance.env["NODE_PATH"] = str(require_hyperswarm())
        return instance

    return create_machine
