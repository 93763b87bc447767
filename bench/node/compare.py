"""Compares Covey with P2PA in one run: `python -m bench.node.compare --p2pa "COMMAND"`.

COMMAND runs P2PA's command line. Run this on Linux with only loopback, and P2PA's DHT on it.
"""

import argparse
import contextlib
import json
import os
import shlex
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import psutil

from bench.node.harness import COVEY, Machine, McpClient, create_machines, measure_ms, print_table, wait_until

KEY_COUNT = 5_000
BLOCK_DELAY_SECONDS = 0.45
"""Between blocks of 20 samples: P2PA disconnects a peer that averages over 100 frames a second."""

TARGET_RATIOS = {
    "Write, small document, peer connected (ms)": 2,
    "Write to the peer's agent waking (ms)": 2,
    "Ask and reply (ms)": 2,
    "Claim, peer connected (ms)": 100,
    "Write at 5,000 keys (ms)": 100,
    "Write to waking at 5,000 keys (ms)": 40,
    "Restart to caught up, 1 of 5,000 keys changed (ms)": 5,
    "Traffic for that catch-up (KB)": 100,
    "First agent's start to its first result (ms)": 2,
    "A further agent's start to its first result (ms)": 40,
    "Memory with one agent and a peer, all processes (MB)": 3,
}
WRITE, WAKE, ASK, CLAIM, BIG_WRITE, BIG_WAKE, RESTART, TRAFFIC, FIRST, FURTHER, MEMORY = TARGET_RATIOS


