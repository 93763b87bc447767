import asyncio

import pytest

pytestmark = pytest.mark.anyio


async def test_single_write_is_sent_immediately_and_burst_is_coalesced(cluster):
    one, other = await cluster.add_connected_members("one", "other")
    agent, stream = one.create_agent(), cluster.streams[one, other]
    await cluster.advance_time(0.1)
    await agent.push_context(key="lone", value=1)
    await asyncio.sleep(0.003)
    assert other.node.state.document.get("lone") == b"1"

    await cluster.advance_time(0.1)
    frames_before = len(stream.written)
    for number in range(40):
        await agent.push_context(key=f"k{number}", value=number)
        await asyncio.sleep(0.001)
    await asyncio.sleep(0.01)
    assert other.node.state.document.size == 41
    assert len(stream.written) - frames_before <= 10
