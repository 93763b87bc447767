"""One goal on three hosts that share only a LAN."""

import json
import subprocess
import sys
from decimal import Decimal

import psutil

from covey.demo import swarm_agent
from tests.hub_connector import sales_agent
from tests.hub_connector.harness import HUB_SETTINGS, get_hub_status, get_join_arguments
from tests.hub_connector.sales import GOAL, write_sales_files
from tests.net.virtual_lan import create_virtual_lan
from tests.support.programs import COVEY_EXECUTABLE
from tests.support.repositories import commit_files, create_repository, run_git
from tests.support.waiting import wait_until

# A builder creates a marker file, then blocks until the test creates the file `go`.
AGENT_SCRIPT = """if grep -q '"role":"builder"' "$COVEY_TASK_FILE"; then
    touch "began-$COVEY_AGENT"; until [ -e go ]; do sleep 0.05; done
fi; exec "$0" -P "$@"
"""
SALES_AGENT = "sh", "-c", AGENT_SCRIPT, sys.executable, sales_agent.__file__
# Each builder blocks until all three machines have a part.
REPOSITORY_AGENT_SCRIPT = """if grep -q '"role":"builder"' "$COVEY_TASK_FILE"; then
    touch "$HOME/began"; until [ -e "$HOME/go" ]; do sleep 0.05; done
fi; exec "$0" -P -m covey.demo.swarm_agent"""


def start_process(lan, host, *arguments, **pipes):
    command = [*host._namespace.command_prefix, COVEY_EXECUTABLE, *arguments]
    process = lan.exit_stack.enter_context(subprocess.Popen(command, env=host.env, cwd=host.cwd, **pipes))
    lan.exit_stack.callback(process.kill)
    return process


def create_hosts(lan):
    """Return three hosts, each with its own home. The first shares its hub with the others."""
    ash, *guests = hosts = [lan.add_host(name, **HUB_SETTINGS) for name in ("ash", "birch", "cedar")]
    for host in hosts:
        host.cwd = lan.root / f"{host.label}-home"
        host.cwd.mkdir()
        host.env |= {"HOME": str(host.cwd), "TMPDIR": str(host.cwd)}
    ash.run_command("up", "--hub", "--work")
    join_arguments = get_join_arguments(ash)
    for guest in guests:
        guest.redeem_invite_from(ash)
        guest.run_command(*join_arguments)
    return hosts


def test_goal_is_reworked_and_paid_after_worker_and_hub_are_killed(tmp_path):
    with create_virtual_lan(tmp_path) as lan:
        ash, birch, cedar = hosts = create_hosts(lan)
        hub = psutil.Process(get_hub_status(ash).pid)
        assert {connection.laddr.ip for connection in hub.net_connections("tcp")} <= {"127.0.0.1"}
        for host in hosts:
            start_process(lan, host, "work", "--", *SALES_AGENT)
        killed_worker = start_process(lan, birch, "work", "--as", "doomed", "--", *SALES_AGENT)
        totals = write_sales_files(cedar.cwd)
        options = "--file", "sales", "--bounty", "100", "--out", "out", "--yes", "--json"
        swarm = start_process(lan, cedar, "swarm", GOAL, *options, stdout=subprocess.PIPE)

        wait_until(lambda: len(list(tmp_path.glob("*-home/began-*"))) == 4, 60)
        hub.kill()
        killed_worker.kill()
        for host in hosts:
            (host.cwd / "go").touch()
        run = json.loads(swarm.communicate(timeout=90)[0])["run"]
        assert get_hub_status(ash).pid != hub.pid

    assert (run["status"], run["answer"]) == ("settled", f"Net sales: {sum(totals.values())}")
    assert {path.stem: Decimal(path.read_text()) for path in (cedar.cwd / "out/totals").iterdir()} == totals
    timeline = [(entry["type"], entry["payload"]) for entry in run["timeline"]]
    built = [
        payload
        for event_type, payload in timeline
        if event_type == "subtask_completed" and payload["role"] == "builder"
    ]
    assert (len(built), len({payload["node_id"] for payload in built}), run["iteration"]) == (7, 3, 2)
    assert [payload["reason"] for event_type, payload in timeline if event_type == "subtask_failover"] == [
        "Its agent has gone."
    ]
    assert {"planner", "builder", "reviewer", "aggregator"} <= {payout["role"] for payout in run["payouts"]}
    assert round(sum(payout["amount"] for payout in run["payouts"] if payout["node_id"])) == 100


def test_repository_run_is_merged_after_a_machine_leaves_and_the_hub_restarts(tmp_path):
    origin = create_repository(tmp_path / "origin", swarm_agent.INITIAL_FILES)
    check = " ".join([sys.executable, *swarm_agent.CHECK_ARGUMENTS])
    with create_virtual_lan(tmp_path) as lan:
        ash, birch, cedar = hosts = create_hosts(lan)
        workers = {}
        for host in hosts:
            run_git(host.cwd, "clone", "--no-local", origin, "shop")
            host.cwd /= "shop"
            run_git(host.cwd, "remote", "remove", "origin")
            host.run_command("init", "--yes", "--check", check)
            arguments = "work", "--", "sh", "-c", REPOSITORY_AGENT_SCRIPT, sys.executable
            workers[host] = start_process(lan, host, *arguments, stderr=subprocess.PIPE, text=True)
        commit_files(cedar.cwd, {"NOTES": "Only cedar has this commit.\n"})
        options = "--merge", "--yes", "--json"
        swarm = start_process(lan, cedar, "swarm", swarm_agent.GOAL, *options, stdout=subprocess.PIPE)

        wait_until(lambda: len(list(tmp_path.glob("*-home/began"))) == 3, 60)
        (birch.cwd.parent / "go").touch()
        assert any("-part-" in line and "done in" in line for line in workers[birch].stderr)
        workers[birch].kill()
        birch.run_command("hub", "leave")
        birch.detach_from_bridge()
        (hub := psutil.Process(get_hub_status(ash).pid)).kill()
        for host in (ash, cedar):
            (host.cwd.parent / "go").touch()
        output = json.loads(swarm.communicate(timeout=120)[0])
        assert (swarm.returncode, get_hub_status(ash).pid != hub.pid) == (0, True)

    builder_ids = [
        entry["payload"]["node_id"]
        for entry in output["run"]["timeline"]
        if entry["type"] == "subtask_completed" and entry["payload"]["role"] == "builder"
    ]
    assert (len(builder_ids), len(set(builder_ids))) == (4, 3)
    assert run_git(cedar.cwd, "rev-parse", "main") == output["merge"]["head"]
    changes = run_git(cedar.cwd, "diff", "--name-status", "-M", output["run"]["repository"]["base"], "main")
    assert {"R100\tfmt.py\treceipt.py", "D\tlegacy.py", "M\tshop.py"} <= set(changes.splitlines())
    script = "import shop; print(shop.compute_total([40]), shop.compute_total([200]))"
    assert subprocess.check_output([sys.executable, "-c", script], cwd=cedar.cwd, text=True) == "49 220\n"
    subprocess.run(check.split(), cwd=cedar.cwd, check=True, capture_output=True)
