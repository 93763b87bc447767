"""Parsing of task files, in the variants that editors and trackers produce."""

import io

import pytest

from covey.errors import CoveyError
from covey.taskfile.parser import parse_task_file

CSV = 'id,title,detail,after,priority\na,Café,"One, two\nthree",,7\nb,Ship,,a,\n'
JSONL = (
    '{"id": "a", "title": "Café", "detail": "One, two\\nthree", "priority": 7}\n'
    '{"id": "b", "title": "Ship", "after": "a"}\n'
)
MARKDOWN = "- [ ] Café\n  id: a\n  priority: 7\n  One, two\n  three\n- [ ] Ship\n  id: b\n  after: a\n"


def parse_content(name, content):
    file = parse_task_file(io.BytesIO(content if isinstance(content, bytes) else content.encode()), name)
    file.raise_for_errors()
    return file


@pytest.mark.parametrize("line_ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plan.csv", CSV),
        (
            "PLAN.CSV",
            "\ufeff" + CSV.replace("id,title,detail,after", " ID , Task Name,Description,Depends on"),
        ),
        ("plan.csv", "sep=;\n" + CSV.replace(",", ";").replace("One;", "One,").replace("7", "7,0")),
        ("plan.tsv", CSV.replace(",", "\t").replace("One\t", "One,").replace("7", "High")),
        ("plan.csv", "Tasks,,,,\nExported today\n\n" + CSV.replace("\nb", "\n,,,,\n\nb") + ",,,,,,\n"),
        ("plan.csv", CSV.replace("\nb", "\nid,title,detail,after,priority\nb").replace('"One', ' "One')),
        ("plan.csv", f"```csv\n{CSV}```\n"),
        ("plan.jsonl", JSONL),
        ("plan.jsonl", "\ufeff\n" + JSONL.replace('"title"', '"Title"').replace("7", '"7", "deps": null')),
        ("plan.json", "[\n" + JSONL.replace("}\n{", "},\n{").replace(', "', ',\n  "') + "]"),
        ("plan.md", MARKDOWN),
        (
            "plan.md",
            "\ufeff# Plan\n\nProse.\n- a remark\n\n" + MARKDOWN.replace("  ", "\t") + "\n## Notes\nMore.",
        ),
        (
            "plan.md",
            MARKDOWN.replace("- [ ] C", "1. [] C").replace("- [ ] S", " *[ ]S").replace("id:", "- **ID:**"),
        ),
        ("plan.md", f"<!--\n- [ ] Old\n-->\n```\n- [ ] Example\n```\n- [x](link)\n{MARKDOWN}- [ ]\n"),
        ("plan.txt", MARKDOWN.replace("[ ] ", "")),
    ],
)
def test_format_variants_parse_to_same_rows(name, text, line_ending):
    rows = parse_content(name, text.replace("\n", line_ending)).rows
    assert [(row.id, row.title, row.detail, row.after, row.priority, row.subtasks) for row in rows] == [
        ("a", "Café", "One, two\nthree", "", 7, []),
        ("b", "Ship", "", "a", None, []),
    ]


def test_nested_item_is_subtask_and_code_stays_in_detail():
    text = (
        "- [ ] Release\n  ```\n  - [ ] code\n  id: code\n  ```\n  - [ ] Tag\n- [X] Old\n  - [x] Left over\n"
    )
    release, tag, old, left_over = parse_content("plan.md", text).rows
    assert (release.id, release.detail, release.subtasks) == ("", "```\n- [ ] code\nid: code\n```", [tag])
    assert (tag.detail, tag.is_done) == ("Part of: Release", False)
    assert (old.is_done, left_over.is_done) == (True, True)


def test_prose_sets_no_field_and_long_title_is_kept_in_detail():
    prose, long_title = "Needs: more thought\nFor: beginners", "word " * 50 + "end"
    first, second = parse_content(
        "plan.md", f"- [ ] A\n{prose}\nfiles: `my notes.txt`, b\n- [ ] {long_title}"
    ).rows
    assert (first.detail, first.needs, first.files) == (prose, [], ["my notes.txt", "b"])
    assert (len(second.title), second.detail) == (200, long_title)


