"""`covey top`."""

import json

import pytest
from rich.cells import cell_len

from covey.cli.commands.top.command import FrameRenderer
from covey.operations import table
from covey.operations.work import ListTeam
from tests.support.machines import Machine
from tests.support.tmux import open_terminal

UNSAFE_TEXT = "[red]字🐦\x1b[2J\x1b]0;title\x07\r\n\u202e" + "長" * 80


@pytest.fixture(scope="module")
def laptop(tmp_path_factory):
    started_machine = Machine(tmp_path_factory.mktemp("top"), "laptop").start_node()
    with started_machine.open_client("ada", attach=True) as ada:
        ada.call(table.AnnounceSelf(role="builder", note=UNSAFE_TEXT))
        graph = {"api": [], "docs": [], "e2e": ["api", "docs"], "pdf": ["api"], "ship": ["e2e"]}
        for name, deps in (graph | {"tax": [], "vat": ["tax"]}).items():
            ada.call(
                table.CreateTask(
                    task_id=name, title=UNSAFE_TEXT if name == "pdf" else name.upper(), deps=deps
                )
            )
        ada.call(table.ClaimTask(task_id="api"))
        ada.call(table.ReserveFiles(paths=["src/api.py"]))
        ada.call(table.FailTask(task_id="tax", reason=UNSAFE_TEXT, outcome="cancelled"))
        yield started_machine
    started_machine.stop_node()


def render_frame(laptop, width, height):
    with laptop.open_client() as client:
        return [
            "".join(span.text for span in line)
            for line in FrameRenderer().render_frame(client, width, height)
        ]


def test_piped_output_is_one_frame_with_dependency_tree(laptop):
    lines = [" ".join(line.split()) for line in laptop.run_command("top").stdout.splitlines()]
    start = lines.index("● api API ada")
    assert lines[start - 1].startswith("Work 1 running, 1 ready, 3 waiting, 1 stuck ─")
    assert lines[start + 1 : start + 3] == ["├─· e2e E2E also after docs", "│ └─· ship SHIP"]
    assert lines[start + 3].startswith("└─· pdf [red]字🐦�[2J")
    assert lines[start + 4 : start + 6] == ["! vat VAT waits on tax, which is cancelled", "○ docs DOCS"]
    assert "ada builder working api" in lines
    assert any(line.startswith("files src/api.py ada") for line in lines)
    assert any(line.endswith("ada cancelled tax") for line in lines)


@pytest.mark.parametrize("size", [(80, 24), (160, 40), (120, 9), (33, 12), (1, 1)], ids=str)
def test_frame_size_is_exact_for_any_text(laptop, size):
    lines = render_frame(laptop, *size)
    assert 0 < len(lines) <= size[1]
    assert {cell_len(line) for line in lines} == {size[0]}
    assert all(line.isprintable() for line in lines)


def test_live_view_handles_updates_resize_and_quit(laptop):
    with open_terminal(laptop, "top", "--interval", "0.2") as terminal:
        terminal.wait_for_text("[red]字")
        laptop.run_command("steer", "Tests first")
        terminal.wait_for_text("Steering", "Tests first")
        terminal.run_tmux("resize-window", "-x", "160", "-y", "30")
        terminal.wait_for_text("Needs you", "Agents")
        terminal.run_tmux("send-keys", "q")
        terminal.wait_for_text("left with 0")
        assert "Needs you" not in "".join(terminal.capture_lines())


def test_large_backlog_shows_each_state_and_hidden_count(laptop):
    with laptop.open_client("bob") as bob:
        for number in range(100):
            bob.call(table.CreateTask(task_id=f"part-{number:02}", title="Part", deps=["api"] * (number % 2)))
    text = "\n".join(render_frame(laptop, 80, 24))
    task_lines = [line for line in text.splitlines() if line.lstrip("│├└─ ")[:2] in ("● ", "○ ", "· ", "! ")]
    assert {line.lstrip("│├└─ ")[0] for line in task_lines} == set("●○·!")
    assert f" {106 - len(task_lines)} more\n● api" in text
    view = json.loads(laptop.run_command("top", "--json").stdout)
    assert (len(view["tasks"]), view["counts"]["ready"], view["counts"]["waiting"]) == (40, 51, 53)
    assert view["tasks"][0]["hiddenDependents"] == 52 - sum(task.get("depth") == 1 for task in view["tasks"])


def test_frame_renders_in_non_unicode_encoding(laptop, monkeypatch):
    monkeypatch.setitem(laptop.env, "PYTHONIOENCODING", "iso8859-5")
    assert "? api" in laptop.run_command("top").stdout


def test_top_does_not_start_stopped_node(machine):
    assert "covey up" in machine("stopped").run_expecting_error("top")


def test_views_name_machines_and_states_alike_and_keep_titles_beside_long_ids(machine):
    host, twin = (
        machine("host", peer_label="box").start_node(),
        machine("twin", peer_label="box").start_node(),
    )
    host.pair_with(twin)
    task_id, title = (
        "phase-1-set-up-the-project-structure-and-tools-t001",
        "Create the layout that the plan gives",
    )
    with host.open_client("ada", attach=True) as ada:
        ada.call(table.AnnounceSelf(role="builder", status="blocked", note="usage limit"))
        ada.call(table.CreateTask(task_id=task_id, title=title))
        machines = ada.call(ListTeam()).machines
        frame = " ".join(" ".join(render_frame(host, 80, 24)).split())
        assert f"phase-1-se…-tools-t001 {title}" in frame
        assert "ada builder waiting usage limit" in frame
        assert "ada builder waiting usage limit" in " ".join(host.run_command("agents").stdout.split())
    assert [each.name for each in machines] == [f"box ({each.node_id[:8]})" for each in machines]
    assert machines[1].name in frame
    assert f"by {machines[0].name}/ada" in host.run_command("task", "show", task_id).stdout
