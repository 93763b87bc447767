"""An agent's files are removed only once they are delivered, and the user is given the path of the rest."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from covey.errors import CoveyError
from covey.hubclient.files import Attachment
from covey.hubclient.runs import NewGoal
from covey.operations.table import AwaitPeerEvent, CompleteTask, FailTask, NextTask, ReleaseTask
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio


@pytest.fixture
async def step(hub_host, owner_client, tmp_path):
    """Yield a worker's client, and the task that it holds. The task has one input file."""
    attachments = [Attachment(filename="docs/input.txt", content="original")]
    goal = await owner_client.submit(NewGoal(title="Draft it", strategy="single", attachments=attachments))
    client = hub_host.open_client("drafter", attach=True, is_worker=True, working_directory=str(tmp_path))
    with client:
        yield client, client.call(NextTask(wait_seconds=30)).task
    with contextlib.suppress(CoveyError):
        await owner_client.cancel(goal.task_id)


@pytest.mark.parametrize("ending", ["fail", "release", "cancel", "disconnect"])
async def test_files_are_kept_when_step_ends_without_result(hub_host, owner_client, step, ending):
    client, task = step
    write_files(task.folder, {"draft.txt": "half done"})
    if ending == "fail":
        assert task.folder in client.send_request(FailTask(task_id=task.task_id, reason="Stuck")).text
    elif ending == "release":
        assert task.folder in client.send_request(ReleaseTask(task_id=task.task_id)).text
    elif ending == "cancel":
        await owner_client.cancel(task.task_id)
        events = client.call(AwaitPeerEvent(timeout_seconds=30, mail_only=True)).events
        assert task.folder in events[-1].text
    else:
        client.close()

    wait_until(lambda: task.folder in hub_host.run_command("hub", "status").stdout)
    assert read_files(task.folder) == {"draft.txt": "half done", "docs/input.txt": "original"}


async def test_doctor_lists_kept_directory_until_it_is_removed(hub_host, step):
    client, task = step
    write_files(task.folder, {"docs/input.txt": "edited"})
    assert client.call(FailTask(task_id=task.task_id, reason="Stuck")).task.folder == task.folder

    assert task.folder in hub_host.run_command("doctor", check=False).stdout
    shutil.rmtree(task.folder)
    assert task.folder not in hub_host.run_command("doctor", check=False).stdout


@pytest.mark.parametrize("name", [".git/HEAD", "../notes.txt", "__pycache__/notes.txt", "link"])
async def test_completed_step_keeps_what_was_not_uploaded(step, name):
    client, task = step
    if name == "link":
        Path(task.folder, name).symlink_to("docs")  # noqa: ASYNC240
    else:
        write_files(task.folder, {name: "not uploaded"})

    assert task.folder in client.send_request(CompleteTask(task_id=task.task_id, result="Done")).text
    assert os.path.lexists(Path(task.folder, name))  # noqa: ASYNC240


@pytest.mark.parametrize("ending", ["complete", "release"])
async def test_directory_with_nothing_undelivered_is_removed(step, tmp_path, ending):
    client, task = step
    write_files(task.folder, {"__pycache__/module.cpython-314.pyc": "bytecode"})
    if ending == "complete":
        write_files(task.folder, {"docs/input.txt": "edited", "deep/new.txt": "new"})
        client.call(CompleteTask(task_id=task.task_id, result="Done"))
    else:
        client.call(ReleaseTask(task_id=task.task_id))

    assert not os.listdir(tmp_path)


def write_files(directory, contents_by_name):
    for name, content in contents_by_name.items():
        (path := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


def read_files(directory):
    paths = (path for path in Path(directory).rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_text() for path in paths}
