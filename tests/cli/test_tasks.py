"""`covey task`."""

import pytest

from tests.support import cli_runner as support
from tests.support.repositories import create_repository

cli_runner, cli_machine = support.cli_runner, support.cli_machine


def test_task_is_added_listed_edited_and_shown(cli_runner):
    cli_runner(
        "task", "add", "Write", "the", "parser", "--id", "parser", "-d", "-", stdin="\ufeffline 1\nline 2\n"
    )
    tests = cli_runner.run_json(
        "task", "add", "Test it", "--after", "parser", "--needs", "python,qa", "-p", 8
    )["taskId"]
    assert [" ".join(line.split()) for line in cli_runner("task", "list").splitlines()] == [
        "ID STATE PRI TITLE NOTE",
        f"{tests} blocked 8 Test it after parser; needs python, qa",
        "parser ready 5 Write the parser",
    ]
    assert "\nDetail:\n  line 1\n  line 2\n" in cli_runner("task", "show", "parser")

    cli_runner("task", "edit", tests, "--after", "", "--pause", "-p", 0, "--for", "human")
    edited = cli_runner.run_json("task", "show", tests)
    assert (edited.get("deps"), edited["paused"], edited["priority"]) == (None, True, 0)
    assert [task["taskId"] for task in cli_runner.run_json("task", "list", "--mine")] == [tests]
    assert "paused" not in cli_runner.run_json("task", "edit", tests, "--resume")


def test_result_is_exact_in_pipe_and_sanitized_in_listing(cli_runner):
    result = "\x1b[2Jé\r\n" + "x" * 100_000
    with cli_runner.create_agent("doer") as agent:
        agent.complete(agent.add_task("Clear \x1b[2J the screen", task_id="clear"), result)
    assert cli_runner.run_command("task", "show", "clear", "--result").stdout_bytes == f"{result}\n".encode()
    assert cli_runner.run_json("task", "show", "clear")["result"] == result
    assert "\ufffd[2J" in cli_runner("task", "list", "--all")
    assert "\ufffd[2J" in cli_runner("task", "show", "clear")
    assert "covey task retry clear" in cli_runner.run_expecting_error("task", "edit", "clear", "-p", 1)


def test_user_can_cancel_leased_task_but_worker_cannot(cli_runner):
    with cli_runner.create_agent("holder") as holder:
        holder.claim(holder.add_task("Held", task_id="held"))
        holder.add_task("Later", task_id="later", deps="held")
        assert "is held by" in cli_runner.run_expecting_error(
            "task", "cancel", "held", COVEY_WORKER="1", COVEY_AGENT="other"
        )
        assert 'Did you mean "later"' in cli_runner.run_expecting_error("task", "cancel", "held", "latr")
        assert holder.task("held").status == "open"
        assert "strands later" in cli_runner("task", "cancel", "held", "--reason", "changed plans")
        assert "changed plans" in holder.inbox()[0].text


def test_unknown_dependency_warns_in_json_mode(cli_runner):
    cli_runner("task", "add", "Schema", "--id", "schema")
    assert (
        'did you mean "schema"'
        in cli_runner.run_command("task", "add", "Next", "--after", "shema", "--json").stderr
    )


@pytest.mark.parametrize(
    ("arguments", "expected_hint"),
    [
        (["add"], "Give a title"),
        (["add", "Title", "--dry-run"], "need --file"),
        (["add", "Title", "--file", "-"], "cannot go with a title"),
        (["add", "Title", "--for", "zzz"], "`covey agents`"),
        (["edit", "any"], "Nothing to change"),
        (["show", "zzz"], "`covey task list`"),
        (["show", ""], "cannot be empty"),
    ],
)
def test_invalid_arguments_give_hint(cli_runner, arguments, expected_hint):
    assert expected_hint in cli_runner.run_expecting_error("task", *arguments)


def test_file_import_is_ordered_and_idempotent(cli_runner, tmp_path):
    plan = tmp_path / "plan.md"
    plan.write_text(
        "- [ ] Ship\n  - [ ] Build, then check\n    after: Design, Research\n  - [x] Research\n- [ ] Design\n"
    )
    assert "Would add 3" in cli_runner("task", "add", "--file", plan, "--dry-run")
    assert cli_runner.run_json("task", "list") == []
    design, build, ship = cli_runner.run_json("task", "add", "--file", plan, "--needs", "docs")
    assert (design["title"], build["deps"], ship["deps"]) == ("Design", [design["taskId"]], [build["taskId"]])
    assert cli_runner.run_json("task", "show", build["taskId"])["needs"] == ["docs"]

    plan.write_text(plan.read_text() + "- [ ] Announce\n  after: build, then check\n")
    assert cli_runner("task", "add", "--file", plan).endswith(
        f"after {build['taskId']}\nAdded 1; 3 already in the backlog; 1 marked as done in the file.\n"
    )


