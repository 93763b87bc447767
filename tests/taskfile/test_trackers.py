"""The files of Task Master, beads, Backlog.md, GitHub, Jira and Linear."""

import json

import pytest

from covey.cli.commands.task.add import FORMAT_NAMES
from covey.errors import CoveyError
from covey.taskfile.parser import FORMATS

JIRA = """Summary,Issue key,Issue id,Status,Status Category,Priority,Assignee,Labels,Labels,Parent,\
Inward issue link (Blocks),Outward issue link (Blocks),Custom field (Acceptance Criteria),Votes
Checkout,APP-1,101,Analysing,To Do,Highest,,,,,APP-3,,,
Pay by card,APP-2,102,In Review,In Progress,,Ada,web,money,101,,,Cards are charged once,3
Get keys,APP-3,103,To Do,To Do,Minor,,,,,,APP-4,,
Rotate keys,APP-4,104,To Do,To Do,Medium,,,,,OPS-9,,,
Old form,APP-5,105,Live,Done,Low,,,,,,,,
"""
LINEAR = """"ID","Title","Description","Status","Priority","Completed","Archived","Parent issue","Blocked by"
"ENG-1","Sort the list","'- By name","Triage","No priority","","","",""
"ENG-2","Compare names","","Needs design","Urgent","","","ENG-1","ENG-3, ENG-4"
"ENG-3","Load names","","Todo","Low","","","",""
"ENG-4","Store names","","In production","High","2026-01-02T00:00:00Z","","",""
"ENG-5","Old idea","","Backlog","High","","2026-01-02T00:00:00Z","",""
"""


def make_taskmaster_task(task_id, status="pending", dependencies=(), **fields):
    return {
        "id": task_id,
        "title": f"Task {task_id}",
        "status": status,
        "dependencies": dependencies,
    } | fields


def make_beads_line(issue_id, links=None, **fields):
    dependencies = [{"depends_on_id": target, "type": kind} for target, kind in (links or {}).items()]
    issue = {"id": issue_id, "title": issue_id, "issue_type": "task", "dependencies": dependencies}
    return json.dumps(issue | fields) + "\n"


def make_backlog_text(task_id, fields="status: To Do"):
    return f"---\nid: {task_id}\ntitle: >-\n  Do\n  {task_id}\n{fields}\n---\n"


def test_format_option_offers_every_format():
    assert sorted(FORMAT_NAMES) == sorted(FORMATS)


def test_taskmaster_keeps_subtasks_dependencies_and_statuses(importer):
    subtasks = [
        make_taskmaster_task(1),
        make_taskmaster_task(2, dependencies=[1]),
        make_taskmaster_task(3, "done"),
    ]
    tasks = [
        make_taskmaster_task(1, "done", subtasks=[make_taskmaster_task(1)]),
        make_taskmaster_task(2, "review", [1], description="Short.", details="Long.", testStrategy="Run it."),
        make_taskmaster_task(3, dependencies=["2"], priority="high", subtasks=subtasks),
        make_taskmaster_task(4, "deferred", ["3.1"], details=None),
    ]
    assert importer.preview_deps("tasks.json", {"tasks": tasks}) == {
        "2": "",
        "3.1": "2",
        "3.2": "3.1",
        "3": "2 3.1 3.2",
        "4": "3.1",
    }
    assert "subtasks of finished tasks: 1.1." in importer.stderr
    added = importer.preview_file("tasks.json")
    assert (
        added["2"]["detail"]
        == "Short.\n\n## Details\n\nLong.\n\n## Test strategy\n\nRun it.\n\nStatus: review"
    )
    assert (added["3.1"]["priority"], added["4"]["paused"]) == (7, True)


def test_taskmaster_reads_current_or_requested_tag(importer):
    name = ".taskmaster/tasks/tasks.json"
    tags = {"master": {"tasks": [make_taskmaster_task(1)]}, "search": {"tasks": [make_taskmaster_task(2)]}}
    assert list(importer.preview_file(name, tags)) == ["1"]
    assert "which --tag selects: search." in importer.stderr
    importer.write_file(".taskmaster/state.json", {"currentTag": "search"})
    assert list(importer.preview_file(name)) == ["2"]
    assert list(importer.preview_file(name, None, "--tag", "master")) == ["1"]
    with pytest.raises(CoveyError, match="one of: master, search"):
        importer.preview_file(name, None, "--tag", "other")


