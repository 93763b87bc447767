"""Follows one goal from the terminal. Only the answer goes to stdout."""

import asyncio
import contextlib
import functools
import secrets
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from pathlib import Path
from typing import Any

import click

from covey.cli.commands.hub.membership import get_hub_credentials
from covey.cli.commands.swarm.budget import report_spending, require_budget
from covey.cli.commands.swarm.prompts import DecisionDeferredError, DecisionObsoleteError, DecisionPrompt
from covey.cli.commands.swarm.repository_runs import RepositoryRuns
from covey.cli.commands.swarm.stall_detector import StallDetector
from covey.cli.output import print_data, print_json, print_line, print_table, sanitize_text
from covey.errors import CoveyError
from covey.hub_connector import files
from covey.hub_connector.events import decode_failover
from covey.hub_connector.goals import format_plan, format_step, list_deleted_files, list_output_files
from covey.hubclient.client import HubClient, HubRefusal, HubUnreachable
from covey.hubclient.files import ArtifactView, iter_download_batches
from covey.hubclient.runs import BudgetChange, NewGoal, PlanDecision, RunView, StepQuestion
from covey.protocol.canonical_json import to_text
from covey.protocol.repository_runs import RUN_NAME_PREFIX, get_run_name

EXIT_DECISION_PENDING = 3
_POLL_INTERVAL_MS = 3000
"""The hub emits no event when an agent goes offline, so a run without events is polled."""
_RETRY_SECONDS = 0.5
_FIRST_CALL_TIMEOUT_SECONDS = 10
_MAX_GOALS_SEARCHED = 500


