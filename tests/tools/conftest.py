import pytest

from tests.support.virtual_time import anyio_backend as anyio_backend


@pytest.fixture
async def team(cluster):
    first, second = await cluster.add_connected_members("one", "other")
    agents = first.create_agent("ada"), second.create_agent("bob")
    await cluster.advance_time()
    return agents