def test_beads_keeps_priorities_and_only_blocking_links(importer):
    lines = [
        '{"_schema": "beads-jsonl/1"}\n',
        make_beads_line("a-1", priority=4),
        make_beads_line("a-2", {"a-1": "blocks"}, priority=0, acceptance_criteria="No errors"),
        make_beads_line("a-2.1", {"a-2": "parent-child", "a-3": "related"}, priority=1),
        make_beads_line("a-3", priority=2, status="deferred"),
        make_beads_line("a-4", status="open"),
        make_beads_line("a-4", status="closed"),
        make_beads_line("a-5", ephemeral=True),
        make_beads_line("a-6", status="tombstone"),
        '{"_type": "memory", "key": "note"}\n',
    ]
    tasks = importer.preview_file("issues.jsonl", "".join(lines))
    assert {name: (task.get("priority", 5), task.get("deps")) for name, task in tasks.items()} == {
        "a-1": (1, None),
        "a-2.1": (7, ["a-1"]),
        "a-2": (9, ["a-1", "a-2.1"]),
        "a-3": (5, None),
    }
    assert "No errors" in tasks["a-2"]["detail"]
    assert tasks["a-3"]["paused"]
    assert "internal issues: a-5." in importer.stderr


def test_subtask_that_blocks_blocker_of_its_parent_makes_no_cycle(importer):
    lines = [
        make_beads_line("epic", {"keys": "blocks"}),
        make_beads_line("child", {"epic": "parent-child"}),
        make_beads_line("keys", {"child": "blocks"}),
    ]
    assert importer.preview_deps("issues.jsonl", "".join(lines)) == {
        "child": "",
        "keys": "child",
        "epic": "child keys",
    }


def test_backlog_file_is_one_task_with_its_criteria(importer):
    body = "## Acceptance Criteria\n<!-- AC:BEGIN -->\n- [ ] #1 It is remembered\n<!-- AC:END -->\n"
    text = make_backlog_text("TASK-7", "status: To Do\npriority: low\nassignee: @ada") + body
    (task,) = importer.preview_file("task-7.md", text).values()
    assert (task["taskId"], task["title"], task["priority"]) == ("TASK-7", "Do TASK-7", 3)
    assert task["detail"] == "## Acceptance Criteria\n- [ ] #1 It is remembered\n\nAssignee: @ada"


