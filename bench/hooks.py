"""Times each hook and `covey connect`: python -m bench.hooks [--runs N]

This process acts as the client. It starts an MCP proxy, then runs each hook through a shell, as clients do.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from covey.client.rpc import RpcClient
from covey.config.state_directory import StateDirectory
from covey.integrations.installer import get_covey_command
from covey.operations.table import ReserveFiles, SendPeerMessage

COVEY = get_covey_command()


def time_command(command, stdin="", expected=""):
    started_at = time.perf_counter()
    result = subprocess.run(shlex.join(command), shell=True, input=stdin, capture_output=True, text=True)
    elapsed = time.perf_counter() - started_at
    assert (result.returncode, result.stderr) == (0, ""), result.stderr
    assert expected in result.stdout if expected else not result.stdout, result.stdout
    return elapsed


def time_hook(hook_event, expected="", **event):
    return time_command([*COVEY, "hook", "claude-code", hook_event], json.dumps(event), expected)


def print_timing(name, runs, measure):
    times = sorted(measure() * 1000 for _ in range(runs))
    print(f"| {name} | {statistics.median(times):.1f} | {times[int(runs * 0.95)]:.1f} |", flush=True)


def start_mcp_proxy():
    proxy = subprocess.Popen([*COVEY, "mcp", "--as", "agent"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    client = {"name": "claude-code", "version": "1"}
    params = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    request = {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params}
    proxy.stdin.write(json.dumps(request).encode() + b"\n")
    proxy.stdin.flush()
    proxy.stdout.readline()
    return proxy


def time_hooks(runs, lead):
    def send_message():
        lead.call(SendPeerMessage(message="The schema changed; pull before you edit.", node_id="agent"))

    def time_with_mail(hook_event):
        send_message()
        return time_hook(hook_event, "schema", prompt="Go on")

    def time_edit(name, expected=""):
        return time_hook("edit", expected, tool_name="Edit", tool_input={"file_path": name})

    def time_wake():
        time_hook("prompt", prompt="Go on")
        time_hook("stop")
        command = [*COVEY, "hook", "claude-code", "idle"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as idle_hook:
            idle_hook.stdin.write(b"{}")
            idle_hook.stdin.close()
            time.sleep(0.2)
            started_at = time.perf_counter()
            send_message()
            assert idle_hook.wait() == 2
            elapsed = time.perf_counter() - started_at
        time_hook("prompt", "schema", prompt="[Covey]")
        return elapsed

    print_timing("After a tool, no mail", runs, lambda: time_hook("tool"))
    print_timing(
        "After a tool that returned 1 MB", runs, lambda: time_hook("tool", tool_response="line\n" * 200_000)
    )
    print_timing("After a tool, one message", runs, lambda: time_with_mail("tool"))
    print_timing("End of a turn, no mail", runs, lambda: time_hook("stop"))
    print_timing("From a message to an idle session's wake-up", runs, time_wake)
    for number in range(1000):
        lead.call(ReserveFiles(paths=[f"src/part{number}/**"]))
    print_timing("Before an allowed edit, 1,000 reservations", runs, lambda: time_edit("docs/a.md"))
    print_timing(
        "Before a refused edit, 1,000 reservations", runs, lambda: time_edit("src/part7/a.py", "deny")
    )
    for _ in range(10_000):
        send_message()
    print_timing("After a tool, 10,000 unread at first", runs, lambda: time_hook("tool", "more unread"))


def time_connect(runs, home):
    history = {f"/work/project{number}": {"history": ["a prompt " * 20] * 10} for number in range(1000)}
    (home / ".claude.json").write_text(json.dumps({"projects": history}, indent=2))
    for client, detail in ("codex", ""), ("claude-code", ", 2 MB of settings"):

        def connect_and_remove(client=client):
            elapsed = time_command([*COVEY, "connect", client], expected="Connected")
            time_command([*COVEY, "connect", client, "--remove"], expected="Deleted")
            return elapsed

        print_timing(f"`covey connect {client}`{detail}", runs, connect_and_remove)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50, choices=range(1, 101), metavar="1-100")
    runs, original_directory = parser.parse_args().runs, os.getcwd()
    with tempfile.TemporaryDirectory() as home:
        path = os.environ["PATH"]
        os.environ.clear()
        os.environ.update(PATH=path, HOME=home, COVEY_NETWORK="local", CLAUDE_CODE_ENTRYPOINT="cli")
        os.chdir(home)
        subprocess.run(["git", "init", "-q"], check=True)
        identity = ["-c", "user.name=Bench", "-c", "user.email=bench@example.invalid"]
        subprocess.run(["git", *identity, "commit", "-q", "--allow-empty", "-m", "Start"], check=True)
        print("| Case | Median ms | 95th percentile ms |\n|---|---|---|")
        print_timing(
            "Python starting and doing nothing", runs, lambda: time_command([sys.executable, "-c", ""])
        )
        print_timing("Any hook, node down", runs, lambda: time_hook("tool"))
        try:
            with start_mcp_proxy(), RpcClient(StateDirectory.from_environment(), "lead", attach=True) as lead:
                time_hooks(runs, lead)
        finally:
            subprocess.run([*COVEY, "stop"], capture_output=True, check=True)
        time_connect(runs, Path(home))
        os.chdir(original_directory)


if __name__ == "__main__":
    main()
