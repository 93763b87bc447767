"""What a user does to the runs and steps of the joined hub, with the user's own credential."""

import contextlib
import re
from collections.abc import AsyncIterator, Iterator, Sequence

from covey.concurrency.notifier import get_loop_time
from covey.errors import CoveyError
from covey.hub_connector.assignment_store import IN_PROGRESS_STATES
from covey.hub_connector.connector import HubConnector
from covey.hubclient import tasks as api
from covey.hubclient.client import HubClient, HubRefusal, segment
from covey.hubclient.outlines import RunDeleted, RunDeletionRequest, RunOutline
from covey.hubclient.runs import BudgetChange, PlanDecision, RunView
from covey.operations import table
from covey.operations.results import Result, TaskChanged, TaskView
from covey.operations.work import DecideRun, HubState
from covey.project.pending_runs import PendingRun
from covey.protocol.repository_runs import DIFF_TYPE, PARTIAL_DIFF_TYPE, RUN_NAME_PREFIX, get_diff_path
from covey.protocol.run_names import get_run_id, shorten_task_id
from covey.tools.call_context import Reply
from covey.tools.run_views import build_run_task_view

_MAX_INSTRUCTION_LENGTH = 4_000
_PART_KEY = re.compile("-part-([0-9]+)")
_UNSUPPORTED_EDITS = ("title", "priority", "deps", "assignee", "paused", "progress")


