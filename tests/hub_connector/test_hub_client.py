"""`HubClient` against a real hub."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from covey.errors import CoveyError
from covey.hubclient.client import HubClient, HubRefusal, HubUnreachable
from covey.hubclient.runs import NewGoal
from tests.hub_connector.harness import get_hub_credentials, run_fake_agents

DOC_PATH = Path(__file__).parents[2] / "docs" / "reference" / "hub-client.md"


def test_documented_example_runs(hub_host):
    (example,) = re.findall(r"```python\n(.*?)```", DOC_PATH.read_text(), re.DOTALL)
    environment = os.environ | dict(zip(("HUB", "TOKEN"), get_hub_credentials(hub_host), strict=True))
    with run_fake_agents(hub_host, ["fay"]):
        output = subprocess.check_output([sys.executable, "-c", example], env=environment, timeout=60)
    assert output.strip() == b"some text"


@pytest.mark.anyio
async def test_submit_is_idempotent_and_errors_distinguish_rejection_from_timeout(owner_client):
    first, repeated = [await owner_client.submit(NewGoal(title="Once"), once="key") for _ in range(2)]
    await owner_client.cancel(first.task_id)
    assert first == repeated
    with pytest.raises(HubRefusal) as exc_info:
        await owner_client.task("../../account")
    assert exc_info.value.status == 404

    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        async with HubClient(
            f"http://127.0.0.1:{unresponsive_server.getsockname()[1]}/", timeout=0.05
        ) as hub:
            with pytest.raises(HubUnreachable, match="did not answer"):
                await hub.account()


@pytest.mark.parametrize(
    ("url", "token"), [("ftp://hub", ""), ("http://me:secret@hub", ""), ("http://hub", "a\r\nsecret: b")]
)
def test_invalid_url_or_token_is_rejected_without_being_echoed(url, token):
    with pytest.raises(CoveyError) as error:
        HubClient(url, token)
    assert "secret" not in str(error.value)
