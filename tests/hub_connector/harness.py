"""Test support for nodes that host a hub, and fake agents that return schema-conforming results."""

import contextlib
import re
import threading

from covey.errors import CoveyError
from covey.hub_connector.membership import read_membership
from covey.operations.hub import ShowHub
from covey.operations.table import CompleteTask, FailTask, NextTask

HUB_SETTINGS = {"hub_port": 0, "hub_embeddings": "off", "hub_patience_seconds": 1, "transports": "iroh"}


def get_hub_status(machine):
    with machine.open_client() as node:
        return node.call(ShowHub())


def get_hub_credentials(machine):
    return get_hub_status(machine).url, read_membership(machine.state_directory).operator_token


def get_join_arguments(hub_host):
    return re.search("covey (hub join .*)", hub_host.run_command("hub", "share").stdout)[1].split()


def make_valid_result(schema, index=0):
    match schema:
        case None:
            return "some text"
        case {"enum": options}:
            return options[index % len(options)]
        case {"type": "object"}:
            return {name: make_valid_result(schema["properties"][name], index) for name in schema["required"]}
        case {"type": "array"}:
            return [make_valid_result(schema["items"], n) for n in range(schema.get("minItems", 0))]
        case {"type": "number" | "integer"}:
            return schema["maximum"]
        case {"type": "boolean"}:
            return True
    return "some text"


@contextlib.contextmanager
def run_fake_agents(machine, names, answer=lambda task: make_valid_result(task.result_schema)):
    """Run one agent thread for each of `names`. All are in the hub's worker pool on entry.

    An agent fails a task for which `answer` returns None.
    """
    done, errors = threading.Event(), []

    def run_agent(node, first_task):
        try:
            task = first_task
            while not done.is_set():
                if task and (result := answer(task)) is not None:
                    node.call(CompleteTask(task_id=task.task_id, result=result))
                elif task:
                    node.call(FailTask(task_id=task.task_id, reason="No result"))
                task = node.call(NextTask(wait_seconds=1)).task
        except CoveyError as error:
            errors.append(error)

    with contextlib.ExitStack() as exit_stack:
        for name in names:
            node = exit_stack.enter_context(machine.open_client(name, attach=True, is_worker=True))
            thread = threading.Thread(target=run_agent, args=(node, node.call(NextTask()).task))
            thread.start()
            exit_stack.callback(thread.join, 30)
        try:
            yield
        finally:
            done.set()
    assert not errors
