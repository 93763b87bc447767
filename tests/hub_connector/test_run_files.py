"""A goal's attached files, through a real hub and node: ignore rules, deletions, merges and limits."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest

from covey.errors import CoveyError
from covey.hub_connector.goals import list_deleted_files, list_output_files
from covey.hubclient.files import MAX_FILES, Attachment
from covey.hubclient.runs import NewGoal, PlanPart
from covey.operations.table import CompleteTask, NextTask
from tests.hub_connector.harness import make_valid_result, run_fake_agents
from tests.hub_connector.test_kept_files import read_files, write_files
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio

TEXT = "".join(f"line {number}\n" for number in range(20))


def edit_file(task, name, old, new):
    path = Path(task.folder, name)
    path.write_text(path.read_text().replace(f"{old}\n", f"{new}\n"))


def move_file(task, source, target):
    Path(task.folder, source).rename(Path(task.folder, target))


@pytest.fixture
async def parts(hub_host, owner_client, tmp_path):
    """Yield the clients and tasks of two builders that started from the same files."""
    names = ["shared.txt", "old.txt", "first.txt", "second.txt"]
    attachments = [Attachment(filename=name, content=TEXT.replace("line 1", f"{name} 1")) for name in names]
    plan = [PlanPart("One"), PlanPart("Two")]
    goal = await owner_client.submit(
        NewGoal(title="Edit", strategy="pdri", subtasks=plan, attachments=attachments)
    )
    with contextlib.ExitStack() as cleanup:
        clients = [
            cleanup.enter_context(
                hub_host.open_client(name, attach=True, is_worker=True, working_directory=str(tmp_path))
            )
            for name in ("left", "right")
        ]
        yield [(client, client.call(NextTask(wait_seconds=30)).task) for client in clients]
        await owner_client.cancel(goal.task_id)


def complete_task(client, task):
    client.call(CompleteTask(task_id=task.task_id, result="Done"))


async def test_concurrent_edits_deletions_and_renames_are_merged(parts, tmp_path):
    (left, left_task), (right, right_task) = parts
    edit_file(left_task, "shared.txt", "line 0", "LEFT")
    edit_file(right_task, "shared.txt", "line 9", "RIGHT")
    os.remove(Path(left_task.folder, "old.txt"))
    move_file(left_task, "first.txt", "renamed-first.txt")
    edit_file(right_task, "first.txt", "line 5", "RIGHT")
    edit_file(left_task, "second.txt", "line 5", "LEFT")
    move_file(right_task, "second.txt", "renamed-second.txt")
    edit_file(right_task, "renamed-second.txt", "line 9", "RIGHT")
    complete_task(left, left_task)
    complete_task(right, right_task)

    review = wait_until(lambda: left.call(NextTask()).task or right.call(NextTask()).task)
    changed_lines = {
        name: [line for line in text.splitlines() if line.isupper()]
        for name, text in read_files(review.folder).items()
    }
    assert changed_lines == {
        "shared.txt": ["LEFT", "RIGHT"],
        "renamed-first.txt": ["RIGHT"],
        "renamed-second.txt": ["LEFT", "RIGHT"],
    }
    assert sorted(name for each in review.dependencies for name in each.deleted_files) == [
        "first.txt",
        "old.txt",
        "second.txt",
    ]
    assert os.listdir(tmp_path) == [Path(review.folder).parent.name]


async def test_conflicts_go_back_to_their_author(parts, owner_client):
    (left, left_task), (right, right_task) = parts
    for task, text in ((left_task, "LEFT"), (right_task, "RIGHT")):
        edit_file(task, "shared.txt", "line 0", text)
        write_files(task.folder, {"image.png": f"\0{text}"})
    os.remove(Path(left_task.folder, "old.txt"))
    edit_file(right_task, "old.txt", "line 0", "RIGHT")
    complete_task(left, left_task)

    with pytest.raises(CoveyError) as refusal:
        complete_task(right, right_task)
    assert refusal.value.details["conflicts"] == ["image.png", "old.txt", "shared.txt"]
    retry = right.call(NextTask()).task
    assert (retry.folder, retry.attempts, "another step deleted it" in retry.last_error) == (
        right_task.folder,
        0,
        True,
    )
    files = read_files(retry.folder)
    assert (files["image.png"], files["image.theirs.png"]) == ("\0RIGHT", "\0LEFT")
    assert files["shared.txt"].startswith("<<<<<<< yours\nRIGHT\n||||||| original\nline 0\n=======\nLEFT\n")
    with pytest.raises(CoveyError, match=r"still have conflict markers: shared\.txt"):
        complete_task(right, retry)
    write_files(retry.folder, {"shared.txt": "BOTH"})
    os.remove(Path(retry.folder, "image.theirs.png"))
    complete_task(right, retry)

    run = await owner_client.run(retry.task_id)
    contents = {
        file.filename: await owner_client.download(file.artifact_id) for file in list_output_files(run)
    }
    assert {name: content[:6] for name, content in contents.items()} == {
        "shared.txt": b"BOTH",
        "image.png": b"\0RIGHT",
        "old.txt": b"RIGHT\n",
    }
    assert list_deleted_files(run) == []


def test_ignore_rules_apply_in_both_directions(hub_host, tmp_path):
    inputs = {".gitignore": "secrets.yaml\n*.pem\nvenv/\n/build/\n", "main.py": "old", "stale.py": "old"}
    inputs |= {"secrets.yaml": "KEY", "deploy.pem": "KEY", "venv/lib.py": "", "log 10:30.txt": "old"}
    write_files(tmp_path / "repo", inputs)
    received = {}

    def answer_task(task):
        received.update(read_files(task.folder))
        outputs = ["main.py", "log 10:30.txt", "aux.h", "new.pem", "build/main.o", "lib/build/keep.py"]
        outputs += ["node_modules/a/index.js", ".mypy_cache/CACHEDIR.TAG", "__pycache__/main.pyc"]
        write_files(Path(task.folder, "repo"), dict.fromkeys(outputs, "new"))
        os.remove(Path(task.folder, "repo/stale.py"))
        return "Done"

    arguments = ["swarm", "Tidy it", "--mode", "single", "--file", "repo"]
    assert "skip  repo/deploy.pem\n" in hub_host.run_command(*arguments, "--dry-run", cwd=tmp_path).stdout
    with run_fake_agents(hub_host, ["tidier"], answer_task):
        result = hub_host.run_command(*arguments, "--yes", "--json", "--out", "out", cwd=tmp_path)

    assert set(received) == {"repo/main.py", "repo/stale.py", "repo/log 10:30.txt"}
    assert set(read_files(tmp_path / "out/repo")) == {
        "main.py",
        "log 10:30.txt",
        "aux.h",
        "lib/build/keep.py",
    }
    assert json.loads(result.stdout)["deleted"] == ["repo/stale.py"]
    (kept_file,) = hub_host.cwd.glob(".covey-task-*/files/repo/new.pem")
    shutil.rmtree(kept_file.parents[2])


def test_5000_files_of_over_16_mib_are_each_edited(hub_host, tmp_path):
    inputs = {f"{number % 50}/{number}.txt": f"{number:04}" * 900 for number in range(5000)}
    write_files(tmp_path / "tree", inputs)

    def answer_task(task):
        write_files(task.folder, {name: f"{text}!" for name, text in read_files(task.folder).items()})
        return "Done"

    with run_fake_agents(hub_host, ["editor"], answer_task):
        arguments = ["Edit all", "--mode", "single", "--file", "tree", "--yes", "--out", "out"]
        hub_host.run_command("swarm", *arguments, cwd=tmp_path)

    assert read_files(tmp_path / "out/tree") == {name: f"{text}!" for name, text in inputs.items()}


async def test_refusal_that_cannot_change_is_not_retried(hub_host, owner_client, tmp_path):
    attachments = [Attachment(filename=str(number), content="") for number in range(MAX_FILES)]
    goal = await owner_client.submit(NewGoal(title="Add one", strategy="single", attachments=attachments))
    script = "echo run >> runs; cd .covey-task-*/files; touch more; echo Added"

    hub_host.run_command("work", "--until-empty", "--", "sh", "-c", script, cwd=tmp_path, check=False)

    assert read_files(tmp_path)["runs"] == "run\n"
    stderr = hub_host.run_command("swarm", "--resume", goal.task_id, check=False).stderr
    assert "A run is limited to 10,000 files" in stderr


async def test_judge_sees_whose_file_is_whose_and_the_best_are_applied(hub_host, owner_client):
    seen_by_judge = {}

    def answer_task(task):
        number = task.task_id[-1]
        if task.role == "solver":
            write_files(task.folder, {"solution.txt": number, f"only-{number}.txt": number})
            return "Solved"
        seen_by_judge.update({each.task_id[-1]: each.changed_files for each in task.dependencies})
        result, winner = make_valid_result(task.result_schema), "1" if task.last_error else "2"
        return result | {
            "scores": [row | {"score": 90 * (row["task_id"][-1] == winner)} for row in result["scores"]]
        }

    async def read_outputs():
        run_files = list_output_files(await owner_client.outcome(goal.task_id))
        return {
            file.filename: await owner_client.download(file.artifact_id)
            for file in run_files
            if not file.filename.startswith("candidates/")
        }

    with run_fake_agents(hub_host, ["solver-a", "solver-b"], answer_task):
        goal = await owner_client.submit(NewGoal(title="Solve it", strategy="diverge", solvers=2))
        assert await read_outputs() == {"solution.txt": b"2", "only-2.txt": b"2"}
        await owner_client.send_back(goal.task_id, "I prefer the first")
        assert await read_outputs() == {"solution.txt": b"1", "only-1.txt": b"1"}
    await owner_client.accept(goal.task_id)

    assert seen_by_judge["1"] == ["candidates/answer-1/only-1.txt", "candidates/answer-1/solution.txt"]
