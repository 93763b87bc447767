"""Times each common command, each Python call and the worker, on an empty node and on a full one.

Usage: python bench/commands.py [--runs 15] [--tasks 10000]

A command's time is from starting its process to its exit, with the node running. All times are medians.
"""

import argparse
import contextlib
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from covey import Agent
from covey.operations.table import AskPeer

COVEY = shutil.which("covey", path=sysconfig.get_path("scripts")) or "covey"
TARGET_MS = 150

Times = dict[str, float]
_counter = itertools.count()


def run_covey(*arguments: object, cwd: str = ".") -> None:
    subprocess.run([COVEY, *map(str, arguments)], cwd=cwd, check=True, capture_output=True)


def measure_ms(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - start) * 1000


def measure_median_ms(
    runs: int, action: Callable[..., object], prepare: Callable[[], object] | None = None
) -> float:
    """Return the median time of `action`. `prepare` runs untimed before each run, and its result is passed to
    `action`.
    """
    return statistics.median(measure_ms(action, *([prepare()] if prepare else [])) for _ in range(runs))


@contextlib.contextmanager
def run_responder_agent() -> Iterator[None]:
    with Agent("oracle") as oracle, Agent("closer") as closer:

        def answer_questions() -> None:
            while not any(mail.text == "Stop." for mail in inbox):
                inbox[:] = oracle.inbox(wait=60)
                for question in (mail for mail in inbox if mail.intent == "ask"):
                    oracle.reply(question, "Yes.")

        inbox: list = []
        thread = threading.Thread(target=answer_questions)
        thread.start()
        try:
            yield
        finally:
            closer.say("Stop.", to="oracle")
            thread.join()