class MachinePair:
    """Two paired machines with one agent each. Each `measure_` method takes one sample."""

    def __init__(self, program: list[str], local: Machine, remote: Machine, delay_seconds: float) -> None:
        self.program, self.local, self.remote, self.delay_seconds = program, local, remote, delay_seconds
        self.ada = local.start_agent()
        # P2PA nodes that start together can miss each other on the DHT for ten minutes.
        time.sleep(6)
        self.bob = remote.start_agent()
        self.serial = 0
        (local.home / "probe").write_bytes(bytes(20_000))
        wait_until(
            lambda: self.ada.get_health()["connectedPeers"] and self.bob.get_health()["connectedPeers"]
        )
        self.bob_id = self.bob.get_health()["nodeId"]

    def measure_write(self) -> float:
        self.serial += 1
        return measure_ms(
            lambda: self.ada.call_tool("push_context", key="probe", value=f"value {self.serial}")
        )

    def measure_wake(self) -> float:
        self.serial += 1
        self._start_event_wait(self.bob)
        self.ada.start_call("push_context", key="probe", value=f"value {(started_at := time.perf_counter())}")
        assert "probe" in self.bob.finish_call()
        elapsed = time.perf_counter() - started_at
        self.ada.finish_call()
        return elapsed * 1000

    def measure_ask(self) -> float:
        self._start_event_wait(self.ada, self.bob)
        started_at = time.perf_counter()
        self.ada.start_call("ask_peer", node_id=self.bob_id, question="Ready?")
        (question,) = json.loads(self.bob.finish_call())["events"]
        self.bob.start_call("reply_to_peer", to=question["from"], corr=question["corr"], answer="Yes")
        answers = self.ada.finish_call() + self.ada.finish_call()
        elapsed = time.perf_counter() - started_at
        assert "Yes" in answers
        self.bob.finish_call()
        return elapsed * 1000

    def measure_ping(self) -> float:
        return measure_ms(lambda: self.ada.send_request("ping"))

    def measure_fsync(self) -> float:
        """Measure the disk's own cost of a durable write."""
        with open(self.local.home / "probe", "r+b", buffering=0) as probe:
            probe.write(bytes(20_000))
            return measure_ms(lambda: os.fdatasync(probe.fileno()))

    def measure_claim(self) -> float:
        self.serial += 1
        return measure_ms(lambda: self.ada.call_tool("claim_task", task_id=f"job-{self.serial}"))

    def fill_keys(self) -> None:
        for start in range(0, KEY_COUNT, 500):
            values = {
                f"key/{number}": {"note": "x" * 100, "number": number} for number in range(start, start + 500)
            }
            self.ada.call_tool("override_context", values=json.dumps(values))
        wait_until(lambda: self.bob.get_health()["keys"] >= KEY_COUNT, interval_seconds=0.2)

    def measure_restart(self) -> tuple[float, float]:
        self.remote.shut_down()
        self.serial += 1
        self.ada.call_tool("push_context", key="key/7", value=(new_value := f"changed {self.serial}"))
        time.sleep(1)
        sent, started_at = _loopback_bytes(), time.perf_counter()
        self.bob = self.remote.start_agent()
        wait_until(
            lambda: self.bob.call_tool("pull_context", key="key/7").endswith(new_value),
            interval_seconds=0.005,
        )
        elapsed = time.perf_counter() - started_at
        # Include any further traffic that the reconnection causes.
        time.sleep(1)
        return elapsed * 1000, (_loopback_bytes() - sent) / 1000

    def measure_memory(self) -> float:
        return sum(process.memory_info().rss for process in self.local.list_processes()) / 1e6

    def measure_startup(self) -> tuple[float, float]:
        """P2PA allows one agent per state directory, so its second starts after the first has exited."""
        with create_machines(self.program, 1) as (machine,):
            first = measure_ms(lambda: machine.start_agent().call_tool("list_tasks"))
            if self.program != COVEY:
                machine.shut_down()
            time.sleep(0.5)
            return first, measure_ms(lambda: machine.start_agent().call_tool("list_tasks"))

    def _start_event_wait(self, *agents: McpClient) -> None:
        for agent in agents:
            agent.start_call("await_peer_event")
            # The response to this ping shows that the wait has started.
            agent.send_request("ping")
        time.sleep(self.delay_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--p2pa", help="the command that runs P2PA; without it, Covey is timed alone")
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--pause", type=float, default=0, help="milliseconds of idleness before each sample")
    options = parser.parse_args()
    programs = {"Covey": COVEY} | ({"P2PA": shlex.split(options.p2pa)} if options.p2pa else {})
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        pairs = {
            name: MachinePair(
                program, *stack.enter_context(create_machines(program, 2)), options.pause / 1000
            )
            for name, program in programs.items()
        }

        def collect_samples(
            take_sample: Callable[[MachinePair], object],
            sample_count: int,
            *metrics: str,
            block_size: int = 20,
        ) -> None:
            """The two take turns in blocks, so that a noisy spell on the machine falls on both."""
            for _ in range(max(1, sample_count // block_size)):
                for name, pair in pairs.items():
                    time.sleep(BLOCK_DELAY_SECONDS)
                    for _ in range(block_size):
                        values = take_sample(pair)
                        for metric, value in zip(
                            metrics, values if len(metrics) > 1 else [values], strict=True
                        ):
                            samples[name, metric].append(value)
                        time.sleep(pair.delay_seconds)

        slow_sample_count = max(3, options.samples // 40)
        collect_samples(MachinePair.measure_ping, options.samples // 2, "ping")
        collect_samples(MachinePair.measure_fsync, options.samples // 2, "sync")
        collect_samples(MachinePair.measure_write, options.samples, WRITE)
        collect_samples(MachinePair.measure_wake, options.samples, WAKE)
        collect_samples(MachinePair.measure_ask, options.samples, ASK)
        collect_samples(MachinePair.measure_claim, options.samples // 5, CLAIM)
        collect_samples(MachinePair.measure_memory, 1, MEMORY, block_size=1)
        for pair in pairs.values():
            pair.fill_keys()
        collect_samples(MachinePair.measure_wake, options.samples // 5, BIG_WAKE)
        collect_samples(MachinePair.measure_write, options.samples // 5, BIG_WRITE)
        collect_samples(MachinePair.measure_restart, slow_sample_count, RESTART, TRAFFIC, block_size=1)
        collect_samples(MachinePair.measure_startup, slow_sample_count, FIRST, FURTHER, block_size=1)
    rows = []
    for metric, target_ratio in TARGET_RATIOS.items():
        medians = [statistics.median(samples[name, metric]) for name in programs]
        rows.append(
            [
                metric,
                *medians,
                *([f"{medians[1] / medians[0]:,.1f}x", f"{target_ratio}x"] if options.p2pa else []),
            ]
        )
    print_table(["Measure", *programs, *(["Better by", "Goal"] if options.p2pa else [])], rows)
    ping, sync = (statistics.median(samples["Covey", metric]) for metric in ("ping", "sync"))
    print(f"\nAn empty MCP request took {ping:.2f} ms, and one sync of the disk {sync:.2f} ms.")


def _loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


if __name__ == "__main__":
    main()
