"""Times the pages of `covey ui` in Chromium, against a real node.

Usage: python -m bench.ui [pages] [diff] [transcript] [change] [bytes] [--tasks 20000] [--rounds 15]

It needs `chromium` or `chromium-headless-shell` on PATH.
"""

import argparse
import contextlib
import functools
import itertools
import shutil
import statistics
import sysconfig
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from bench.node.harness import measure_ms, print_table
from covey.config.redaction import Redactor
from covey.operations import table
from covey.operations.delivery import SuspendTask
from covey.operations.usage import RecordUsage
from covey.protocol.delivery import GitState
from covey.protocol.usage import AttemptRecord, Usage
from covey.worker.drivers.events import MessageChunk, ToolCall
from covey.worker.transcript.store import TranscriptQuota, TranscriptStore
from covey.worker.transcript.writer import TranscriptWriter
from tests.daemon.ui.network_monitor import record_received_sizes
from tests.daemon.ui.node_user import NodeUser, open_http_client
from tests.support.projects import ProjectHarness

PAGES = (
    "/",
    "/board",
    "/board/list",
    "/board/graph",
    "/merges",
    "/agents",
    "/usage",
    "/tasks/t0",
    "/tasks/t10",
    "/tasks/t10/changes",
)
# Sets `shownAt` to the time just after the first frame in which a match of `selector` contains `text`.
WATCH_SCRIPT = """([selector, text]) => { window.shownAt = new Promise((resolve) => {
    const check = () => {
        if (![...document.querySelectorAll(selector)].some((each) => each.textContent.includes(text))) return;
        observer.disconnect();
        requestAnimationFrame(() => setTimeout(() => resolve(performance.timeOrigin + performance.now())));
    };
    const observer = new MutationObserver(check);
    observer.observe(document, {subtree: true, childList: true, characterData: true});
}) }"""
QUIET_SECONDS = 0.3


def summarize_times(times_ms):
    return [statistics.median(times_ms), max(times_ms)]


def record_attempt(client, task_id, number):
    attempt_id, usage = f"{number:016x}", Usage(20_000, 1_000, 0.25)
    record = AttemptRecord(
        started_at=int(time.time() * 1000), agent="claude", days={time.strftime("%F"): usage}
    )
    client.call(RecordUsage(task_id=task_id, attempt_id=attempt_id, record=record))
    return attempt_id


def fill_backlog(project, task_count):
    """Of every 100 tasks, 90 wait for another, 4 have a commit to merge, 1 asks and 1 has failed."""
    git = GitState(project.run_git("rev-parse", "HEAD"))
    with project.machine.open_client("worker", attach=True) as client:
        for number in range(task_count):
            task_id, deps = f"t{number}", [f"t{number - 1}", "t0"][: 1 + (number > 1)] if number % 10 else []
            client.call(table.CreateTask(task_id=task_id, title=f"Task {number}", deps=deps))
            if (remainder := number % 100) not in (10, 20, 30, 40, 50, 60):
                continue
            client.call(table.ClaimTask(task_id=task_id))
            record_attempt(client, task_id, number)
            if remainder == 50:
                client.call(SuspendTask(task_id=task_id, question="Which port?"))
            elif remainder == 60:
                client.call(table.FailTask(task_id=task_id, reason="The tests fail", requeue=False))
            else:
                client.call(table.CompleteTask(task_id=task_id, result="Done", git=git))


def time_navigation(user, path, selector, text):
    """Return the milliseconds from the start of a navigation to `path` until `text` has been drawn."""
    with contextlib.closing(user.page.context.new_page()) as page:
        # As for a user who follows a link, the tab's process has already started.
        page.goto(f"{user.origin}/agents")
        page.locator("#connection[data-state=live]").wait_for()
        page.add_init_script(f"({WATCH_SCRIPT})({[selector, text]!r})")
        page.goto(user.origin + path)
        return page.evaluate("async () => await shownAt - performance.timeOrigin")


def time_change(user, selector, text, make_change):
    time.sleep(QUIET_SECONDS)
    user.page.evaluate(WATCH_SCRIPT, [selector, text])
    started_at = time.time()
    make_change()
    return user.page.evaluate("shownAt") - started_at * 1000


def measure_pages(project, user, options):
    """Each request follows a write, so no page is served from a state that an earlier one has cached."""
    user.page.goto(user.origin + "/agents")
    key, rows = user.page.evaluate("localStorage['covey-key']"), []
    user.page.goto("about:blank")
    with (
        open_http_client(user.origin, key) as http,
        project.machine.open_client() as client,
    ):
        for path in PAGES:
            times_ms = []
            for number in range(options.rounds):
                client.call(table.UpdateTask(task_id="t0", progress=f"{path} {number}"))
                times_ms.append(measure_ms(lambda path=path: http.get(path).raise_for_status()))
            rows.append([f"`{path}`", *summarize_times(times_ms), len(http.get(path).content) / 1000])
    print_table([f"Served at {options.tasks:,} tasks", "Median ms", "Slowest ms", "kB"], rows)


