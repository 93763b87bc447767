"""Interoperability with EvoMap's unmodified client. It never sends its keys, so Covey's client does."""

import asyncio
import json
import os
from pathlib import Path

import pytest

from covey.hubclient.client import HubClient
from covey.sealed.cipher import JobKeys, encrypt_bytes
from covey.sealed.client import EncryptedBlob, Publisher
from tests.sealed.fakes import UPPERCASE_TOOL
from tests.sealed.test_client import OutcomeCollector
from tests.support.programs import require_program, skip_missing

TEST_DIRECTORY = Path(__file__).parent
NODE_MODULES = TEST_DIRECTORY.parent / "hub/node_modules"


@pytest.fixture
def node(hub_server, owner):
    if not (NODE_MODULES / "@evomap/evolver").exists():
        skip_missing("the npm package @evomap/evolver")
    if not Path("/proc/net/route").exists() or len(Path("/proc/net/route").read_text().splitlines()) > 1:
        skip_missing("a network with only loopback, which bin/test sets up on Linux")
    # With a worker online, the client does not trigger the blobs itself.
    hub_server.create_worker()
    return hub_server.create_node(owner)


@pytest.mark.anyio
async def test_evolver_encrypts_triggers_and_decrypts(hub_server, node, state_directory, tmp_path):
    environment = {
        "PATH": os.environ["PATH"],
        "NODE_PATH": str(NODE_MODULES),
        "HOME": str(tmp_path),
        "EVOLVER_REPO_ROOT": str(tmp_path),
        "A2A_HUB_URL": hub_server.url,
        "EVOMAP_HUB_ALLOW_INSECURE": "1",
        "A2A_NODE_ID": node.id,
        "A2A_NODE_SECRET": node.token,
    }
    arguments, pipe = (
        [require_program("node"), TEST_DIRECTORY / "evolver_driver.js", "olá 😀"],
        asyncio.subprocess.PIPE,
    )
    evolver = await asyncio.create_subprocess_exec(
        *arguments, env=environment, cwd=tmp_path, stdin=pipe, stdout=pipe
    )

    async def read_report():
        async for line in evolver.stdout:
            if line.startswith(b"SAW "):
                return json.loads(line[4:])
        raise EOFError

    class TriggeringObserver(OutcomeCollector):
        def on_progress(self, stage, done, total):
            if stage == "running" and not evolver.stdin.is_closing():
                payload = {
                    "body": node.get_task(f"{job.task_id}-part1")["body"],
                    "resultKey": keys.result.hex(),
                }
                evolver.stdin.write(json.dumps(payload).encode() + b"\n")
                evolver.stdin.close()

    try:
        async with asyncio.timeout(60), HubClient(hub_server.url, node.token) as hub:
            first_report, keys = await read_report(), JobKeys.from_master_key(master_key := os.urandom(32))
            (uploaded,) = node.get(f"/a2a/privacy/blobs/{first_report['taskId']}")["blobs"]
            blob = EncryptedBlob(
                "greeting",
                hub_server.hub.blob_store.read_blob(uploaded["hash"]),
                bytes.fromhex(first_report["key"]),
            )
            publisher, tool = (
                Publisher(hub, state_directory, worker_timeout=60),
                encrypt_bytes(keys.logic, UPPERCASE_TOOL.encode()),
            )
            job = await publisher.submit_encrypted(master_key, tool, [blob], task_id=first_report["taskId"])
            await publisher.finish(job, collector := TriggeringObserver())
            last_report = await read_report()
    finally:
        await evolver.communicate(b"")
    assert collector.outcomes[0].result == "OLÁ 😀"
    assert "csv-stats" in [template["name"] for template in first_report["templates"]]
    assert last_report["params"]["blobIds"] == [last_report["blobId"]]
    assert (last_report["status"]["status"], last_report["status"]["progress"]) == ("completed", 1)
    assert last_report["executed"]["resultHash"] == last_report["resultHash"]
    assert json.loads(last_report["plaintext"].splitlines()[1]) == "OLÁ 😀"
