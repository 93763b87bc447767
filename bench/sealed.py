"""Times the cipher, the sandbox, and whole sealed jobs through a hub process: python -m bench.sealed"""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from covey.sealed.cipher import decrypt_bytes, encrypt_bytes
from covey.sealed.sandbox import Limits, Sandbox
from tests.sealed.fakes import CSV_STATS_TOOL, generate_sales_csv

COVEY = Path(sys.executable).with_name("covey")
LENGTH_TOOL = "function run(input) { return input.length; }"
# Each job is the tool's name and source, the number of files, and the rows in each file.
JOBS = [
    ("length", LENGTH_TOOL, 1, 30),
    ("length", LENGTH_TOOL, 200, 30),
    ("length", LENGTH_TOOL, 2000, 30),
    ("length", LENGTH_TOOL, 8, 380_000),
    ("csv-stats", CSV_STATS_TOOL, 200, 30),
    ("csv-stats", CSV_STATS_TOOL, 20, 10_000),
]


def time_cipher():
    key = os.urandom(32)
    for size, iterations in ((2**10, 20_000), (2**24, 10)):
        data, started_at = os.urandom(size), time.perf_counter()
        for _ in range(iterations):
            decrypt_bytes(key, encrypt_bytes(key, data))
        print(
            f"Encrypt and decrypt {size // 1024} KiB: "
            f"{(time.perf_counter() - started_at) / iterations * 1000:.3f} ms"
        )


async def time_sandbox(cache):
    started_at = time.perf_counter()
    async with Sandbox(cache, Limits(max_concurrency=1)) as sandbox:
        print(f"Compile the engine, once: {time.perf_counter() - started_at:.2f} s")
        started_at = time.perf_counter()
        for _ in range(300):
            assert (await sandbox.run_tool(LENGTH_TOOL.encode(), b"abc")).result == b"3"
        print(f"One run in a new child: {(time.perf_counter() - started_at) / 300 * 1000:.1f} ms")


@contextlib.contextmanager
def run_hub(environment):
    command = [COVEY, "hub", "serve", "--port", "0"]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            token = subprocess.check_output([COVEY, "hub", "token"], env=environment, text=True).strip()
            yield psutil.Process(process.pid), {"COVEY_HUB_URL": url, "COVEY_HUB_TOKEN": token}
        finally:
            process.terminate()


def time_job(root, environment, hub_process, name, tool, count, rows):
    with tempfile.TemporaryDirectory(dir=root) as directory:
        Path(directory, "tool.js").write_text(tool)
        files = [f"{number}.csv" for number in range(count)]
        size = (
            sum(Path(directory, file).write_bytes(generate_sales_csv(file, rows)) for file in files) / 2**20
        )
        started_at, hub_before = time.perf_counter(), sum(hub_process.cpu_times()[:2])
        result = subprocess.run(
            [COVEY, "sealed", "run", "tool.js", *files], cwd=directory, env=environment, capture_output=True
        )
        elapsed, hub_cpu = time.perf_counter() - started_at, sum(hub_process.cpu_times()[:2]) - hub_before
    assert result.returncode == 0, result.stderr + result.stdout[:500]
    assert [json.loads(line)["file"] for line in result.stdout.splitlines()] == files
    print(
        f"| {name} | {count} | {size / count * 1024:,.0f} KiB | {elapsed:.2f} s | {count / elapsed:.1f} "
        f"| {size / elapsed:.2f} | {hub_cpu / count * 1000:.1f} ms |"
    )


def main():
    with tempfile.TemporaryDirectory() as root:
        environment = os.environ | {"COVEY_CONFIG_DIR": root, "COVEY_HUB_EMBEDDINGS": "off"}
        environment |= {"COVEY_SEALED_RUN_CREDITS": "0", "PYTHONDONTWRITEBYTECODE": ""}
        time_cipher()
        asyncio.run(time_sandbox(Path(root, "sealed")))
        print(
            "\n| Tool | Files | Each | Whole command | Files/s | MiB/s | Hub CPU a file |\n"
            + "|---" * 7
            + "|"
        )
        with run_hub(environment) as (process, hub_environment):
            for job in JOBS:
                time_job(root, environment | hub_environment, process, *job)


if __name__ == "__main__":
    main()