def write_task_file(suffix: str, count: int) -> Path:
    """Write `count` tasks in the format of `suffix`. Each depends on two earlier ones."""
    batch = next(_counter)
    rows = [
        (f"b{batch}-{n}", f"Step {n} of plan {batch}", [f"b{batch}-{m}" for m in {n // 2, n // 3} - {n}])
        for n in range(count)
    ]
    if suffix == "md":
        lines = [
            f"- [ ] {title}\n  id: {name}\n  after: {', '.join(deps) or '-'}" for name, title, deps in rows
        ]
    elif suffix == "csv":
        lines = ["id,title,after", *(f"{name},{title},{';'.join(deps)}" for name, title, deps in rows)]
    else:
        lines = [json.dumps({"id": name, "title": title, "after": deps}) for name, title, deps in rows]
    path = Path(f"plan{batch}.{suffix}")
    path.write_text("\n".join(lines))
    return path


def time_commands(agent: Agent, runs: int) -> Times:
    def create_task() -> str:
        return agent.add_task("Sample", needs="nobody").task_id

    def send_mail() -> None:
        agent.say("Hello.", to="human")

    existing_task = create_task()
    times = {
        "python -c pass (the floor)": measure_median_ms(
            runs, lambda: subprocess.run([sys.executable, "-c", "pass"])
        ),
        "set": measure_median_ms(runs, lambda: run_covey("set", "plan", "B")),
        "get": measure_median_ms(runs, lambda: run_covey("get", "plan")),
        "task list": measure_median_ms(runs, lambda: run_covey("task", "list")),
        "task list --json": measure_median_ms(runs, lambda: run_covey("task", "list", "--json")),
        "task add": measure_median_ms(runs, lambda: run_covey("task", "add", "Sample", "--needs", "nobody")),
        "task show": measure_median_ms(runs, lambda: run_covey("task", "show", existing_task)),
        "task edit": measure_median_ms(
            runs, lambda: run_covey("task", "edit", existing_task, "-p", next(_counter) % 10)
        ),
        "task cancel": measure_median_ms(runs, lambda task: run_covey("task", "cancel", task), create_task),
        "say": measure_median_ms(runs, lambda: run_covey("say", "Hello.", "--to", "oracle")),
        "ask": measure_median_ms(runs, lambda: run_covey("ask", "oracle", "Ready?")),
        "inbox": measure_median_ms(runs, lambda _: run_covey("inbox"), send_mail),
        "agents": measure_median_ms(runs, lambda: run_covey("agents")),
        "completion": measure_median_ms(runs, lambda: run_covey("completion", "bash")),
    }
    for suffix in ("md", "csv", "jsonl"):
        times[f"task add --file, 12 tasks, {suffix}"] = measure_median_ms(
            runs,
            lambda path: run_covey("task", "add", "--needs", "nobody", "--file", path),
            lambda suffix=suffix: write_task_file(suffix, 12),
        )
    return {f"covey {name}" if "floor" not in name else name: ms for name, ms in times.items()}


def time_api(agent: Agent, runs: int) -> Times:
    def add_task() -> object:
        return agent.add_task("Sample", needs="api")

    def add_and_claim_task() -> object:
        return add_task() and agent.next_task(capability="api")

    def generate_name() -> str:
        return f"name{next(_counter)}"

    def build_setup(action: Callable[[str], object]) -> Callable[[], str]:
        def prepare() -> str:
            action(name := generate_name())
            return name

        return prepare

    def receive_question() -> object:
        other.call(AskPeer(node_id=agent.address, question="Ready?"))
        return agent.inbox()[-1]

    existing_task, large_result = agent.add_task("Sample", needs="nobody"), os.urandom(500_000).hex()
    with Agent("other") as other:
        calls = {
            "Agent(), close": (lambda: Agent("passing").close(),),
            "announce": (lambda: agent.announce("bench", "api"),),
            "agents": (agent.agents,),
            "set": (lambda name: agent.set(name, {"n": 1}), generate_name),
            "get": (lambda: agent.get("plan"),),
            "state": (lambda: agent.state("plan"),),
            "delete": (agent.delete, build_setup(lambda name: agent.set(name, 1))),
            "set_add": (lambda name: agent.set_add(name, 1), generate_name),
            "set_remove": (
                lambda name: agent.set_remove(name, 1),
                build_setup(lambda name: agent.set_add(name, 1)),
            ),
            "tasks": (agent.tasks,),
            "task": (lambda: agent.task(existing_task),),
            "add_task": (add_task,),
            "update_task": (lambda name: agent.update_task(existing_task, progress=name), generate_name),
            "next_task": (lambda _: agent.next_task(capability="api"), add_task),
            "complete": (lambda task: agent.complete(task, "done"), add_and_claim_task),
            "complete, 1 MB": (
                lambda task: agent.complete(task, large_result + generate_name()),
                add_and_claim_task,
            ),
            "fail": (lambda task: agent.fail(task, "no", requeue=False), add_and_claim_task),
            "cancel": (agent.cancel, add_task),
            "claim": (agent.claim, generate_name),
            "release": (agent.release, build_setup(agent.claim)),
            "reserve_files": (agent.reserve_files, generate_name),
            "release_files": (agent.release_files, build_setup(agent.reserve_files)),
            "say": (lambda: agent.say("Hello.", to="other"),),
            "ask": (lambda: agent.ask("oracle", "Ready?"),),
            "inbox": (lambda _: agent.inbox(), lambda: other.say("Hello.", to=agent.address)),
            "reply": (lambda question: agent.reply(question, "Yes."), receive_question),
            "events": (lambda _: agent.events(), lambda: other.set("plan", generate_name())),
        }
        return {
            name if "(" in name else f"Agent.{name}": measure_median_ms(runs, *call)
            for name, call in calls.items()
        }


def time_worker(agent: Agent) -> Times:
    """Time `covey work --until-empty` per task of a dependency graph, including startup."""
    command, times = shutil.which("cat") or "sort", {}
    repository = tempfile.mkdtemp(dir=".")
    for step in (
        ["init"],
        ["-c", "user.name=Bench", "-c", "user.email=", "commit", "--allow-empty", "-m", "."],
    ):
        subprocess.run(["git", "-C", repository, *step], check=True, capture_output=True)
    for options, count in (([], 100), (["--jobs", "4"], 100), (["--worktree"], 30)):
        run_covey("task", "add", "--needs", "work", "--file", plan := write_task_file("csv", count))
        arguments = [
            "work",
            "--can",
            "work",
            "--until-empty",
            *options,
            "--",
            command,
            str(Path(".empty").resolve()),
        ]
        elapsed = measure_ms(lambda arguments=arguments: run_covey(*arguments, cwd=repository))
        assert agent.task(f"b{plan.stem.removeprefix('plan')}-{count - 1}").status == "done"
        times[" ".join(["covey work", *options]) + ", a task"] = elapsed / count
    return times


def run_benchmarks(runs: int, task_count: int) -> Times:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.update(COVEY_CONFIG_DIR=os.path.join(scratch, "state"), COVEY_NETWORK="local")
        Path(".empty").touch()
        try:
            with Agent("bench", capabilities="api") as agent, run_responder_agent():
                times = {}
                if task_count:
                    fill_ms = measure_ms(
                        run_covey,
                        "task",
                        "add",
                        "--needs",
                        "nobody",
                        "-f",
                        write_task_file("csv", task_count),
                    )
                    times["covey task add --file, a task"] = fill_ms / task_count
                    for number in range(task_count):
                        agent.set(f"key/{number}", {"number": number})
                return time_worker(agent) | time_commands(agent, runs) | time_api(agent, runs) | times
        finally:
            run_covey("stop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--tasks", type=int, default=10_000, help="open tasks and keys on the full node")
    options = parser.parse_args()
    for name in [
        name
        for name in os.environ
        if name.startswith(("COVEY_", "P2PA_", "PYTHONDONTWRITE"))
        # An installed Covey has cached bytecode.
    ]:
        del os.environ[name]
    os.environ["COVEY_NOTIFY_DESKTOP"] = "false"
    empty, full = run_benchmarks(options.runs, 0), run_benchmarks(options.runs, options.tasks)
    print(f"| Milliseconds | Empty node | {options.tasks:,} tasks and keys |\n|---|--:|--:|")
    for name, loaded in full.items():
        print(f"| `{name}` | {f'{empty[name]:.2f}' if name in empty else ''} | {loaded:.2f} |")
    slow = [
        name
        for name, ms in full.items()
        if name.startswith("covey")
        and not name.endswith(", a task")
        and max(ms, empty.get(name, 0)) > TARGET_MS
    ]
    print(f"\nOver the goal of {TARGET_MS} ms: {'; '.join(slow) or 'none'}.")


if __name__ == "__main__":
    main()
