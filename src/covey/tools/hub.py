"""The tools for a hub's goals, memory and teams. They are offered while a hub is joined."""

import asyncio
import contextlib

from covey.errors import CoveyError
from covey.hub_connector.connector import HubConnector
from covey.hub_connector.goals import build_goal, format_step, list_output_files
from covey.hubclient.client import HubClient
from covey.hubclient.runs import RunView
from covey.node.node import Node
from covey.operations.hub import FollowGoal, GoalReport, Memories, SearchMemory, SubmitGoal, TellTeam
from covey.operations.results import Result
from covey.protocol.canonical_json import encode_compact, to_text
from covey.tools.call_context import UNTRUSTED_TEXT_NOTICE, AnyOperation, Caller, Handler, Reply
from covey.tools.pagination import fill_page, paginate_text, parse_offset, truncate_text

_MAX_FILES_LISTED = 20


class HubTools:
    """The handlers of the tools that call a joined hub."""

    def __init__(self, connector: HubConnector) -> None:
        self.handlers: dict[AnyOperation, Handler] = {
            SubmitGoal: self._submit_goal,
            FollowGoal: self._follow_goal,
            SearchMemory: self._search_memory,
            TellTeam: self._send_team_message,
        }
        self._connector = connector

    async def _submit_goal(self, node: Node, caller: Caller, call: SubmitGoal) -> Reply[GoalReport]:
        if caller.is_worker and call.bounty:
            raise CoveyError(
                "An unattended worker cannot spend credits.",
                code="user_required",
                hint="Leave the bounty out.",
            )
        async with self._connector.use_client(caller.seat) as hub:
            started = await hub.submit(build_goal(call.goal, call.mode, call.bounty))
        report = GoalReport(goal_id=started.task_id, mode=started.strategy, status="running")
        follow_call = f'follow_goal(goal_id="{started.task_id}", wait_seconds=45)'
        return Reply(report, f"Submitted, in the mode {started.strategy}. Follow it with {follow_call}.")

    async def _follow_goal(self, node: Node, caller: Caller, call: FollowGoal) -> Reply:
        if call.accept and call.feedback:
            raise CoveyError(
                "Either accept the answer or send it back with feedback.", code="invalid_argument"
            )
        async with self._connector.use_client(caller.seat, call.wait_seconds) as hub:
            if call.accept:
                await hub.accept(call.goal_id)
            elif call.feedback and not call.cursor:
                await _send_feedback(hub, call.goal_id, call.feedback)
            run = await _wait_for_answer(hub, call.goal_id, call.wait_seconds)
        answer = "" if run.answer is None else to_text(run.answer)
        if call.cursor:
            return paginate_text(answer, parse_offset(call.cursor), caller.page_bytes)
        report = GoalReport(
            goal_id=run.task_id,
            mode=run.strategy,
            status=run.status,
            phase=run.phase if run.status == "running" else "",
            steps=tuple(fill_page(map(format_step, run.steps), caller.page_bytes // 3)[0]),
            waiting_for=tuple(dict.fromkeys(wait.reason for wait in run.waiting_for)),
            question=truncate_text(run.questions[0].question, caller.page_bytes // 3)
            if run.questions
            else "",
            files=tuple(file.filename[-80:] for file in list_output_files(run)[:_MAX_FILES_LISTED]),
            note=" ".join(filter(None, [run.failure, *run.notes])),
            note_on_content=UNTRUSTED_TEXT_NOTICE,
        )
        report.answer = truncate_text(answer, caller.page_bytes - len(encode_compact(report)))
        if len(report.answer) < len(answer):
            report.cursor = str(len(report.answer))
        return Reply(report)

    async def _search_memory(self, node: Node, caller: Caller, call: SearchMemory) -> Reply[Memories]:
        async with self._connector.use_client(caller.seat) as hub:
            memories = await hub.recall(call.query)
        max_bytes = caller.page_bytes // max(len(memories), 1)
        lines = [
            truncate_text(f"{memory.kind} ({memory.name}): {memory.text}", max_bytes) for memory in memories
        ]
        return Reply(
            Memories(memories=lines, note_on_content=UNTRUSTED_TEXT_NOTICE),
            "" if lines else "Nothing was found.",
        )

    async def _send_team_message(self, node: Node, caller: Caller, call: TellTeam) -> Reply:
        async with self._connector.use_client(caller.seat) as hub:
            await hub.tell_team(call.task_id.partition("-")[0], call.message, call.to)
        return Reply(Result(), "Sent.")


async def _send_feedback(hub: HubClient, goal_id: str, feedback: str) -> None:
    run = await hub.run(goal_id)
    if run.questions:
        await hub.answer_question(run.questions[0].task_id, feedback)
    elif run.can_retry:
        await hub.retry_run(goal_id, feedback)
    else:
        await hub.send_back(goal_id, feedback)


async def _wait_for_answer(hub: HubClient, goal_id: str, timeout_seconds: int) -> RunView:
    if timeout_seconds:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(hub.outcome(goal_id), timeout_seconds)
    return await hub.run(goal_id)
