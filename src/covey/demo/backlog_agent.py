"""A scripted agent: `python -m covey.demo.backlog_agent DIRECTORY NAME SECONDS`. Prints each step."""

import sys
import time

from covey.client.rpc import RpcClient
from covey.config.state_directory import StateDirectory
from covey.demo.primes import count_primes
from covey.operations.table import AnnounceSelf, CompleteTask, NextTask


def run_agent(state_directory: StateDirectory, name: str, seconds_per_task: float) -> None:
    with RpcClient(
        state_directory, name, attach=True, working_directory=state_directory.path, start_node=False
    ) as client:
        client.call(AnnounceSelf(role="counter"))
        print("ready", flush=True)
        while True:
            if task := client.call(NextTask(wait_seconds=30)).task:
                print("took", task.task_id, flush=True)
                time.sleep(seconds_per_task)
                if task.dependencies:
                    result = sum(dependency.result for dependency in task.dependencies)
                else:
                    result = count_primes(*map(int, task.detail.split()))
                print("finished", task.task_id, result, flush=True)
                client.call(CompleteTask(task_id=task.task_id, result=result))


if __name__ == "__main__":
    run_agent(StateDirectory(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
