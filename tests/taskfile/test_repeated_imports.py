"""Importing a tool's file again, after the tool or Covey has changed its tasks."""

import json

import pytest

from covey.errors import CoveyError
from tests.support.repositories import create_repository
from tests.support.workers import start_machine

PLAN = "specs/001-shop/tasks.md"


@pytest.fixture
def cli_machine(tmp_path_factory):
    """A node for each test, since ids such as T001 stay taken."""
    with start_machine(tmp_path_factory.mktemp("node")) as machine:
        yield machine


def make_plan(*titles):
    return "".join(f"- [ ] T{number:03} {title}\n" for number, title in enumerate(titles, 1))


def get_task(importer, task_id):
    return importer.cli_runner.run_json("task", "show", task_id)


def test_renumbered_plan_adds_only_new_task_in_its_position(importer):
    importer.add_file(PLAN, make_plan("Create the package", "Add the cart", "Write the guide"))
    assert importer.add_file(PLAN) == {}
    importer.cli_runner("task", "edit", "T002", "--title", "Renamed", "--detail", "Rewritten")
    added = importer.add_file(
        PLAN, make_plan("Create the package", "Add prices", "Add the cart", "Write the guide")
    )
    assert [(task_id, task["title"], task["deps"]) for task_id, task in added.items()] == [
        ("T002-2", "Add prices", ["T001"])
    ]
    assert get_task(importer, "T002")["deps"] == ["T001", "T002-2"]
    assert importer.add_file(PLAN) == {}


def test_finished_reworded_and_ticked_tasks_are_not_added_again(importer):
    importer.add_file(PLAN, make_plan("Create the package", "Add the cart", "Write the guide"))
    with importer.cli_runner.create_agent("ada") as ada:
        ada.complete("T001")
    text = make_plan("Create the package", "Add the cart", "Write the guide (started)")
    assert importer.add_file(PLAN, text.replace("[ ] T002", "[x] T002")) == {}
    assert "still open in the backlog: T002." in importer.stderr
    assert "not changed in the backlog: T003." in importer.stderr


def test_regenerated_plan_adds_different_task_under_used_number(importer):
    importer.add_file(PLAN, make_plan("Create the package"))
    assert list(importer.add_file(PLAN, make_plan("Translate every page"))) == ["T001-2"]


def test_plans_that_share_ids_and_titles_stay_separate(importer, tmp_path, monkeypatch):
    text = make_plan("Set up", "Run the checks")
    importer.add_file(PLAN, text)
    added = importer.add_file("specs/002-search/tasks.md", text)
    assert added["002-search-T002"]["deps"] == ["002-search-T001"]
    longer_text = make_plan("Set up", "Run the checks", "Ship")
    assert list(importer.add_file("specs/002-search/tasks.md", longer_text)) == ["002-search-T003"]
    importer.directory = create_repository(tmp_path / "other", {"other": "1"})
    monkeypatch.chdir(importer.directory)
    assert list(importer.add_file(PLAN, text)) == ["001-shop-T001", "001-shop-T002"]
    assert importer.add_file(PLAN) == {}


def test_copied_or_piped_plan_is_recognised(importer):
    text = make_plan("Create the package", "Add the cart", "Run the checks")
    importer.add_file(PLAN, text)
    assert importer.add_file("copy.md", text) == {}
    assert importer.add_file("-", stdin=text) == {}
    assert len(importer.add_file("-", stdin=make_plan("Index pages", "Rank pages", "Run the checks"))) == 3


def test_expanded_task_waits_for_its_new_subtasks(importer):
    task = {"id": 1, "title": "Fetch pages"}
    importer.add_file("tasks.json", {"tasks": [task]})
    added = importer.add_file("tasks.json", {"tasks": [task | {"subtasks": [{"id": 1, "title": "Retry"}]}]})
    assert list(added) == get_task(importer, "1")["blockedBy"] == ["1.1"]


def test_later_export_keeps_retitled_issue_and_waits_for_earlier_export(importer):
    header = "Summary,Issue key,Status,Inward issue link (Blocks)\n"
    importer.add_file("a.csv", header + "Get keys,APP-1,On Hold,\nPay,APP-2,To Do,\n")
    added = importer.add_file("b.csv", header + "Charge cards,APP-2,In Review,\nRotate,APP-3,To Do,APP-1\n")
    assert [(task_id, task["deps"]) for task_id, task in added.items()] == [("APP-3", ["APP-1"])]
    assert get_task(importer, "APP-1")["paused"]


def test_issue_is_not_added_in_two_repositories(importer, tmp_path, monkeypatch):
    text = "Summary,Issue key\nGet keys,APP-1\n"
    importer.add_file("-", stdin=text)
    monkeypatch.chdir(create_repository(tmp_path / "other", {"other": "1"}))
    with pytest.raises(CoveyError, match="another repository"):
        importer.add_file("-", stdin=text)


def test_issues_of_two_github_repositories_stay_separate(importer):
    for name, expected_id in (("web", "gh-1"), ("api", "acme-api-gh-1")):
        issues = [{"number": 1, "title": "Set up", "url": f"https://example.org/acme/{name}/issues/1"}]
        assert list(importer.add_file("-", stdin=json.dumps(issues))) == [expected_id]


def test_long_description_reaches_show_and_python_api_whole(importer):
    body = "\n".join(f"Step {number}: 🐦" for number in range(5000))
    importer.add_file("issues.json", [{"number": 1, "title": "Long", "body": body}], "--anywhere")
    assert get_task(importer, "gh-1")["detail"] == body
    assert "  Step 4999: 🐦\n" in importer.cli_runner("task", "show", "gh-1")
    with importer.cli_runner.create_agent("ada") as ada:
        assert ada.next_task().detail == body
