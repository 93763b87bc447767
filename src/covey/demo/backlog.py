"""The backlog demo: agents compete for tasks, one is killed, and each task is still completed once."""

from collections import Counter
from collections.abc import Callable

from covey.demo import primes
from covey.demo.cluster import NODE_LABELS, DemoCluster, start_cluster, wait_until
from covey.errors import CoveyError
from covey.operations.table import ListTasks, SyncHealth

_AGENT_TO_KILL = "cedar/bo"


def run_backlog_demo(print_line: Callable[[str], None]) -> None:
    print_line("Starting three real nodes in temporary directories, on loopback only ...")
    with start_cluster() as cluster:
        print_line(f"Nodes {', '.join(NODE_LABELS)} are connected. Each gets two scripted agents.")
        for label in NODE_LABELS:
            for name in ("al", "bo"):
                cluster.start_agent(label, name, 3600 if f"{label}/{name}" == _AGENT_TO_KILL else 0.25)
        for _ in cluster.agents:
            cluster.wait_for_report()
        tasks = primes.build_tasks()
        print_line(
            f"The job: count the primes below {primes.LIMIT:,}, as {len(tasks)} tasks with dependencies.\n"
        )
        for task in tasks:
            cluster.nodes[NODE_LABELS[0]].call(task)
        completion_counts = _follow_reports(cluster, print_line)
        wait_until(lambda: _has_converged(cluster), "agree")
        total = cluster.nodes[NODE_LABELS[-1]].call(ListTasks(task_id=primes.FINAL_TASK_ID)).tasks[0].result
    expected, duplicate_count = (
        primes.count_primes(0, primes.LIMIT),
        sum(count > 1 for count in completion_counts.values()),
    )
    print_line(
        f"\n{len(completion_counts)} of {len(tasks)} tasks finished, {duplicate_count} done twice, "
        "and the three nodes agree."
    )
    print_line(f"The team's answer is {total:,}; counting directly gives {expected:,}.")
    if (total, len(completion_counts), duplicate_count) != (expected, len(tasks), 0):
        raise CoveyError("The demo's own check failed.")


def _follow_reports(cluster: DemoCluster, print_line: Callable[[str], None]) -> Counter[str]:
    """Print the agents' reports, and count completions per task independently of the nodes' state."""
    completion_counts: Counter[str] = Counter()
    interrupted_task_id = None
    while primes.FINAL_TASK_ID not in completion_counts:
        agent, (step, task_id, *result) = cluster.wait_for_report()
        if step == "finished":
            completion_counts[task_id] += 1
            print_line(f"  {agent:<9} finished {task_id:<9} {int(result[0]):>7,}")
        elif agent == _AGENT_TO_KILL:
            cluster.agents[agent].kill()
            interrupted_task_id = task_id
            print_line(f"  {agent:<9} took {task_id}, and is killed in the middle of it")
        elif task_id == interrupted_task_id:
            print_line(f"  {agent:<9} takes over {task_id}: the dead agent's node gave the lease back")
    return completion_counts


def _has_converged(cluster: DemoCluster) -> bool:
    reports = [node.call(SyncHealth()) for node in cluster.nodes.values()]
    is_finished = not cluster.nodes[NODE_LABELS[-1]].call(ListTasks()).tasks
    return is_finished and len({(r.state_hash, r.claims_hash, r.tasks_hash) for r in reports}) == 1