@pytest.mark.parametrize("name", [".", "backlog", "backlog/tasks"])
def test_backlog_directory_uses_board_order_and_statuses(importer, name):
    importer.write_file("backlog/config.yml", 'statuses: ["Idea", "Deprecated", "Live"]')
    fields_by_id = {
        "TASK-10": "status: Idea\ndependencies:\n  - task-02\n  - TASK-1",
        "TASK-2": "status: Idea\nmodified_files: [src/a.py]",
        "TASK-2.10": "status: Idea\nparent_task_id: task-2",
        "TASK-3": "status: Live",
        "TASK-4": "status: Deprecated",
        "TASK-11": "status: Idea\nordinal: 1000",
    }
    for task_id, fields in fields_by_id.items():
        importer.write_file(f"backlog/tasks/{task_id} - Do.md", make_backlog_text(task_id, fields))
    importer.write_file("backlog/completed/task-1 - Do.md", make_backlog_text("TASK-1", "status: Live"))
    assert list(importer.preview_deps(name).items()) == [
        ("TASK-11", ""),
        ("TASK-2.10", ""),
        ("TASK-2", "TASK-2.10"),
        ("TASK-10", "TASK-2"),
    ]
    assert "Nothing waits" not in importer.stderr
    importer.write_file("backlog/tasks/task-12.md", make_backlog_text("TASK-12", "status: Hmm"))
    with pytest.raises(CoveyError, match=r'task-12\.md: status is "Hmm"'):
        importer.preview_file(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_github_keeps_labels_parents_and_blockers(importer, encoding):
    issues = [
        {"number": 3, "title": "Café", "state": "OPEN", "blockedBy": {"nodes": [{"number": 2}]}},
        {"number": 2, "title": "Epic", "labels": [{"name": "priority: high"}, {"name": "low-hanging"}]},
        {"number": 4, "title": "Part", "body": "a\r\nb", "parent": {"number": 2}, "milestone": None},
        {"number": 1, "title": "Old", "state": "CLOSED"},
    ]
    tasks = importer.preview_file("issues.json", json.dumps(issues, ensure_ascii=False).encode(encoding))
    assert [(name, task["title"], task.get("deps")) for name, task in tasks.items()] == [
        ("gh-4", "Part", None),
        ("gh-2", "Epic", ["gh-4"]),
        ("gh-3", "Café", ["gh-2"]),
    ]
    assert (tasks["gh-2"]["priority"], tasks["gh-4"]["detail"]) == (7, "a\nb\n\nPart of: Epic")


def test_jira_keeps_links_parents_and_custom_statuses(importer):
    assert importer.preview_deps("jira.csv", JIRA) == {
        "APP-3": "",
        "APP-2": "APP-3",
        "APP-1": "APP-2 APP-3",
        "APP-4": "APP-3",
    }
    for expected_warning in ("jira.csv: Votes.", "or the backlog: OPS-9.", "not enforced: Ada."):
        assert expected_warning in importer.stderr
    task = importer.preview_file("jira.csv")["APP-2"]
    assert (task["priority"], task.get("assignee")) == (9, None)
    assert task["detail"].endswith(
        "once\n\nStatus: In Review\nPart of: Checkout\nAssignee: Ada\nLabels: web, money"
    )


def test_jira_export_in_another_language_is_read(importer):
    text = "Clave de incidencia,Resumen,Estado,Resolución\nA-1,Uno,Pruebas,\nA-2,Dos,Entregada,Listo\n"
    assert list(importer.preview_file("jira.csv", text)) == ["A-1"]


def test_linear_keeps_links_parents_and_custom_statuses(importer):
    assert importer.preview_deps("linear.csv", LINEAR) == {"ENG-3": "", "ENG-2": "ENG-3", "ENG-1": "ENG-2"}
    assert "archived issues: ENG-5." in importer.stderr
    tasks = importer.preview_file("linear.csv")
    assert [task.get("priority") for task in tasks.values()] == [3, 9, None]
    assert tasks["ENG-1"]["detail"].startswith("- By name\n")


@pytest.mark.parametrize("text", [JIRA, LINEAR], ids=["jira", "linear"])
def test_export_saved_by_spreadsheet_reads_like_clean_one(importer, text):
    saved_text = "\ufeffOpen issues;;\n\n" + text.replace(",", ";").replace("; ", ", ")
    assert importer.preview_file("b.csv", saved_text.replace("\n", "\r\n")) == importer.preview_file(
        "a.csv", text
    )


@pytest.mark.parametrize(
    ("name", "content", "expected_deps"),
    [
        ("a.csv", "Summary,Issue key,Issue id,Parent\nA,A-1,10,\nB,A-2,11,10.0\n", {"A-2": "", "A-1": "A-2"}),
        ("a.json", [{"number": "3", "title": "A"}], {"gh-3": ""}),
        (
            "a.json",
            {"tasks": [{"id": 1.0, "title": "A"}, make_taskmaster_task(2, dependencies=[1])]},
            {"1": "", "2": "1"},
        ),
    ],
    ids=["jira", "github", "taskmaster"],
)
def test_whole_number_may_be_text_or_have_zero_fraction(importer, name, content, expected_deps):
    assert importer.preview_deps(name, content) == expected_deps


def test_own_table_with_issue_keys_is_not_mistaken_for_export(importer):
    tasks = importer.preview_file("plan.csv", "id,title,status,priority\nENG-1,Sort,open,1\n")
    assert tasks["ENG-1"]["priority"] == 1
    assert "as CSV." in importer.stderr


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("a.csv", "Summary,Issue key,Status\nA,A-1,To Do\nB,A-2,Live\n", 'line 3: status is "Live"'),
        ("a.csv", "Summary,Issue key\nA,A-1\nTotal,\n", "line 3: it has no id"),
        ("a.csv", "Summary,Issue key,Parent\nA,A-1,A-2\nB,A-2,A-1\n", "line 3: its parent"),
        (
            "a.jsonl",
            make_beads_line("a", {"b": "blocks"}) + make_beads_line("b", {"a": "blocks"}),
            "line 1: these wait",
        ),
        ("a.jsonl", make_beads_line("a") + make_beads_line("b", labels=3), r"line 2: .*\$\.labels"),
        ("a.json", '{"tasks": [\n{"id": 1, "title": "{"},\n{"id": 2}]}', "line 3: .*`title`"),
        ("a.json", [{"number": 1, "url": "https://example.org/o/r/issues/1"}], "Add title and body"),
        ("a.json", [{"number": 1, "title": "A", "body": "x" * 100_001}], "line 2: detail has 100,001"),
        ("a.md", make_backlog_text("TASK-1", "status: [To Do"), "front matter is not YAML"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_invalid_or_ambiguous_file_is_rejected_with_its_line(importer, name, content, expected_error):
    with pytest.raises(CoveyError, match=expected_error) as exc_info:
        importer.add_file(name, content)
    assert exc_info.value.code == "invalid_task_file"
