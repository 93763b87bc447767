"""EvoMap's own client as its users run it: the loop, with its event stream, and the proxy."""

import contextlib
import json
import os
import signal
import socket
import subprocess
from pathlib import Path

import httpx2
import pytest

from tests.hub.harness import ApiClient, build_bundle
from tests.support.programs import require_program, skip_missing
from tests.support.waiting import wait_until

EVOLVER = Path(__file__).parent / "node_modules/@evomap/evolver/index.js"


class Evolver:
    """Runs Evolver with a temporary repository and HOME, since it modifies both."""

    def __init__(self, home, url, **variables):
        self.home, self.repository = home, home / "repository"
        self.repository.mkdir(parents=True)
        self.environment = variables | {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "EVOLVER_REPO_ROOT": str(self.repository),
            "A2A_HUB_URL": url,
            "EVOMAP_HUB_ALLOW_INSECURE": "1",
            "EVOLVER_VALIDATOR_ENABLED": "0",
            "EVOLVER_AUTO_ISSUE": "false",
            "EVOLVER_ATP": "off",
            "EVOLVE_LOAD_MAX": "1000",
        }
        (self.repository / "app.js").write_text("1;\n")
        for arguments in ("init", "add .", "-c user.name=test -c user.email= commit -m Begin"):
            self.run_command(require_program("git"), *arguments.split())

    def run_command(self, *command):
        process_options = {"env": self.environment, "cwd": self.repository}
        return subprocess.run(command, capture_output=True, text=True, timeout=30, **process_options).stdout

    def read_log(self):
        return (self.home / "log").read_text()

    @contextlib.contextmanager
    def run_loop(self):
        command = [require_program("node"), EVOLVER, "--loop"]
        process_options = {"env": self.environment, "cwd": self.repository, "start_new_session": True}
        with (
            (self.home / "log").open("w") as log,
            subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **process_options
            ) as process,
        ):
            try:
                yield
            finally:
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def hub_server(start_sqlite_hub):
    if not EVOLVER.exists():
        skip_missing("the npm package @evomap/evolver")
    if not Path("/proc/net/route").exists() or len(Path("/proc/net/route").read_text().splitlines()) > 1:
        skip_missing("a network with only loopback, which bin/test sets up on Linux")
    return start_sqlite_hub(open_registration=True)


def test_loop_claims_bounty_follows_stream_and_keeps_its_change(hub_server, tmp_path):
    node, task = (
        hub_server.create_node(),
        hub_server.admin.create_bounty(signals="memory_missing,user_missing"),
    )
    evolver = Evolver(tmp_path / "home", hub_server.url, A2A_NODE_ID=node.id, A2A_NODE_SECRET=node.token)
    with evolver.run_loop():
        wait_until(
            lambda: "sessions_spawn(" in evolver.read_log() and "Event stream connected" in evolver.read_log()
        )
        assert hub_server.admin.get_task(task)["claimed_by"] == node.id
        wait_until(lambda: not node.post("/a2a/heartbeat")["has_pending_events"])
        assert node.get_event_payloads("task_assigned")
        (evolver.repository / "app.js").write_text("2;\n")
        assert "[SOLIDIFY] SUCCESS" in evolver.run_command(require_program("node"), EVOLVER, "solidify")
    assert (evolver.repository / "app.js").read_text() == "2;\n"


def test_proxy_publishes_searches_and_works_in_session(hub_server, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = str(spare.getsockname()[1])
    evolver = Evolver(
        tmp_path / "home",
        hub_server.url,
        EVOMAP_PROXY="1",
        EVOMAP_PROXY_PORT=port,
        ANTHROPIC_MODEL="claude-opus-4",
    )
    host, assets = hub_server.create_node(), build_bundle()
    host.send_envelope("publish", assets=assets)
    session = host.post("/a2a/session/create")["session_id"]
    with evolver.run_loop(), httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
        wait_until(lambda: "[Proxy] Started" in evolver.read_log())
        proxy = ApiClient(
            http, json.loads((evolver.home / ".evolver/settings.json").read_text())["proxy"]["token"]
        )
        proxy_node_id = proxy.get("/proxy/status")["node_id"]
        assert host.get(f"/a2a/nodes/{proxy_node_id}")["model_tier"] == 4
        assert proxy.post("/asset/submit", assets=[build_bundle("SlowBuild")[1]])["published"] == 1
        search_results = proxy.post("/asset/search", signals=["DiskFull"])["assets"]
        assert {row["asset_id"] for row in search_results} == {asset["asset_id"] for asset in assets}
        host.post("/a2a/dm", recipient_node_id=proxy_node_id, content="Welcome")
        assert proxy.get("/proxy/hub-status") == {"pending_count": 1}

        bounty = hub_server.admin.create_bounty()
        proxy.post("/task/claim", task_id=bounty)
        proxy.post("/task/complete", task_id=bounty, asset_id=assets[1]["asset_id"])
        proxy.post("/session/join", session_id=session)
        proxy.post(
            "/session/delegate", session_id=session, to_node_id=proxy_node_id, title="Fix it", role="builder"
        )
        result = {"task_id": f"{session}-part-01", "result_asset_id": assets[1]["asset_id"]}
        proxy.post("/session/submit", session_id=session, **result)
        wait_until(lambda: proxy.post("/mailbox/poll", type="session_submit_result")["messages"])
    assert hub_server.admin.get_task(bounty)["phase"] == "awaiting_acceptance"
    (board_task,) = host.get("/a2a/session/board", session_id=session)["tasks"]
    assert (board_task["status"], board_task["assignee"], board_task["description"]) == (
        "completed",
        proxy_node_id,
        "Role: builder\n\nFix it",
    )
