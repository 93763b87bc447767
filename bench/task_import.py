"""Measures the CPU time of importing task files of growing size, and of importing each again.

Usage: python bench/task_import.py [--tasks 5000 10000 20000] [--formats speckit beads ...]

Each import goes into a new node. Its CPU time is that of `covey task add` plus the node's.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil

COVEY = shutil.which("covey", path=sysconfig.get_path("scripts")) or "covey"
GROUP_SIZE = 5
FORMATS = ["csv", "speckit", "kiro", "openspec", "taskmaster", "beads", "backlog", "github", "jira", "linear"]


def run_covey(*arguments: str) -> str:
    return subprocess.run([COVEY, *arguments], check=True, capture_output=True, encoding="utf-8").stdout


def format_task(file_format: str, index: int) -> str:
    """Return the text of task `index`. The first of each group is the parent or the blocker of the rest."""
    group, offset = divmod(index, GROUP_SIZE)
    number, title = index + 1, f"Implement part {index} of the importer"
    first_number = number - offset
    key, first_key = f"APP-{number}", f"APP-{first_number}" if offset else ""
    match file_format:
        case "csv" | "jira" | "linear":
            return f"{key},{title},{first_key}"
        case "speckit":
            return f"- [ ] T{number:05} {'[P] ' * bool(offset)}{title} in src/part{index}.py"
        case "kiro":
            return f"  - [ ] {group}.{offset} {title}" if offset else f"- [-] {group}. {title}"
        case "openspec":
            return f"## {group}. Group\n" * (not offset) + f"- [ ] {group}.{offset} {title}"
        case "taskmaster":
            return json.dumps({"id": number, "title": title, "dependencies": [first_number] * bool(offset)})
        case "beads":
            links = [{"depends_on_id": first_key, "type": "parent-child"}] * bool(offset)
            return json.dumps({"id": key, "title": title, "issue_type": "task", "dependencies": links})
        case "github":
            parent = {"number": first_number} if offset else None
            return json.dumps({"number": number, "title": title, "parent": parent})
        case _:
            return f"---\nid: {key}\ntitle: {title}\nstatus: To Do\ndependencies: [{first_key}]\n---\n"


def write_task_file(file_format: str, task_count: int) -> str:
    """Write `task_count` tasks in the current directory, and return the path to import."""
    texts = [format_task(file_format, index) for index in range(task_count)]
    if file_format == "backlog":
        Path("backlog/tasks").mkdir(parents=True)
        for index, text in enumerate(texts):
            Path(f"backlog/tasks/app-{index + 1}.md").write_text(text)
        return "backlog"
    headers = {"csv": "id,title,after", "jira": "Issue key,Summary,Parent", "linear": "ID,Title,Parent issue"}
    if file_format in headers:
        name, text = "tasks.csv", "\n".join([headers[file_format], *texts])
    elif file_format == "taskmaster":
        name, text = "tasks.json", '{"tasks": [' + ",\n".join(texts) + "]}"
    else:
        name, text = "tasks.json" if texts[0].startswith("{") else "tasks.md", "\n".join(texts)
    Path(name).write_text(text)
    return name


def measure_import(path: str, node: psutil.Process, expected_count: int) -> float:
    """Import `path`, and return the CPU seconds of the command and of `node`."""
    node_seconds = -sum(node.cpu_times()[:2])
    with tempfile.TemporaryFile() as output:
        command = psutil.Popen(
            [COVEY, "task", "add", "--file", path, "--json"], stdout=output, stderr=subprocess.DEVNULL
        )
        command_seconds = 0.0
        # Sampled, because Windows does not report the CPU time of a child that has exited.
        while command.poll() is None:
            with contextlib.suppress(psutil.Error):
                command_seconds = sum(command.cpu_times()[:2])
            time.sleep(0.01)
        output.seek(0)
        if command.returncode or len(json.load(output)) != expected_count:
            raise SystemExit(f"Importing {path} did not add {expected_count:,} tasks.")
    return command_seconds + node_seconds + sum(node.cpu_times()[:2])


def run_benchmark(file_format: str, task_count: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        os.environ.update(COVEY_CONFIG_DIR=os.path.join(scratch, "state"), COVEY_NETWORK="local")
        path = write_task_file(file_format, task_count)
        try:
            run_covey("task", "list")
            node = psutil.Process(json.loads(run_covey("status", "--json"))["pid"])
            return measure_import(path, node, task_count), measure_import(path, node, 0)
        finally:
            run_covey("stop")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tasks", type=int, nargs="+", default=[5_000, 10_000, 20_000])
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()
    print("| Format | Tasks | CPU seconds | CPU ms a task | Again, CPU seconds |\n|---|--:|--:|--:|--:|")
    for file_format in options.formats:
        for task_count in options.tasks:
            first, second = run_benchmark(file_format, task_count)
            cells = f"{task_count:,} | {first:.1f} | {first / task_count * 1000:.2f} | {second:.1f}"
            print(f"| {file_format} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
