"""Times a repository run of independent parts against its critical path. Run it from the project's root:

python -m bench.repository_run [--parts 8] [--step-seconds 5] [--check-seconds 1] [--runs 3]

One node hosts the hub, and one worker has a job for each part. The time is from the start to the exit of
`covey swarm --yes --merge`. The critical path is four steps (plan, build, review and summarise) and two
checks (a part, and the merged parts). The first run also creates the worktrees.
"""

import argparse
import asyncio
import contextlib
import json
import subprocess
import tempfile
import time
from pathlib import Path

from covey.hub_connector.membership import read_membership
from covey.hubclient.accounts import Policy
from covey.hubclient.client import HubClient
from tests.support.machines import Machine
from tests.support.repositories import create_repository, run_git

AGENT_SCRIPT = """sleep "$STEP_SECONDS"
case $COVEY_TASK_ID in
*-plan) echo "$PLAN";;
*-review-*) echo '{"score": 90, "feedback": ""}';;
*-part-*) echo done > "$COVEY_TASK_ID";;
*) echo Summary;;
esac"""


async def set_max_parts(machine, part_count):
    membership = read_membership(machine.state_directory)
    async with HubClient(membership.url, membership.token) as hub:
        await hub.call("PUT /a2a/task/swarm-policy", {"maxSubtasks": max(part_count, 2)}, Policy)


def run_benchmark(options):
    critical_seconds = 4 * options.step_seconds + 2 * options.check_seconds
    plan = {"subtasks": [{"title": f"Part {index}", "body": ""} for index in range(options.parts)]}
    with tempfile.TemporaryDirectory() as root, contextlib.ExitStack() as cleanup:
        machine = Machine(root, "node", hub_port=0, hub_embeddings="off")
        files = {f"directory-{index % 20}/file-{index}": f"{index}\n" for index in range(options.files)}
        machine.cwd = create_repository(Path(root, "repository"), files)
        machine.env |= {"STEP_SECONDS": str(options.step_seconds), "PLAN": json.dumps(plan)}
        cleanup.callback(machine.stop_node)
        machine.run_command("init", "--yes", "--check", f"sleep {options.check_seconds}")
        machine.run_command("up", "--hub", "--work")
        asyncio.run(set_max_parts(machine, options.parts))
        arguments = "work", "--jobs", options.parts, "--", "sh", "-c", AGENT_SCRIPT
        worker = cleanup.enter_context(machine.spawn_command(*arguments, stderr=subprocess.PIPE, text=True))
        cleanup.callback(worker.kill)
        for _ in range(options.parts):
            next(line for line in worker.stderr if "waiting." in line)
        for number in range(1, options.runs + 1):
            started_at = time.perf_counter()
            machine.run_command("swarm", f"Goal {number}", "--yes", "--merge")
            seconds = time.perf_counter() - started_at
            assert len(run_git(machine.cwd, "ls-files", "task_*").split()) == number * options.parts
            print(
                f"Run {number}: {seconds:.2f} s, {seconds / critical_seconds - 1:.1%} over the critical path "
                f"of {critical_seconds:g} s"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--parts", type=int, default=8)
    parser.add_argument("--step-seconds", type=float, default=5)
    parser.add_argument("--check-seconds", type=float, default=1)
    parser.add_argument("--files", type=int, default=200)
    parser.add_argument("--runs", type=int, default=3)
    run_benchmark(parser.parse_args())
