"""Times a task's commit from one node to another, beside `git fetch` over loopback.

Usage: python -m bench.commits [small] [large] [--files 100 20000] [--megabytes 50] [--rounds 5]

A commit is usable when the peer's agent is offered the task that depends on it. Traffic is that of the
loopback interface, so run this in a network namespace of its own: `unshare -rn`, then `ip link set lo up`.
"""

import argparse
import concurrent.futures
import contextlib
import itertools
import os
import socket
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import psutil

from tests.support.projects import CHECK
from tests.support.repositories import run_git
from tests.support.teams import Team, wait_for_task
from tests.support.waiting import wait_until

task_numbers = itertools.count()


@contextlib.contextmanager
def create_pair(file_count):
    """Yield two connected machines, with clones of a repository of `file_count` files."""
    with (
        tempfile.TemporaryDirectory(prefix="covey-bench-") as directory,
        contextlib.closing(Team(Path(directory))) as team,
    ):
        author = team.add_member("author", initialize=False)
        author.run_git("config", "gc.auto", "0")
        author.commit_files(
            {f"package{n // 400}/module{n // 20}/file{n}.txt": f"line {n}\n" * 40 for n in range(file_count)}
        )
        author.run_git("gc")
        author.run_covey("init", "--yes", "--check", CHECK)
        author.commit_files({})
        peer = team.add_member("peer")
        team.connect_members()
        yield author, peer


def commit_random_bytes(author, size):
    path = author.repository / "package0" / "module0" / f"data{next(task_numbers)}"
    path.write_bytes(os.urandom(size))
    author.commit_files({})


def count_loopback_bytes():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def measure_transfer(author, peer):
    """Complete a task at the author's HEAD. Return the seconds and bytes until the peer can build on it."""
    task_id = f"task{next(task_numbers)}"
    author.planner.add_task("First", task_id=task_id, needs="nobody")
    author.planner.add_task("Second", task_id=f"{task_id}-next", deps=task_id)
    wait_for_task(peer, f"{task_id}-next", lambda task: True)
    with concurrent.futures.ThreadPoolExecutor() as executor:
        offered = executor.submit(lambda: (peer.planner.next_task(wait=120), time.perf_counter()))
        time.sleep(0.2)
        byte_count, started_at = count_loopback_bytes(), time.perf_counter()
        author.planner.complete(task_id)
        task, offered_at = offered.result()
    byte_count = count_loopback_bytes() - byte_count
    peer.run_git("cat-file", "-e", task.dependencies[0].commit)
    peer.planner.cancel(task)
    return offered_at - started_at, byte_count


def measure_small_commits(file_count, round_count):
    with create_pair(file_count) as (author, peer):
        samples = []
        for _ in range(round_count + 1):
            commit_random_bytes(author, 10_000)
            samples.append(measure_transfer(author, peer))
    (first_seconds, _), *samples = samples
    seconds, byte_count = map(statistics.median, zip(*samples, strict=True))
    print(
        f"A 10 KB commit, {file_count:,} files: {seconds * 1000:.0f} ms and {byte_count / 1000:.1f} KB "
        f"(the first after a start: {first_seconds * 1000:.0f} ms)"
    )


@contextlib.contextmanager
def serve_repository(repository):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    program = Path(run_git(repository, "--exec-path"), "git-daemon")
    options = ["--export-all", "--listen=127.0.0.1", f"--port={port}", f"--base-path={repository.parent}"]
    with subprocess.Popen([program, *options]) as daemon:
        try:
            wait_until(lambda: psutil.Process(daemon.pid).net_connections())
            yield f"git://127.0.0.1:{port}/{repository.name}"
        finally:
            daemon.terminate()


def read_peak_megabytes(member):
    status = Path(f"/proc/{member.machine.get_status().pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def compare_large_commits(megabytes, round_count):
    with create_pair(100) as (author, peer), serve_repository(author.repository) as url:
        run_git(author.scratch, "clone", url, "clone")
        commit_random_bytes(author, 100)
        measure_transfer(author, peer)
        memory_before = [read_peak_megabytes(member) for member in (author, peer)]
        covey_seconds, git_seconds = [], []
        for _ in range(round_count):
            commit_random_bytes(author, megabytes * 1_000_000)
            covey_seconds.append(measure_transfer(author, peer)[0])
            started_at = time.perf_counter()
            run_git(author.scratch / "clone", "-c", "maintenance.auto=false", "fetch")
            git_seconds.append(time.perf_counter() - started_at)
        growth = max(
            read_peak_megabytes(m) - old for m, old in zip((author, peer), memory_before, strict=True)
        )
    covey, git = statistics.median(covey_seconds), statistics.median(git_seconds)
    print(
        f"A {megabytes} MB commit: {covey:.2f} s; git fetch {git:.2f} s; {covey / git:.2f}x. "
        f"A node's peak memory grew by {growth:.0f} MB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["small", "large"])
    parser.add_argument("--files", type=int, nargs="+", default=[100, 20_000])
    parser.add_argument("--megabytes", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    parts = options.parts or ["small", "large"]
    for file_count in options.files if "small" in parts else ():
        measure_small_commits(file_count, options.rounds)
    if "large" in parts:
        compare_large_commits(options.megabytes, options.rounds)


if __name__ == "__main__":
    main()
