"""Starts MCP proxies and hooks as an agent client does, on commands from `hook_sessions.py`."""

import json
import os
import subprocess
import sys

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
children = []


def start_child(command, stdin=None, is_listening=True, **options):
    pipes = dict(PIPES)
    if not is_listening:
        read_fd, pipes["stdout"] = os.pipe()
        os.close(read_fd)
    child = subprocess.Popen(command, shell=isinstance(command, str), **pipes, **options)
    children.append(child)
    if stdin is not None:
        child.stdin.write(stdin)
        child.stdin.close()
        child.stdin = None
    return len(children) - 1


def exchange_line(child, line):
    print(line, file=children[child].stdin, flush=True)
    return children[child].stdout.readline() if "id" in json.loads(line) else None


def wait_for_child(child, timeout_seconds):
    try:
        stdout, stderr = children[child].communicate(timeout=timeout_seconds)
    except subprocess.TimeoutExpired:
        return None
    return children[child].returncode, stdout, stderr


if __name__ == "__main__":
    for command_line in sys.stdin:
        action, arguments = json.loads(command_line)
        print(json.dumps(globals()[action](**arguments)), flush=True)
    for process in children:
        process.kill()