def test_file_is_validated_against_unlisted_open_tasks(cli_runner, tmp_path):
    cli_runner("task", "add", "Build", "--id", "build", "--after", "design")
    cli_runner("task", "add", "Ship", "--id", "shipping", "--after", "build")
    plan = tmp_path / "plan.csv"
    plan.write_text("id,title,after\ndesign,Design,shipping\nparty,Party,shiping\n")
    error_text = cli_runner.run_expecting_error("task", "add", "--file", plan)
    assert "wait for each other" in error_text
    assert 'Did you mean "shipping"' in error_text


def test_reused_task_id_gives_working_hint(cli_runner):
    cli_runner("task", "add", "Once", "--id", "once")
    assert "covey task edit" in cli_runner.run_expecting_error("task", "add", "Once", "--id", "once")
    cli_runner("task", "cancel", "once")
    assert "covey task retry once" in cli_runner.run_expecting_error("task", "add", "Once", "--id", "once")
    assert "It replaces" in cli_runner("task", "add", "Once", "--replaces", "once")


def test_finished_rows_are_readded_only_with_again_flag(cli_runner):
    add = ("task", "add", "--file", "-", "--format", "markdown")
    plan = "- [ ] Sweep\n- [ ] Sweep\n- [ ] Mop\n"
    first, _, mop = (task["taskId"] for task in cli_runner.run_json(*add, stdin=plan))
    with cli_runner.create_agent("cleaner") as cleaner:
        cleaner.complete(first)
        cleaner.cancel(mop)
    again = cli_runner.run_command(*add, stdin=plan)
    assert again.stdout == "Added 0; 1 already in the backlog; 2 finished before.\n"
    assert f"not added again: {mop}." in again.stderr
    assert [task["title"] for task in cli_runner.run_json(*add, "--again", stdin=plan)] == ["Sweep", "Mop"]


def test_rows_never_match_tasks_of_another_repository(cli_runner, tmp_path, monkeypatch):
    add = ("task", "add", "--file", "-", "--format", "csv")
    with_ids, without_ids = "id,title\nset-up,Set up\n", "title,after\nLint,\nTag,Lint\n"
    monkeypatch.chdir(create_repository(tmp_path / "one", {"one": "1"}))
    cli_runner(*add, stdin=with_ids)
    other_task, _ = cli_runner.run_json(*add, stdin=without_ids)
    monkeypatch.chdir(create_repository(tmp_path / "two", {"two": "2"}))
    assert "another repository" in cli_runner.run_expecting_error(*add, stdin=with_ids)
    lint, tag = cli_runner.run_json(*add, stdin=without_ids)
    assert tag["deps"] == [lint["taskId"]] != [other_task["taskId"]]
    assert cli_runner.run_json(*add, stdin=without_ids) == []


def test_all_file_errors_are_reported_and_nothing_is_added(cli_runner):
    cli_runner("task", "add", "Waits for the file", "--id", "waiter", "--after", "loop")
    rows = [
        "id,title,after,assignee,files,priority",
        "fine,Fine",
        "fine,Twice",
        "typo,Typo,fyne",
        ",Nobody's,,zzz",
        ",Outside,,,../etc",
        ",Urgent,,,,P0",
        "waiter,Not the same task",
        f",{'long' * 51}",
        "no id,Spaced",
        "untitled,",
        "loop,Loop,waiter",
    ]
    error_lines = cli_runner.run_expecting_error(
        "task", "add", "--file", "-", "--format", "csv", stdin="\n".join(rows)
    ).splitlines()
    expected_errors = [
        "also used on line 2",
        'Did you mean "fine"',
        '"zzz"',
        "is outside",
        '"P0"',
        "another task",
    ]
    expected_errors += ["204 characters", "cannot be a task id", "no title", "wait for each other"]
    for line, (error_line, expected_error) in enumerate(
        zip(error_lines[1:], expected_errors, strict=True), 3
    ):
        assert error_line.startswith(f"  line {line}: ")
        assert expected_error in error_line
    assert len(cli_runner.run_json("task", "list")) == 1


def test_delete_erases_task_and_names_its_copies_and_dependents(cli_runner):
    cli_runner("task", "add", "Use key sk-123", "--id", "leak")
    cli_runner("task", "add", "Use key sk-123", "--id", "redo", "--replaces", "leak")
    cli_runner("task", "add", "Next", "--id", "next", "--after", "redo")
    assert "No task" in cli_runner.run_expecting_error("task", "delete", "leak", "typo")
    assert "covey task delete redo" in cli_runner.run_command("task", "delete", "leak").stderr
    assert cli_runner.run_json("task", "delete", "leak", "redo") == {
        "deleted": ["leak", "redo"],
        "stranded": ["next"],
    }
    listed_ids = {task["taskId"] for task in cli_runner.run_json("task", "list", "--all")}
    assert listed_ids & {"leak", "redo", "next"} == {"next"}
    assert "This task was deleted." in cli_runner("task", "show", "leak")
    assert "sk-123" not in cli_runner("export")