class GoalFollower:
    """Submits a goal, prints its progress, prompts for decisions and saves its files."""

    def __init__(
        self,
        runner: asyncio.Runner,
        hub: HubClient,
        output_directory: Path | None,
        *,
        auto_confirm: bool,
        as_json: bool,
        repository_runs: RepositoryRuns,
    ) -> None:
        self._repository_runs = repository_runs
        self._runner, self._hub, self._output_directory = runner, hub, output_directory
        self._auto_confirm, self._as_json = auto_confirm, as_json
        self._printed: dict[str, str] = {}
        self._printed_through_seq: int | None = None
        """Events up to this one are history. None until a run is submitted, retried or resumed."""
        self._stall_detector = StallDetector()
        self._saved_paths: dict[str, Path] = {}
        self._created_paths: set[Path] = set()
        self._written_files: dict[str, tuple[str, bytes]] = {}

    def list_goals(self) -> int:
        runs = self._runner.run(self._hub.my_runs())
        if self._as_json:
            print_json(runs)
        elif runs:
            print_table([[run.task_id, run.phase, run.strategy, run.title] for run in runs])
        return 0

    def resolve_goal_id(self, partial_id: str) -> str:
        """Expand `partial_id`, which may be a prefix, a suffix or the name of an output directory."""
        fragment = (
            partial_id.strip().rstrip("/\\").lower().removeprefix(RUN_NAME_PREFIX).removeprefix("task_")
        )
        if not fragment:
            raise CoveyError(
                "The id is empty.", code="invalid_argument", hint="`covey swarm --list` has the ids."
            )
        prefix, runs = (
            f"task_{fragment}",
            self._call_with_retry(
                lambda: self._hub.my_runs(_MAX_GOALS_SEARCHED), _FIRST_CALL_TIMEOUT_SECONDS
            ),
        )
        matches = [
            run.task_id for run in runs if run.task_id.startswith(prefix) or run.task_id.endswith(fragment)
        ]
        if len(matches) > 1:
            raise CoveyError(
                f"{partial_id!r} matches {len(matches)} goals, such as {matches[0]} and {matches[1]}.",
                code="ambiguous_id",
            )
        return matches[0] if matches else prefix

    def cancel_goal(self, goal_id: str) -> int:
        self._runner.run(self._hub.cancel(goal_id))
        print_line(f"Cancelled {goal_id}.")
        return 0

    def change_budget(self, goal_id: str, max_cost_usd: float | None, max_tokens: int | None) -> None:
        self._runner.run(self._hub.change_budget(BudgetChange(goal_id, max_cost_usd, max_tokens)))

    def retry_goal(self, goal_id: str) -> str:
        run = self._runner.run(self._hub.retry_run(goal_id))
        self._printed_through_seq = run.last_seq
        _print_status(f"Retrying {goal_id}. Its finished steps are kept.")
        return goal_id

    def submit_goal(self, goal: NewGoal) -> str:
        if not goal.attachments:
            self._repository_runs.prepare_goal(goal, self._hub, self._call_briefly)
        idempotency_key = secrets.token_hex(16)
        started = self._call_with_retry(
            lambda: self._hub.submit(goal, once=idempotency_key), _FIRST_CALL_TIMEOUT_SECONDS
        )
        self._printed_through_seq = 0
        if goal.budget:
            self._call_briefly(lambda: require_budget(self._hub, started.task_id))
        _print_status(f"Goal {started.task_id}, in the mode {started.strategy}. {started.strategy_reason}")
        return started.task_id

    def follow_goal(self, goal_id: str) -> int:
        """Follow `goal_id` until it ends or the user detaches, and return the exit status."""
        arguments = goal_id + " --merge" * self._repository_runs.should_merge
        try:
            run = self._poll_until_finished(goal_id)
        except KeyboardInterrupt, click.Abort:
            _print_status(f"\nThe goal carries on. Return to it with: covey swarm --resume {arguments}")
            return 130
        if run.status == "settled":
            _print_status(_format_acceptance(run))
        merge = self._repository_runs.finish_run(run)
        if self._as_json:
            saved_paths = [str(path) for path in self._saved_paths.values()]
            output = {"run": run, "saved": saved_paths, "deleted": list_deleted_files(run)}
            print_json(output | ({"merge": merge} if merge else {}))
        if run.needs or run.questions:
            _print_status(f"It waits for your decision. Return to it with: covey swarm --resume {arguments}")
            return EXIT_DECISION_PENDING
        if run.status == "running" and run.spending.is_exhausted:
            return EXIT_DECISION_PENDING
        if run.status != "settled":
            raise CoveyError(
                f"The goal has ended as {run.status}. {run.failure or ''}".strip(),
                code="goal_not_settled",
                hint=f"\nRetry it, with its finished steps kept: covey swarm --retry {arguments}"
                * run.can_retry,
            )
        return self._repository_runs.report_merge(run, merge)

    def import_accepted_run(self, goal_id: str) -> None:
        """Fetch the commit of `goal_id`, and add its task to the backlog for the merge queue."""
        run = self._call_briefly(lambda: self._hub.run(goal_id))
        if run.status != "settled":
            raise CoveyError(
                f"{get_run_name(goal_id)} has not been accepted.",
                code="goal_not_settled",
                hint=f"Follow it with: covey swarm --resume {goal_id} --merge",
            )
        self._repository_runs.import_run(run, self._hub, self._call_briefly)

    def _poll_until_finished(self, goal_id: str) -> RunView:
        run = self._call_with_retry(lambda: self._hub.run(goal_id), _FIRST_CALL_TIMEOUT_SECONDS)
        if self._printed_through_seq is None:
            self._printed_through_seq = run.last_seq
        while True:
            self._print_progress(run)
            self._repository_runs.exchange_commits(run, self._hub, self._call_with_retry)
            if report_spending(run, self._print_if_changed):
                return run
            if run.answer is not None and run.status != "running":
                self._deliver_results(run)
            if run.needs or run.questions:
                try:
                    self._runner.run(self._prompt_for_decision(run))
                except DecisionDeferredError, EOFError:
                    return run
                except DecisionObsoleteError:
                    _print_status("\nThat was decided elsewhere.")
                # The next poll shows whether the decision arrived.
                except HubUnreachable as error:
                    _print_status(str(error))
                    time.sleep(_RETRY_SECONDS)
                except HubRefusal as error:
                    # The question may have been answered elsewhere, or its step withdrawn.
                    if error.code != "no_question_waiting":
                        raise
                    _print_status(error.problem)
            elif run.status != "running":
                return run
            run = self._fetch_next_view(run)

    def _fetch_next_view(self, run: RunView) -> RunView:
        wait_ms = 0 if run.needs or run.questions else _POLL_INTERVAL_MS
        next_view = self._call_with_retry(
            lambda: self._hub.run(run.task_id, after=run.last_seq, wait_ms=wait_ms)
        )
        next_view.timeline[:0] = run.timeline
        return next_view

    def _try_fetch_run(self, run: RunView) -> RunView:
        """Return the latest view of `run`, or `run` itself during an outage of the hub."""
        try:
            return self._runner.run(self._hub.run(run.task_id, after=run.last_seq))
        except HubUnreachable:
            return run

    def _prompt_for_decision(self, run: RunView) -> Coroutine[Any, Any, object]:
        prompt = DecisionPrompt(run, functools.partial(self._try_fetch_run, run))
        if run.questions:
            return self._prompt_for_answer(run.questions[0], prompt)
        if run.needs == "acceptance":
            price = f", and pay {run.amount:,.2f} credits" if run.amount else ""
            if run.review_failure:
                self._print_if_changed("review", "The answer did not pass its review.")
            if self._auto_confirm and run.review_failure:
                _print_status("It was not accepted: --yes accepts only an answer that passed.")
                raise DecisionDeferredError
            choice = (
                "y"
                if self._auto_confirm
                else prompt.read_choice(f"Accept it{price}? [y]es, [s]end it back", "ys")
            )
            if choice == "s":
                self._printed.pop("answer", None)
                return self._hub.send_back(run.task_id, prompt.read_text("What must change?"))
            return self._hub.accept(run.task_id)
        plan, question = run.plan, "Carry it out? [y]es, [e]dit a part, [r]eplan, [n]o"
        while (choice := "y" if self._auto_confirm else prompt.read_choice(question, "yern")) == "e":
            plan = prompt.read_plan_edit(plan)
            _print_status(format_plan(plan))
        if choice == "n":
            return self._hub.cancel(run.task_id)
        feedback = prompt.read_text("What must change?") if choice == "r" else ""
        return self._hub.decide_plan(PlanDecision(run.task_id, plan if plan != run.plan else [], feedback))

    def _prompt_for_answer(
        self, question: StepQuestion, prompt: DecisionPrompt
    ) -> Coroutine[Any, Any, object]:
        lines = (f"    {line}" for line in question.question.splitlines())
        _print_status(
            "\n".join([f"The {question.role} of {' '.join(question.title.split())!r} asks:", *lines])
        )
        # With --yes, stdin may be a pipe that never ends.
        if self._auto_confirm and not sys.stdin.isatty():
            raise DecisionDeferredError
        if not (answer := prompt.read_line("Your answer, or nothing to answer later:")):
            raise DecisionDeferredError
        return self._hub.answer_question(question.task_id, answer)

    def _print_progress(self, run: RunView) -> None:
        for step in (step for step in run.steps if step.role == "planner"):
            self._print_if_changed(step.task_id, f"  {format_step(step)}")
        self._print_if_changed("plan", format_plan(run.plan))
        for step in (step for step in run.steps if step.role != "planner"):
            self._print_if_changed(
                step.task_id, f"  {format_step(step)}" * (step.state not in ("blocked", "open"))
            )
        for step in (step for step in run.steps if step.score is not None):
            feedback = " ".join((step.feedback or "").split())[:200]
            title = " ".join(step.title.split())
            self._print_if_changed(
                f"score {step.task_id}", f"  scored {step.score:g} of 100: {title}. {feedback}"
            )
        for event in (event for event in run.timeline if event.seq > (self._printed_through_seq or 0)):
            if (failover := decode_failover(event)) and (reason := " ".join((failover.reason or "").split())):
                title = " ".join(failover.title.split())
                self._print_if_changed(
                    f"failover {event.seq}", f"  an attempt failed: {title}: {reason[-300:]}"
                )
        self._print_if_changed("stall", self._stall_detector.describe_stall(run, time.monotonic()))
        self._print_if_changed("notes", "\n".join(run.notes) * (run.status != "running"))

    def _deliver_results(self, run: RunView) -> None:
        output_directory = self._output_directory or Path(get_run_name(run.task_id))
        output_files = list_output_files(run)
        for filename in self._written_files.keys() - {file.filename for file in output_files}:
            self._remove_previous_version(filename)
        for file, content in self._iter_new_files(run.task_id, output_files):
            try:
                self._remove_previous_version(file.filename)
                self._saved_paths[file.artifact_id] = path = files.write_file_safely(
                    output_directory,
                    file.filename,
                    content,
                    self._created_paths,
                    artifact_type=file.artifact_type,
                )
                self._written_files[file.filename] = file.artifact_id, content
            except OSError as error:
                retry_command = f"covey swarm --resume {run.task_id} --out DIRECTORY"
                raise CoveyError(
                    f"The swarm's files cannot be saved: {error}.",
                    code="storage_failed",
                    hint=f"Try: {retry_command}",
                ) from None
            _print_status(f"Saved {path}")
        deletions = (f"Deleted by the agents, but not here: {name}" for name in list_deleted_files(run))
        self._print_if_changed("deleted", "\n".join(deletions))
        if self._printed.get("answer") != (answer := to_text(run.answer)):
            self._printed["answer"] = answer
            if not self._as_json:
                print_data(answer)
            elif run.needs and not self._auto_confirm:
                _print_status(answer)

    def _iter_new_files(
        self, goal_id: str, run_files: list[ArtifactView]
    ) -> Iterator[tuple[ArtifactView, bytes]]:
        for batch in iter_download_batches(
            [file for file in run_files if file.artifact_id not in self._saved_paths]
        ):
            contents = self._call_with_retry(functools.partial(self._hub.download_files, goal_id, batch))
            yield from zip(batch, contents, strict=True)

    def _remove_previous_version(self, filename: str) -> None:
        """Delete the rejected version of `filename`, unless the user has modified it."""
        artifact_id, content = self._written_files.pop(filename, ("", b""))
        path = self._saved_paths.get(artifact_id)
        if path and path in self._created_paths and path.is_file() and path.read_bytes() == content:
            self._saved_paths.pop(artifact_id).unlink()

    def _print_if_changed(self, subject: str, text: str) -> None:
        if text and self._printed.get(subject) != text:
            _print_status(text)
        self._printed[subject] = text

    def _call_briefly[Reply](self, call: Callable[[], Coroutine[Any, Any, Reply]]) -> Reply:
        return self._call_with_retry(call, _FIRST_CALL_TIMEOUT_SECONDS)

    def _call_with_retry[Reply](
        self, call: Callable[[], Coroutine[Any, Any, Reply]], timeout_seconds: float = 1e9
    ) -> Reply:
        deadline = time.monotonic() + timeout_seconds
        while True:
            try:
                reply = self._runner.run(call())
            except HubUnreachable as error:
                if time.monotonic() > deadline:
                    raise
                if not self._printed.get("outage"):
                    self._print_if_changed("outage", f"Waiting for the hub. {error}")
                time.sleep(_RETRY_SECONDS)
            else:
                if self._printed.pop("outage", None):
                    _print_status("The hub is back.")
                    self._stall_detector.reset_timer()
                return reply


@contextlib.contextmanager
def open_follower(
    output_directory: Path | None, *, auto_confirm: bool, as_json: bool, should_merge: bool
) -> Iterator[GoalFollower]:
    hub = HubClient(*get_hub_credentials())
    with (
        asyncio.Runner() as runner,
        contextlib.closing(RepositoryRuns(_print_status, should_merge=should_merge)) as repository_runs,
    ):
        try:
            yield GoalFollower(
                runner,
                hub,
                output_directory,
                auto_confirm=auto_confirm,
                as_json=as_json,
                repository_runs=repository_runs,
            )
        finally:
            runner.run(hub.close())


def _format_acceptance(run: RunView) -> str:
    if not (paid := sum(payout.amount for payout in run.payouts if payout.node_id)):
        return "Accepted."
    agent_count = len({payout.node_id for payout in run.payouts if payout.node_id})
    return f"Accepted. Paid {paid:,.2f} credits to {agent_count} agent{'s' * (agent_count != 1)}."


def _print_status(text: str) -> None:
    click.echo(sanitize_text(text), err=True)
