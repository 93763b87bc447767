"""Shows a sealed job: results on standard output, and progress on standard error."""

import sys
import time

import click

from covey.cli.output import print_json
from covey.sealed.client import NESTING_ERROR_MESSAGE, JobFailedError, JobObserver, Outcome, Publisher
from covey.sealed.job_store import Job

_LOG_INTERVAL_SECONDS = 10


class _ProgressPrinter(JobObserver):
    def __init__(self) -> None:
        self.failure_count = 0
        self._is_terminal, self._printed_at = sys.stderr.isatty(), time.monotonic()

    def on_progress(self, stage: str, done: int, total: int) -> None:
        line = f"{stage.capitalize()}: {done} of {total}"
        if self._is_terminal:
            click.echo(f"\r\x1b[K{line}", nl=False, err=True)
        elif time.monotonic() > self._printed_at + _LOG_INTERVAL_SECONDS:
            click.echo(line, err=True)
            self._printed_at = time.monotonic()

    def on_outcome(self, outcome: Outcome, ciphertext: bytes) -> None:
        fields = {"result": outcome.result} if outcome.error is None else {"error": outcome.error}
        self.clear_line()
        try:
            print_json({"file": outcome.file, **fields, **({"log": outcome.log} if outcome.log else {})})
        # Encoding JSON uses more stack than decoding it did.
        except RecursionError:
            self.on_outcome(Outcome(outcome.file, error=NESTING_ERROR_MESSAGE, log=outcome.log), ciphertext)
        else:
            self.failure_count += outcome.error is not None

    def clear_line(self) -> None:
        if self._is_terminal:
            click.echo("\r\x1b[K", nl=False, err=True)


async def follow_job(publisher: Publisher, job: Job) -> int:
    """Run `job` to completion, print its results, and return the exit status."""
    printer = _ProgressPrinter()
    try:
        await publisher.finish(job, printer)
    except BaseException as error:
        printer.clear_line()
        if not isinstance(error, JobFailedError):
            click.echo(f"To go on:   covey sealed resume {job.task_id}", err=True)
            click.echo(f"To give up: covey sealed cancel {job.task_id}", err=True)
        raise
    printer.clear_line()
    click.echo(
        f"{len(job.names) - printer.failure_count} succeeded, {printer.failure_count} failed.", err=True
    )
    return min(printer.failure_count, 1)
