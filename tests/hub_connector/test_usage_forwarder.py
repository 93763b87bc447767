"""An attempt's usage reaches the hub, also if that does not answer at first."""

import psutil
import pytest

from covey.hubclient.runs import NewGoal
from covey.operations.table import NextTask
from covey.operations.usage import RecordUsage
from covey.protocol.usage import AttemptRecord, Usage
from tests.hub_connector.harness import get_hub_status
from tests.support.waiting import wait_until_async

pytestmark = [pytest.mark.anyio, pytest.mark.posix]


async def test_latest_report_is_delivered_after_an_outage(hub_host, owner_client):
    run_id = (await owner_client.submit(NewGoal(title="Count it", strategy="single"))).task_id
    hub_process = psutil.Process(get_hub_status(hub_host).pid)

    async def has_latest_report():
        return (await owner_client.run(run_id)).spending.usage == Usage(input_tokens=200)

    with hub_host.open_client("metered", attach=True) as agent:
        task_id = agent.call(NextTask(wait_seconds=30)).task.task_id
        hub_process.suspend()
        try:
            for token_count in (100, 200):
                record = AttemptRecord(started_at=1, agent="agent", days={"2027-01-09": Usage(token_count)})
                assert (
                    agent.call(RecordUsage(task_id=task_id, attempt_id="a" * 16, record=record)).status
                    is None
                )
        finally:
            hub_process.resume()
        await wait_until_async(has_latest_report)
        await owner_client.cancel(run_id)
