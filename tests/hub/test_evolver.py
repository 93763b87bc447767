"""EvoMap's own client, unmodified. .ci/run has the npm command that installs it."""

import json
import os
import subprocess
from pathlib import Path

from tests.hub.harness import build_bundle
from tests.support.programs import require_program, skip_missing

TEST_DIRECTORY = Path(__file__).parent


def test_evolver_client_works_against_hub(start_hub, tmp_path):
    if not (TEST_DIRECTORY / "node_modules/@evomap/evolver").exists():
        skip_missing("the npm package @evomap/evolver")
    if not Path("/proc/net/route").exists() or len(Path("/proc/net/route").read_text().splitlines()) > 1:
        skip_missing("a network with only loopback, which bin/test sets up on Linux")
    hub_server = start_hub(open_registration=True)
    bounties = [
        hub_server.admin.create_bounty(signals="DiskFull"),
        hub_server.admin.create_bounty(execution_mode="open"),
    ]
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "EVOLVER_REPO_ROOT": str(tmp_path),
        "A2A_HUB_URL": hub_server.url,
        "EVOMAP_HUB_ALLOW_INSECURE": "1",
        "A2A_NODE_ID": "node_0123456789ab",
        "WORKER_ENABLED": "1",
        "EVOLVER_VALIDATOR_ENABLED": "0",
        "EVOLVER_AUTO_ISSUE": "false",
    }
    command = [
        require_program("node"),
        TEST_DIRECTORY / "evolver_driver.js",
        json.dumps(build_bundle(note="é😀", tiny=1e-7)),
    ]
    result = subprocess.run(
        command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=30
    )
    assert result.returncode == 0, result.stderr[-2000:]
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["hello"]["ok"]
    assert report["heartbeat"]["ok"]
    assert report["published"]["response"]["payload"]["decision"] == "accept"
    assert sorted(asset["type"] for asset in report["fetched"]) == ["Capsule", "Gene"]
    assert (report["claimed"], report["completed"], report["worked"]["ok"]) == (True, True, True)
    assert [hub_server.admin.get_task(task)["phase"] for task in bounties] == [
        "awaiting_acceptance",
        "settled",
    ]
    assert "task_assigned" in [event["type"] for event in report["events"]]
