"""Times transcripts: how soon an event shows, what streaming costs the node, and opening a large one.

Usage: python -m bench.transcripts [latency] [load] [open] [--agents 8] [--rate 200] [--megabytes 100]

Each figure is taken through the real `covey work` and `covey task log`, with the node running.
"""

import argparse
import contextlib
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from covey import Agent

COVEY = [sys.executable, "-m", "covey"]
# Prints its clock `rate` times a second while the file `streaming` exists, until the file `stop` does.
STREAMING_AGENT = """
import os, sys, time
interval, due_at = 1 / float(sys.argv[1]), time.monotonic()
open("ready." + os.environ["COVEY_TASK_ID"], "w").close()
while not os.path.exists("stop"):
    if os.path.exists("streaming"):
        print(f"event {time.time():.6f}", file=sys.stderr, flush=True)
        due_at += interval
    else:
        due_at = time.monotonic() + 0.1
    time.sleep(max(0, due_at - time.monotonic()))
"""
FLOODING_AGENT = """
import sys
for index in range(int(sys.argv[1]) * 10_000):
    sys.stderr.write(f"{index:099}\\n")
sys.stderr.write("last line\\n")
"""


@contextlib.contextmanager
def start_node():
    """Yield a working directory, and an agent on a new node."""
    with tempfile.TemporaryDirectory(prefix="covey-bench-") as name:
        directory = Path(name)
        os.environ |= {"COVEY_CONFIG_DIR": str(directory / "state"), "COVEY_NETWORK": "local"}
        try:
            with Agent("planner", cwd=directory) as planner:
                yield directory, planner
        finally:
            subprocess.run([*COVEY, "stop"], capture_output=True, check=True)


@contextlib.contextmanager
def start_streaming_agents(directory, planner, agent_count, rate):
    for index in range(agent_count):
        planner.add_task("Stream", task_id=f"task{index}")
    command = [*COVEY, "work", "--until-empty", "-j", str(agent_count), "--"]
    command += [sys.executable, "-c", STREAMING_AGENT, str(rate)]
    with subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) as worker:
        try:
            while len(list(directory.glob("ready.*"))) < agent_count:
                assert worker.poll() is None, "the worker exited"
                time.sleep(0.05)
            yield
        finally:
            (directory / "stop").touch()


def measure_latency(options):
    """From an agent's write to its line on the stdout of `covey task log -f`."""
    with (
        start_node() as (directory, planner),
        start_streaming_agents(directory, planner, 1, options.rate),
        subprocess.Popen(
            [*COVEY, "task", "log", "-f", "task0"], stdout=subprocess.PIPE, text=True
        ) as follower,
    ):
        follower.stdout.readline()
        (directory / "streaming").touch()
        delays_ms = []
        for line in follower.stdout:
            if match := re.search(r"event (\d+\.\d{6})", line):
                delays_ms.append((time.time() - float(match[1])) * 1000)
            if len(delays_ms) == options.events:
                (directory / "stop").touch()
    delays_ms = sorted(delays_ms[: options.events])
    print(
        f"An event shows in `task log -f` after {statistics.median(delays_ms):.0f} ms (median), "
        f"{delays_ms[len(delays_ms) * 99 // 100]:.0f} ms (p99) and {delays_ms[-1]:.0f} ms (maximum)"
    )


def count_writes_per_second(planner, seconds):
    started_at, write_count = time.perf_counter(), 0
    while (elapsed_seconds := time.perf_counter() - started_at) < seconds:
        write_count += 1
        planner.set("counter", write_count)
    return write_count / elapsed_seconds


def measure_load(options):
    """Silent and streaming rounds alternate, so that a drift in the machine's speed affects both alike."""
    silent_rates, streaming_rates = [], []
    with start_node() as (directory, planner):
        with start_streaming_agents(directory, planner, options.agents, options.rate):
            for _ in range(options.rounds):
                silent_rates.append(count_writes_per_second(planner, options.seconds))
                (directory / "streaming").touch()
                time.sleep(0.1)
                streaming_rates.append(count_writes_per_second(planner, options.seconds))
                (directory / "streaming").unlink()
        event_count = sum(
            path.read_bytes().count(b"event 1") for path in directory.glob("state/transcripts/*")
        )
    silent_rate, streaming_rate = statistics.median(silent_rates), statistics.median(streaming_rates)
    print(
        f"The node does {silent_rate:,.0f} writes a second beside {options.agents} silent agents, and "
        f"{streaming_rate:,.0f} while each streams {options.rate} events a second: "
        f"{1 - streaming_rate / silent_rate:.0%} fewer ({event_count:,} events were stored)"
    )


def run_log_command(*arguments):
    """Return the seconds that `covey task log` takes, and its peak memory in MB, sampled as it prints."""
    started_at, peak_bytes, output_end = time.perf_counter(), 0, b""
    command = [*COVEY, "task", "log", "large", *arguments]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while chunk := process.stdout.read1(1 << 20):
            output_end = (output_end + chunk)[-2000:]
            with contextlib.suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
    assert b"last line" in output_end, output_end
    return time.perf_counter() - started_at, peak_bytes / 1e6


def measure_opening(options):
    with start_node() as (directory, planner):
        planner.add_task("Flood", task_id="large")
        agent_command = [sys.executable, "-c", FLOODING_AGENT, str(options.megabytes)]
        subprocess.run(
            [*COVEY, "work", "--until-empty", "--", *agent_command],
            cwd=directory,
            capture_output=True,
            check=True,
        )
        (path,) = directory.glob("state/transcripts/*")
        seconds, megabytes = zip(*(run_log_command() for _ in range(options.rounds)), strict=True)
        print(
            f"A transcript of {path.stat().st_size / 1e6:.0f} MB opens at its end in "
            f"{statistics.median(seconds) * 1000:.0f} ms and {max(megabytes):.0f} MB"
        )
        print("Printing all of it takes {:.1f} s and {:.0f} MB".format(*run_log_command("--all")))


def main():
    measurements = {"latency": measure_latency, "load": measure_load, "open": measure_opening}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(measurements))
    parser.add_argument("--agents", type=int, default=8)
    parser.add_argument("--rate", type=int, default=200, help="events a second from each agent")
    parser.add_argument("--events", type=int, default=1000, help="how many are timed")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--seconds", type=float, default=2, help="the length of a round of writes")
    parser.add_argument("--megabytes", type=int, default=100)
    options = parser.parse_args()
    for name in options.names or measurements:
        measurements[name](options)


if __name__ == "__main__":
    main()
