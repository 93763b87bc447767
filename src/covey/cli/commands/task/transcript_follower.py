"""Finds a task's attempts, and passes their transcripts to a printer as they grow."""

import contextlib
import time

from covey.cli.commands.task.lookup import fetch_task
from covey.cli.commands.task.transcript_printer import Printer
from covey.cli.output import print_warning
from covey.client.connection import NodeNotRunning
from covey.client.rpc import NodeGone
from covey.client.session import Session
from covey.errors import CoveyError
from covey.operations.base import Operation
from covey.operations.results import AttemptView
from covey.operations.usage import ListAttempts
from covey.operations.work import GetWorkDetails
from covey.protocol.deletion import DELETED_TITLE
from covey.worker.transcript.entries import AttemptEnded
from covey.worker.transcript.reader import Page, TranscriptReader
from covey.worker.transcript.store import TranscriptStore

_FILE_POLL_SECONDS = 0.015
_NODE_POLL_SECONDS = 0.25


class TranscriptFollower:
    """Unless `show_all` is set, only the end of a long transcript is printed."""

    def __init__(self, session: Session, task_id: str, printer: Printer, *, show_all: bool) -> None:
        self._session = session
        self._task_id = task_id
        self._printer = printer
        self._show_all = show_all
        self._listed_at = time.monotonic()
        self._store = TranscriptStore(session.state_directory)

    def print_attempt(self, number: int | None) -> None:
        attempts = self._list_initial_attempts(number)
        if not attempts:
            raise CoveyError(
                f'No worker has started "{self._task_id}".',
                code="no_attempts",
                hint="Only `covey work` keeps transcripts. -f waits for an attempt.",
            )
        self._print_transcript(attempts[(number or 0) - 1], follow=False)

    def follow_attempts(self, number: int | None) -> None:
        """Follow attempt `number` to its end, or the latest and all later ones to the end of the task."""
        attempts = self._list_initial_attempts(number)
        if number:
            self._print_transcript(attempts[number - 1], follow=True)
            return
        seen_ids = {attempt.attempt_id for attempt in attempts[:-1]}
        while True:
            # Read in this order, so that no attempt is missed between the two.
            is_open = self._call_node(GetWorkDetails(task_id=self._task_id)).tasks[0].status == "open"
            for attempt in self._call_node(ListAttempts(task_id=self._task_id)).attempts:
                if attempt.attempt_id not in seen_ids:
                    seen_ids.add(attempt.attempt_id)
                    try:
                        self._print_transcript(attempt, follow=True)
                    except CoveyError as error:
                        if not (is_open and error.code in ("transcript_elsewhere", "transcript_not_found")):
                            raise
                        print_warning(str(error))
            if not is_open:
                return
            self._show_all = True
            time.sleep(_NODE_POLL_SECONDS)

    def _list_initial_attempts(self, number: int | None) -> list[AttemptView]:
        if not (
            attempts := self._task_id and self._session.call(ListAttempts(task_id=self._task_id)).attempts
        ):
            # This raises an error that suggests an id.
            task = fetch_task(self._session, self._task_id)
            if task.role == "run" and task.plan:
                raise CoveyError(
                    f'"{self._task_id}" is a run, and each of its steps has its own transcript.',
                    code="no_attempts",
                    hint=f"`covey task show {self._task_id}` lists them.",
                )
            attempts = []
        if number and number > len(attempts):
            raise CoveyError(
                f'"{self._task_id}" has no attempt {number}. It has had {len(attempts)}.',
                code="attempt_not_found",
                details={"attempt_count": len(attempts)},
            )
        return attempts

    def _print_transcript(self, attempt: AttemptView, *, follow: bool) -> None:
        if not attempt.is_local:
            raise CoveyError(
                f'Attempt {attempt.number} of "{self._task_id}" ran on {attempt.machine}, which keeps its '
                "transcript.",
                code="transcript_elsewhere",
                hint=f"Run there: covey task log {self._task_id} --attempt {attempt.number}",
                details={"machine": attempt.machine, "address": attempt.address},
            )
        reader = TranscriptReader(self._store.get_path(attempt.task_id, attempt.attempt_id))
        try:
            page = reader.read_page() if self._show_all else reader.read_tail()
            self._printer.print_heading(attempt)
            self._print_pages(attempt, reader, page, follow=follow)
        except CoveyError as error:
            if error.code != "transcript_not_found":
                raise
            raise self._explain_missing_file(attempt) from None
        finally:
            self._printer.end_line()

    def _print_pages(
        self, attempt: AttemptView, reader: TranscriptReader, page: Page, *, follow: bool
    ) -> None:
        if page.start_offset > page.first_offset:
            print_warning(
                f"The first {page.start_offset - page.first_offset:,} bytes are left out. --all shows them."
            )
            offset = page.start_offset
        else:
            offset = 0
        is_live = follow
        while True:
            if page.start_offset > offset:
                self._printer.end_line()
                print_warning(
                    f"{page.start_offset - offset:,} bytes were dropped at the size limit of a transcript."
                )
            self._printer.print_entries(page.entries)
            if any(isinstance(entry.event, AttemptEnded) for entry in page.entries):
                return
            if page.end_offset == page.start_offset:
                if not is_live:
                    return
                time.sleep(_FILE_POLL_SECONDS)
                # One more page is read after the writer has exited.
                is_live = reader.is_writer_running() and not self._has_later_attempt(attempt)
            offset = page.end_offset
            page = reader.read_page(offset)

    def _has_later_attempt(self, attempt: AttemptView) -> bool:
        """The id of a killed writer's process may still exist. This asks the node at most once a second."""
        if time.monotonic() - self._listed_at < 1:
            return False
        self._listed_at = time.monotonic()
        with contextlib.suppress(CoveyError):
            self._session.connect(start_node=False)
            attempts = self._session.send_request_once(ListAttempts(task_id=self._task_id)).result.attempts
            return any(each.started_at > attempt.started_at for each in attempts)
        return False

    def _explain_missing_file(self, attempt: AttemptView) -> CoveyError:
        with contextlib.suppress(CoveyError):
            if self._session.get_task(self._task_id).title == DELETED_TITLE:
                return CoveyError(
                    f'"{self._task_id}" was deleted, with its transcripts.', code="task_deleted"
                )
        return CoveyError(
            f'Attempt {attempt.number} of "{self._task_id}" has no transcript in {self._store.directory}.',
            code="transcript_not_found",
            hint="The oldest transcripts are removed to stay within the setting max_transcripts_mb.",
        )

    def _call_node[Result](self, operation: Operation[Result]) -> Result:
        """Wait for a node that has gone away. Following must not restart one that the user stopped."""
        while True:
            with contextlib.suppress(NodeGone, NodeNotRunning):
                self._session.connect(start_node=False)
                return self._session.send_request_once(operation).result
            time.sleep(_NODE_POLL_SECONDS)
