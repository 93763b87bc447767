"""The `tasks.md` files of spec-kit, Kiro and OpenSpec."""

import pytest

SPECKIT = """# Tasks: Shop

## Phase 1: Setup

- [ ] T001 Create the package in src/shop/
- [X] T002 Choose a licence

## Phase 2: User Story 1 (Priority: P1)

**Independent Test**: A cart of two items has their total.

### Tests

- [ ] T003 [P] [US1] Test the cart in `tests/test_cart.py`

### Implementation

- [ ] **T004** [P][US1] Add the cart in src/shop/cart.py, for Node.js/Express.js and/or ../other/file.py
  - [ ] It can be empty
- [ ] T005 [P] [US1] Add prices in src/shop/prices.py.
- [ ] T006 [US1] Total the cart (depends on T003-T005)

## Validation checklist

- [ ] Every task names a file
"""
KIRO = """# Implementation Plan

- [x] 1. Make the tables
  - [x] 1.1 Write the migration
  - [ ]* 1.2 Test the migration
- [-] 2. Write the importer
  - [~] 2.1 Read rows
    - Skip blank ones
    - _Requirements: 1.1, 4.2_
  - [ ] 2.2 Write rows
- [ ] 3. Checkpoint
- [ ] 4. Publish
  - [ ] 4.1 Write the guide
"""
OPENSPEC = """## 1. Storage

- [ ] 1.1 Add the table, and verify
  that it is empty
- [x] 1.2 Add the index

## 2. Routes

- [~] 2.1 List orders
  - [ ] 2.1.1 Paginate
- [ ] Update the changelog
"""


def test_speckit_runs_phases_in_order_and_marked_tasks_in_parallel(importer):
    assert importer.preview_deps("specs/001-shop/tasks.md", SPECKIT) == {
        "T001": "",
        "T003": "T001",
        "T004": "T003",
        "T005": "T003",
        "T006": "T003 T004 T005",
    }
    assert "as spec-kit." in importer.stderr
    assert "no task id: line 25" in importer.stderr


def test_speckit_keeps_paths_phase_and_criteria(importer):
    tasks = importer.preview_file("specs/001-shop/tasks.md", SPECKIT)
    assert [task.get("files") for task in tasks.values()] == [
        ["src/shop/"],
        ["tests/test_cart.py"],
        ["src/shop/cart.py"],
        ["src/shop/prices.py"],
        None,
    ]
    assert tasks["T004"]["title"].startswith("Add the cart in")
    assert tasks["T004"]["detail"].splitlines() == [
        "- [ ] It can be empty",
        "",
        "Section: Phase 2: User Story 1 (Priority: P1) > Implementation",
        "Plan: specs/001-shop/tasks.md",
        "Markers: [P] [US1]",
        "Phase independent test: A cart of two items has their total.",
    ]


def test_speckit_tasks_may_be_headings(importer):
    text = (
        "## Setup\n### T001: Old ✅\n### T002 [P]: Left\n- [ ] Works\n### T003 [P] Right\n### T004 - Join\n"
    )
    assert importer.preview_deps("tasks.md", text) == {"T002": "", "T003": "", "T004": "T002 T003"}
    assert importer.preview_file("tasks.md")["T002"]["detail"].startswith("- [ ] Works")


def test_stated_dependency_overrides_position(importer):
    text = "- [ ] T001 A\n- [ ] T002 B (depends on T003)\n- [ ] T003 C\n"
    assert importer.preview_deps("tasks.md", text) == {"T001": "", "T003": "T001", "T002": "T001 T003"}
    assert "To avoid a cycle" in importer.stderr


def test_repeated_id_keeps_both_tasks(importer):
    assert importer.preview_deps("tasks.md", "- [ ] T001 A\n- [ ] T001 B\n") == {"T001": "", "T001-2": "T001"}


def test_task_waits_for_whole_of_wide_phase(importer):
    text = "".join(f"- [ ] T{number} [P] Part {number}\n" for number in range(100, 150)) + "- [ ] T150 Join\n"
    importer.add_file("tasks.md", text)
    assert len(importer.cli_runner.run_json("task", "show", "T150")["blockedBy"]) == 50


def test_kiro_runs_in_order_and_nothing_waits_for_optional_task(importer):
    assert importer.preview_deps("tasks.md", KIRO) == {
        "1.2": "",
        "2.1": "",
        "2.2": "2.1",
        "2": "2.1 2.2",
        "3": "2",
        "4.1": "3",
        "4": "3 4.1",
    }
    tasks = importer.preview_file("tasks.md")
    assert (tasks["1.2"]["title"], tasks["1.2"]["priority"]) == ("Test the migration", 3)
    assert tasks["2.1"]["detail"].startswith("- Skip blank ones\n- _Requirements: 1.1, 4.2_\n")
    assert "Part of: Write the importer" in tasks["2.1"]["detail"]


@pytest.mark.parametrize(
    "waves",
    ['[["2.1", "2.2"], ["4.1"]]', '[{"id": 0, "tasks": ["2.1", "2.2"]}, {"id": 1, "tasks": ["4.1"]}]'],
)
def test_kiro_waves_replace_order_by_position(importer, waves):
    deps = importer.preview_deps("tasks.md", f'{KIRO}\n## Graph\n\n```json\n{{"waves": {waves}}}\n```\n')
    assert [deps[task_id] for task_id in ("2.1", "2.2", "3", "4.1")] == ["", "", "2", "2.1 2.2"]


def test_openspec_runs_every_checkbox_in_order(importer):
    assert importer.preview_deps("tasks.md", OPENSPEC) == {
        "1.1": "",
        "2.1.1": "1.1",
        "2.1": "1.1 2.1.1",
        "update-the-changelog": "2.1",
    }
    assert importer.preview_file("tasks.md")["1.1"]["title"] == "Add the table, and verify that it is empty"
    assert "as OpenSpec." in importer.stderr


@pytest.mark.parametrize("text", [SPECKIT, KIRO, OPENSPEC], ids=["speckit", "kiro", "openspec"])
def test_byte_order_mark_and_crlf_change_nothing(importer, text):
    expected_tasks = importer.preview_file("tasks.md", text)
    assert importer.preview_file("tasks.md", "\ufeff" + text.replace("\n", "\r\n")) == expected_tasks


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("- [ ] 1. Buy paint\n- [ ] 2. Buy tape\n", []),
        ("- [ ] T800 firmware\n- [ ] Buy tape\n", []),
        ("- [ ] T001 Buy paint\n  needs: car\n- [ ] T002 Buy tape\n", []),
        ("- [ ] T001 Buy paint\n- [ ] T002 Buy tape\n", ["--plain"]),
    ],
)
def test_own_checklist_is_not_mistaken_for_plan(importer, text, options):
    assert list(importer.preview_deps("plan.md", text, *options).values()) == ["", ""]
    assert "as a Markdown checklist." in importer.stderr