def test_placeholder_cell_is_empty():
    (row,) = parse_content("plan.csv", "title,needs,priority,assignee,files\nA,-,n/a,-,None").rows
    assert (row.needs, row.priority, row.assignee, row.files) == ([], None, "", [])


def test_known_statuses_parse_despite_formatting():
    finished = ["Done ✅", "✔️", "Won't do", "Won’t Fix", "wontfix", "Rejected", "❌ Duplicate", "[x]", "TRUE"]
    unfinished = ["", "-", "To-do", "🚧 In progress", "NOT_STARTED", "Not done", "[ ]", "false"]
    rows = parse_content(
        "plan.csv", "title,status\n" + "".join(f"A,{s}\n" for s in finished + unfinished)
    ).rows
    assert [row.is_done for row in rows] == [True] * len(finished) + [False] * len(unfinished)


def test_list_field_accumulates_across_lines():
    (row,) = parse_content("plan.md", "- [ ] A\n  after:b\n  after: c\n  Fixes: 12\n  file:///notes").rows
    assert (row.after, row.detail) == ("b\nc", "Fixes: 12\nfile:///notes")


def test_tracker_export_marks_done_rows_and_ignores_unknown_columns():
    file = parse_content(
        "export.csv", 'Name,Summary,Status,Sprint,Files\nA,,Done,1\nB,,To do,1,"src/{a,b}.py; docs/"\n'
    )
    assert [(row.title, row.is_done) for row in file.rows] == [("A", True), ("B", False)]
    assert (file.rows[1].files, set(file.ignored_columns)) == (
        ["src/{a,b}.py", "docs/"],
        {"Summary", "Sprint"},
    )


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("plan.csv", CSV.encode("cp1252"), "Save it as UTF-8"),
        ("plan.md", b"PK\x03\x04\x00\x00", "Save it as UTF-8"),
        ("plan.xlsx", CSV, "--format"),
        ("plan.csv", "Write it\nTest it\n", "no header row"),
        ("plan.csv", "title\nOne, two\n", "line 2: it has more cells"),
        ("plan.csv", 'title,detail\nA,"open\nB,x\n', "line 2: a quote opens"),
        ("plan.csv", "title,dependancies\nA,\n", 'Did you mean "after"'),
        ("plan.csv", "title,deps,blocked by\nA,,\n", "the same field"),
        ("plan.csv", "title,priority\n\nA,10\n", "line 3: priority"),
        ("plan.jsonl", '{"title": "A"}\n{"title": "B"\n', "line 2: this is not JSON"),
        ("plan.jsonl", '{"title": "A", "title": "B"}', "the same field"),
        ("plan.jsonl", '{"title": {"en": "A"}}', "must be text"),
        ("plan.md", "- [ ] A\n```\n- [ ] B\n", "line 2: this code block"),
        ("plan.md", "- [x] A\n  - [ ] B\n", "line 2: it is not ticked, but is part of line 1"),
        ("plan.md", "- [ ] A\n- [?] B\n", "line 2: .* may or may not be finished"),
        ("plan.md", "- [ ] A\n- [-] B\n", "line 2: .* may or may not be finished"),
        ("plan.md", "- [ ] A\n- [~] B\n", "line 2: .* may or may not be finished"),
        ("plan.md", "- [ ] A\n  Status: done\n", "line 2: .* is not ticked"),
        ("plan.md", "- [ ] A\n  afer: Build it\n", 'line 2: .* Did you mean "after"'),
        ("plan.md", "- [ ] A\n  - **Aftre:** B\n", 'Did you mean "after"'),
        ("plan.md", "- [ ] A\n  id: a\n  id: b\n", "line 3: id is given twice"),
        *(
            ("plan.csv", f"title,status\nA,{status}\n", "line 2: status is")
            for status in ("In review", "Done?", "Done ❌", "🟡", "Erledigt", "完成", "50%", "2026-01-02")
        ),
        ("plan.md", "Only prose.\n", "holds no tasks"),
    ],
)
def test_invalid_or_ambiguous_file_is_rejected(name, content, expected_error):
    with pytest.raises(CoveyError, match=expected_error):
        parse_content(name, content)
