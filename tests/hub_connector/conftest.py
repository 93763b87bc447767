import pytest

from covey.hubclient.client import HubClient
from tests.hub_connector.harness import HUB_SETTINGS, get_hub_credentials
from tests.support.machines import Machine


@pytest.fixture(scope="session")
def hub_host(tmp_path_factory):
    """A node that hosts a hub and works for it. Tests must leave no open task on it."""
    machine = Machine(tmp_path_factory.mktemp("swarm"), "host", **HUB_SETTINGS)
    try:
        machine.greeting = machine.run_command("up", "--hub", "--work").stdout
        yield machine
    finally:
        machine.stop_node()


@pytest.fixture
async def owner_client(hub_host):
    async with HubClient(*get_hub_credentials(hub_host)) as hub:
        yield hub