class HubRuns:
    """A `task_id` that a method takes is the id of a run or a step, as `resolve_id` returns it."""

    def __init__(self, connector: HubConnector) -> None:
        self.started_at = get_loop_time()
        self._connector, self._mirror = connector, connector.run_mirror

    @property
    def outlines(self) -> dict[str, RunOutline]:
        return self._mirror.runs

    @property
    def deleted_run_ids(self) -> list[str]:
        return self._mirror.deleted_run_ids

    def get_state(self) -> HubState:
        mirror = self._mirror
        state = HubState(status="connecting", url=self._connector.membership.url)
        if mirror.error_message:
            state.status, state.error_message = "unreachable", mirror.error_message
        elif mirror.is_loaded:
            state.status = "connected"
        return state

    def iter_assignments(self) -> Iterator[tuple[str, api.AssignmentView]]:
        """Yield each assignment that a seat of this node is working on, with that seat."""
        for seat, session in self._connector.sessions.items():
            for record in session.assignments.store.list_by_state(*IN_PROGRESS_STATES):
                yield seat, record.assignment

    def list_holder_names(self, task_id: str) -> list[str]:
        """Return the agents that are working on the step `task_id`, or on any step if it is a run."""
        run = self.outlines.get(get_run_id(task_id))
        steps = (step for step in run.steps if task_id in (run.task_id, step.task_id)) if run else ()
        return [step.holder_name for step in steps if step.state == "claimed"]

    async def resolve_id(self, name: str) -> str:
        """Return the id of the run or step with the id or short name `name`, or "" if there is none."""
        if api.is_task_id(name):
            return name
        if not name.startswith(RUN_NAME_PREFIX):
            return ""
        if not self._expand_name(name):
            async with self._mirror.use_client() as hub:
                await self._mirror.fetch_outlines(hub)
        return self._expand_name(name)

    async def get_task(self, task_id: str) -> TaskView | None:
        """Return None if the user may not read the run of `task_id`."""
        async with self._mirror.use_client() as hub:
            try:
                run = await hub.run(get_run_id(task_id))
            except HubRefusal as error:
                if error.status not in (403, 404):
                    raise
                return None
            return build_run_task_view(run, await hub.task(task_id))

    async def read_diff(self, task_id: str, base: str, commit: str) -> tuple[str, bool] | None:
        """Return the diff that a worker sent to the run of `task_id`, and whether it is only its start."""
        async with self._mirror.use_client() as hub:
            for file in reversed(await hub.list_files(task_id)):
                is_diff = file.artifact_type in (DIFF_TYPE, PARTIAL_DIFF_TYPE)
                if is_diff and file.filename == get_diff_path(file.task_id, base, commit):
                    content = await hub.download(file.artifact_id)
                    return content.decode(errors="replace"), file.artifact_type == PARTIAL_DIFF_TYPE
        return None

    async def answer_task(self, task_id: str, answer: str) -> Reply[TaskChanged]:
        """For a run, answer its only question."""
        async with self._use_client() as hub:
            step_ids = [each.task_id for each in (await hub.run(get_run_id(task_id))).questions]
            if task_id not in step_ids and (task_id != get_run_id(task_id) or len(step_ids) != 1):
                names = ", ".join(map(shorten_task_id, step_ids))
                raise CoveyError(
                    f'"{shorten_task_id(task_id)}" has no unanswered question of its own.',
                    code="no_question_waiting",
                    hint=names and f"These steps have one: {names}.",
                )
            task_id = task_id if task_id in step_ids else step_ids[0]
            await hub.answer_question(task_id, answer)
            return await _build_reply(hub, task_id, 'Answered "{}". The next free worker continues it.')

    async def retry_task(self, task_id: str, feedback: str) -> Reply[TaskChanged]:
        """Resume the run of `task_id`, or send its plan or answer back with `feedback`."""
        async with self._use_client() as hub:
            run = await hub.run(get_run_id(task_id))
            if run.needs and feedback:
                if step := next((each for each in run.steps if each.task_id == task_id != run.task_id), None):
                    feedback = f"About {step.title!r}: {feedback}"
                match = _PART_KEY.fullmatch(task_id.removeprefix(run.task_id))
                parts = [each.number for each in run.plan if match and each.number == int(match[1])]
                text = await _send_back(hub, run, feedback, list(filter(None, parts)))
                return await _build_reply(hub, run.task_id, text)
            if run.needs:
                message = f'"{shorten_task_id(run.task_id)}" waits for your decision.'
                raise CoveyError(message, code="feedback_required", hint="To send it back, give FEEDBACK.")
            await hub.retry_run(run.task_id, feedback)
            return await _build_reply(hub, run.task_id, 'Retrying "{}". Its finished steps are kept.')

    async def instruct_task(self, task_id: str, text: str) -> Reply[TaskChanged]:
        """Send `text` to a run or step that is under way, or send a finished run back with it."""
        async with self._mirror.use_client() as hub:
            run = await hub.run(get_run_id(task_id))
        if run.needs or run.status != "running":
            return await self.retry_task(task_id, text)
        if any(step.task_id == task_id and step.state == "completed" for step in run.steps):
            raise CoveyError(
                f'"{shorten_task_id(task_id)}" has finished, and its run is still under way.',
                code="task_closed",
                hint="Send it back once the run's answer waits for you, or instruct the run now.",
            )
        return await self.update_task(task_id, table.UpdateTask(task_id=task_id, detail=text))

    async def cancel_task(self, task_id: str) -> Reply[TaskChanged]:
        if task_id != (run_id := get_run_id(task_id)):
            raise CoveyError(
                f'"{shorten_task_id(task_id)}" is a step, and a hub cancels only whole runs.',
                code="not_a_run",
                hint=f"Its run is {shorten_task_id(run_id)}.",
            )
        async with self._use_client() as hub:
            await hub.cancel(run_id)
            return await _build_reply(hub, run_id, 'Cancelled "{}".')

    async def require_deletable(self, task_id: str) -> None:
        """Raise CoveyError unless `task_id` is a run that has ended."""
        name = shorten_task_id(run_id := get_run_id(task_id))
        if task_id != run_id:
            message = f'"{shorten_task_id(task_id)}" is a step, and a hub deletes only whole runs.'
            raise CoveyError(message, code="not_a_run", hint=f"Its run is {name}.")
        if (status := await self.fetch_status(run_id)) in ("running", "awaiting_acceptance"):
            command = "cancel" if status == "running" else "approve"
            hint = f"`covey task {command} {name}` ends it."
            raise CoveyError(f'"{name}" has not ended.', code="run_not_ended", hint=hint)

    async def fetch_status(self, run_id: str) -> str:
        async with self._mirror.use_client() as hub:
            return (await hub.run(run_id)).status

    async def delete_run(self, name: str) -> None:
        """Have the hub delete the files of the run with the id or short name `name`."""
        async with self._mirror.use_client() as hub:
            await hub.call("POST /a2a/swarm/delete", RunDeletionRequest(name), RunDeleted)

    async def update_task(self, task_id: str, call: table.UpdateTask) -> Reply[TaskChanged]:
        """Send `detail` as an instruction, and change the limits of a run."""
        run_id, has_limits = get_run_id(task_id), (call.max_cost_usd, call.max_tokens) != (None, None)
        unsupported = [name for name in _UNSUPPORTED_EDITS if getattr(call, name) is not None]
        if unsupported or (has_limits and task_id != run_id) or not (call.detail or has_limits):
            fields = ", ".join(unsupported) or ("limit" if has_limits else "detail")
            raise CoveyError(
                f'"{shorten_task_id(task_id)}" is on the hub, which cannot set its {fields}.',
                code="invalid_argument",
                hint="--detail sends a run or a step an instruction. A run also takes --max-cost and "
                "--max-tokens.",
            )
        if len(call.detail or "") > _MAX_INSTRUCTION_LENGTH:
            message = f"An instruction for a hub's task has at most {_MAX_INSTRUCTION_LENGTH:,} characters."
            raise CoveyError(message, code="invalid_argument")
        async with self._use_client() as hub:
            view = build_run_task_view(run := await hub.run(run_id), await hub.task(task_id))
            if view.status != "open" or (call.detail and run.status != "running"):
                raise CoveyError(
                    f'"{shorten_task_id(task_id)}" has finished, so no agent would get the change.',
                    code="task_closed",
                    hint="`covey task retry ID FEEDBACK` sends an answer back, or resumes a run that failed.",
                )
            sentences = []
            if has_limits:
                await hub.change_budget(BudgetChange(run_id, call.max_cost_usd, call.max_tokens))
                sentences.append('Changed the limit of "{}".')
            if call.detail:
                instruction = api.Instruction(run_id, call.detail, None if task_id == run_id else [task_id])
                await hub.call(f"POST /a2a/task/{segment(run_id)}/inject", instruction, api.Injected)
                sentences.append('Sent to "{}" as an instruction, which later attempts get too.')
            return await _build_reply(hub, task_id, " ".join(sentences))

    async def decide_run(self, task_id: str, call: DecideRun) -> Reply:
        name = shorten_task_id(task_id)
        async with self._use_client() as hub:
            await self._mirror.refresh_outlines(hub)
            outline, run = self.outlines.get(task_id), await hub.run(get_run_id(task_id))
            if task_id != run.task_id or not run.needs:
                raise CoveyError(f'"{name}" has no plan or answer that waits for you.', code="no_request")
            if call.key and not (outline and call.key.endswith(f":{task_id}:{outline.revision}")):
                raise CoveyError(
                    f'"{name}" has changed since you read it.',
                    code="attention_changed",
                    hint="Read it again.",
                )
            if call.feedback:
                text = await _send_back(hub, run, call.feedback)
            elif run.needs == "plan_confirmation":
                await hub.decide_plan(PlanDecision(task_id))
                text = 'Confirmed the plan of "{}".'
            else:
                await hub.accept(task_id)
                text = 'Accepted the answer of "{}".'
                delivery = PendingRun(self._connector.state_directory, task_id).read_delivery()
                if run.commit and delivery:
                    text += f" Its commit joins the merge queue of {delivery.directory}."
                elif run.commit or any(file.node_id for file in run.files):
                    outputs = "commit" if run.commit else "files"
                    text += f" `covey swarm --resume {name}` fetches its {outputs}."
        return Reply(Result(), text.replace("{}", name))

    @contextlib.asynccontextmanager
    async def _use_client(self) -> AsyncIterator[HubClient]:
        async with self._mirror.use_client() as hub:
            yield hub
            await self._mirror.refresh_outlines(hub)

    def _expand_name(self, name: str) -> str:
        suffix, separator, key = name.removeprefix(RUN_NAME_PREFIX).partition("-")
        local_ids = (
            get_run_id(task_id)
            for session in self._connector.sessions.values()
            for task_id in session.assignments.store.by_task_id
        )
        run_id = next((each for each in (*self.outlines, *local_ids) if each[-8:] == suffix), "")
        return run_id and f"{run_id}{separator}{key}"


async def _send_back(hub: HubClient, run: RunView, feedback: str, parts: Sequence[int] = ()) -> str:
    if run.needs == "plan_confirmation":
        await hub.decide_plan(PlanDecision(run.task_id, feedback=feedback))
        return '"{}" is being planned again.'
    await hub.send_back(run.task_id, feedback, parts)
    return 'Sent the answer of "{}" back.'


async def _build_reply(hub: HubClient, task_id: str, template: str) -> Reply[TaskChanged]:
    """`template` has `{}` for the task's name."""
    name = shorten_task_id(task_id)
    view = build_run_task_view(await hub.run(get_run_id(task_id)), await hub.task(task_id))
    return Reply(TaskChanged(task=view), template.replace("{}", name))