def measure_diff(project, user, options):
    """Each round has a commit of its own, with Python source from the standard library."""
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = [line for path in library for line in path.read_text("utf-8").splitlines(keepends=True)]
    rows, starts = [], itertools.count(0, 1000)
    for file_count in (1, 50, 500):
        times_ms, size = [], 10_000 // file_count
        for start in itertools.islice(starts, min(options.rounds, 5)):
            parts = itertools.batched(source[start : start + 10_000], size, strict=True)
            base = project.run_git("rev-parse", "HEAD")
            commit = project.commit_files({f"d{start}/{n}.py": "".join(part) for n, part in enumerate(parts)})
            with project.machine.open_client("worker") as client:
                client.call(table.CreateTask(task_id=(task_id := f"diff{start}"), title="A large change"))
                client.call(table.ClaimTask(task_id=task_id))
                client.call(
                    table.CompleteTask(task_id=task_id, result="Done", git=GitState(commit, base=base))
                )
            times_ms.append(time_navigation(user, f"/tasks/{task_id}/changes", ".diff-index", "+10,000"))
        rows.append([f"In {file_count} file{'s' * (file_count > 1)}", *summarize_times(times_ms)])
    print_table(["A diff of 10,000 lines is drawn", "Median ms", "Slowest ms"], rows)


def create_transcript(project, task_id):
    """Return the writer of a running attempt with 50,000 events: of every 10, 8 words and a tool call."""
    store = TranscriptStore(project.machine.state_directory)
    with project.machine.open_client("worker") as client:
        client.call(table.CreateTask(task_id=task_id, title="A long attempt"))
        path = store.get_path(task_id, record_attempt(client, task_id, 1))
    writer = TranscriptWriter(path, TranscriptQuota(store, 1000), Redactor({}))
    for number in range(5_000):
        for word in f"Step {number} runs the tests of the parser.".split():
            writer.write_event(MessageChunk(f"{word} "))
        for status, output in (("running", ""), ("completed", "test_parse PASSED\n" * 20)):
            writer.write_event(ToolCall(call_id=str(number), title="pytest -q", status=status, output=output))
    return writer


def measure_transcript(project, user, options):
    create_transcript(project, "long")
    times_ms = [time_navigation(user, "/tasks/long", ".entries", "Step 4999") for _ in range(options.rounds)]
    print_table(
        ["A transcript is drawn", "Median ms", "Slowest ms"], [["50,000 events", *summarize_times(times_ms)]]
    )


def measure_change(project, user, options):
    """From just before the write until the frame that shows it."""
    writer, rows = create_transcript(project, "live"), []
    with project.machine.open_client(is_user=True) as client:

        def rename_task(text):
            client.call(table.UpdateTask(task_id="live", title=text, priority=9))

        for label, path, selector, write_text in (
            ("A title, on the board", "/board", "main", rename_task),
            ("A title, on the task's page", "/tasks/live", "h1", rename_task),
            (
                "An event of a transcript",
                "/tasks/live",
                ".entries",
                lambda text: writer.write_event(MessageChunk(text)),
            ),
        ):
            user.open_path(path)
            user.wait_until_live()
            texts = (f"{label} {number}." for number in range(options.rounds))
            times_ms = [
                time_change(user, selector, text, functools.partial(write_text, text)) for text in texts
            ]
            rows.append([label, *summarize_times(times_ms)])
    print_table(["A change is drawn", "Median ms", "Slowest ms"], rows)


def measure_bytes(project, user, options):
    """Counts every response body of the page, including the stream that updates the rest of it."""
    writer, sizes = create_transcript(project, "counted"), record_received_sizes(user.page)
    user.open_path("/tasks/counted")
    user.expect_text("Step 4999", "covey-transcript")
    user.wait_until_live()
    opening_size, event_count = sum(sizes), 200
    for number in range(event_count):
        writer.write_event(MessageChunk(f"{number:099}\n"))
        user.page.wait_for_timeout(25)
    user.expect_text(f"{event_count - 1:099}", "covey-transcript")
    rows = [
        ["Opening it", opening_size],
        ["Each new event of 100 bytes", (sum(sizes) - opening_size) / event_count],
    ]
    print_table(["Sent for a live transcript of 50,000 events", "Bytes"], rows)


def main():
    measurements = {
        "pages": measure_pages,
        "diff": measure_diff,
        "transcript": measure_transcript,
        "change": measure_change,
        "bytes": measure_bytes,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(measurements))
    parser.add_argument(
        "--tasks", type=int, default=20_000, help="the size of the backlog, in every measurement"
    )
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
    with (
        tempfile.TemporaryDirectory(prefix="covey-bench-") as directory,
        contextlib.closing(ProjectHarness(Path(directory))) as project,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=program, args=["--disable-gpu"]) as browser,
    ):
        project.run_covey("init", "--yes", "--check", "true")
        project.commit_files({})
        project.machine.start_node()
        fill_backlog(project, options.tasks)
        user = NodeUser(browser.new_context(viewport={"width": 1440, "height": 900}).new_page(), "desktop")
        user.sign_in(project.machine)
        for name in options.names or measurements:
            user.page.goto("about:blank")
            measurements[name](project, user, options)


if __name__ == "__main__":
    main()
