"""Calls tools and parses their text results as a model would."""

import json


class ToolError(Exception):
    """The tool returned an error result."""


class ToolClient:
    """`await agent.push_context(key=..., value=...)` returns parsed JSON, or else the text."""

    async def call_tool(self, tool, /, **arguments):
        raise TypeError("a subclass carries the call")

    def __getattr__(self, tool):
        async def call(**arguments):
            text = await self.call_tool(tool, **arguments)
            return json.loads(text) if text.startswith("{") else text

        return call

    async def call_for_data(self, tool, /, **arguments):
        """Call `tool`, and return the text that follows the notice."""
        return (await self.call_tool(tool, **arguments)).partition("\n\n")[2]

    async def get_document(self, **arguments):
        return json.loads(await self.call_for_data("pull_context", **arguments))

    async def get_task(self, task_id):
        return (await self.list_tasks(task_id=task_id))["tasks"][0]

    async def wait_for_event(self, kind, since_seq=0, **fields):
        """Wait for the first event of `kind` after `since_seq` that has `fields`."""
        while isinstance(
            result := await self.await_peer_event(since_seq=since_seq, timeout_seconds=30), dict
        ):
            for event in result["events"]:
                if event["kind"] == kind and fields.items() <= event.items():
                    return event
            since_seq = result["nextCursor"]
        raise TimeoutError(f"no {kind} event with {fields}")

    async def read_messages(self):
        """Return all unread messages, without waiting."""
        messages = []
        while isinstance(result := await self.await_peer_event(timeout_seconds=0, mail_only=True), dict):
            messages += result["events"]
        return messages
