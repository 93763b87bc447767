"""A task's page: its transcript, its requests, its diff, review comments and the merge."""

import json
import re

import pytest
from playwright.sync_api import expect

from covey.config.redaction import Redactor
from covey.operations.usage import RecordUsage
from covey.protocol.usage import AttemptRecord, Usage
from covey.worker.drivers.events import MessageChunk, ToolCall
from covey.worker.transcript.entries import AttemptEnded
from covey.worker.transcript.store import TranscriptQuota, TranscriptStore
from covey.worker.transcript.writer import TranscriptWriter
from tests.daemon.ui.network_monitor import record_received_sizes
from tests.support.acp import add_acp_task, set_acp_script, start_acp_worker
from tests.support.projects import CHECK
from tests.support.teams import Team, wait_for_task
from tests.support.waiting import wait_until

pytestmark = pytest.mark.posix
MARKUP = "<img src=x onerror=alert(1)>"
OLD_SOURCE = (
    'def parse_port(text):\n    """Return the port in `text`."""\n    port = int(text)\n    return port\n'
)
NEW_SOURCE = OLD_SOURCE.replace("int(text)", "int(text.strip())\n    assert 0 < port < 65536")


def initialize_project(project, files=None):
    project.run_covey("init", "--yes", "--check", CHECK)
    project.commit_files(files or {})


def locate_file(user, path):
    return user.locate_element(f".diff-file[data-path={json.dumps(path, ensure_ascii=False)}]")


def test_running_task_is_followed_steered_and_answered(project, user):
    initialize_project(project, {"ports.py": OLD_SOURCE})
    script = f"""
        if run == 1:
            send_thought("Read the parser first.")
            run_command("cat ports.py; echo '{MARKUP}'")
            send_text("It ignores whitespace. {MARKUP}")
            report_usage(1200, 300, 0.25)
            send_text(" You said: " + wait_for_instruction().splitlines()[1])
            write_file("ports.py", {NEW_SOURCE!r})
            assert ask_permission("pip install portpicker")
            send_outcome("Is port 0 valid?", "needs_input")
        else:
            run_command("touch broken" if run == 2 else "rm broken")
            report_usage(100, 50, 0.5)
            send_outcome("Validate ports\\n\\nA port must be in **1 to 65535**.")
    """
    add_acp_task(project, "ports", script, title="Validate the port", detail="Edit __init__.py too.")
    project.add_task("docs", "", title="Document the ports", deps="ports", needs="writer")
    user.open_path("/tasks/ports/changes")
    user.expect_text("No commit yet")
    user.audit_page("task-no-commit")
    user.click_control("Activity", "link")
    user.expect_text("No agent has started it")
    user.expect_text("Edit __init__.py too.")
    user.audit_page("task-empty")

    start_acp_worker(project)
    user.expect_text(f"It ignores whitespace. {MARKUP}", "covey-transcript")
    user.expect_text("$0.25", "#task-usage")
    user.locate_element(".entry-tool summary").click()
    user.expect_text(f"return port\n{MARKUP}", ".entry-tool")
    user.fill_field("Instruction", "Reject 0")
    user.restart_node(project.machine)
    user.locate_field("Instruction").press("Enter")
    user.expect_text("gets it during its current turn", "#steer")
    user.expect_text("You said: Reject 0", "covey-transcript")
    user.expect_text("pip install portpicker", ".attention")
    user.locate_element(".entry-tool summary >> text=Write ports.py").click()
    user.expect_text("+    assert 0 < port < 65536", ".entry-tool pre.edit")
    user.audit_page("task-running")
    expect(user.locate_element(".entry-thought")).to_have_count(1)

    user.click_control("Allow once")
    user.fill_field("Your answer", "No")
    user.click_control("Answer")
    user.expect_text(re.compile("The check failed.*The check passed.*ended: done", re.S), "covey-transcript")
    user.expect_text(re.compile(r"2\. Done.*\$1\.00.*1\. Asked you.*\$0\.25", re.S), "#attempts")
    user.expect_text("$1.25", "#task-usage")
    expect(user.locate_element(".entry-message strong").last).to_have_text("1 to 65535")
    user.expect_text(CHECK, "#check")
    user.audit_page("task-done")
    user.locate_element(".attempt >> text=Asked you").click()
    user.expect_text("Is port 0 valid?", "covey-transcript")
    assert user.locate_element("main img").count() == 0

    project.run_covey("task", "delete", "ports", "docs")
    user.expect_text("This task was deleted")
    assert "Is port 0 valid?" not in user.page.content()


def test_line_comments_send_a_task_back_and_its_rework_is_merged(project, user):
    initialize_project(project, {"ports.py": OLD_SOURCE, "old.txt": "same\n" * 9, "gone.txt": "bye\n"})
    script = rf"""
        write_file("ports.py", {NEW_SOURCE!r})
        run_command("mv old.txt 'né w.txt'; rm gone.txt; printf '\\0\\1' > logo.png")
        write_file({MARKUP!r}, "<script>alert(1)</script> \u202e\n")
        write_file("zones.py", "".join(f"ZONE_{{n}} = 'zone'\n" for n in range(260)))
        send_outcome("Validate ports")
    """
    add_acp_task(project, "..", script, title="Validate the port")
    script = 'assert history; write_file("ports.py", "reworked\\n"); send_outcome("Raise ValueError")'
    set_acp_script(project, "..-retry", script)
    worker = start_acp_worker(project, "--until-empty")
    user.open_path("/board")
    user.click_control("Validate the port", "link")
    user.click_control("Changes", "link")
    assert worker.wait(60) == 0
    user.expect_text("6 files changed")
    for text in ("old.txt → né w.txt", "Binary file", "Deleted", MARKUP, "<script>alert(1)</script>"):
        expect(user.locate_element("covey-diff")).to_contain_text(text)
    user.click_control("Request changes")
    user.expect_text("There is nothing to send", "#review")
    user.errors.remove(next(error for error in user.errors if "400" in error))

    source = locate_file(user, "ports.py")
    source.locator('i[data-new="3"]').click()
    source.locator('i[data-new="4"]').click(modifiers=["Shift"])
    user.page.keyboard.type("Raise ValueError instead")
    user.page.keyboard.press("Escape")
    for key in ("k", "k", "c", *"Why?", "Control+Enter"):
        user.page.keyboard.press(key)
    locate_file(user, "logo.png").locator("i").click()
    user.page.keyboard.type("Not needed")
    locate_file(user, "gone.txt").locator("i").click()
    user.page.keyboard.type("A mistake")
    locate_file(user, "gone.txt").get_by_role("button", name="Delete").click()
    user.expect_text("3 line comments", "#review")
    drafts_path = project.machine.path / "review-drafts.json"
    comments = user.locate_element("#review [name=comments]").input_value()
    wait_until(lambda: drafts_path.exists() and json.loads(drafts_path.read_text()) == {"..": comments})

    user.page.reload()
    expect(user.locate_field("Comment on lines 3–4")).to_have_value("Raise ValueError instead")
    user.audit_page("task-diff")
    last_line = locate_file(user, "zones.py").locator("ins").last
    last_line.scroll_into_view_if_needed()
    expect(last_line.locator(".s")).to_have_text("'zone'")
    user.fill_field("Review summary", "Nearly")
    user.restart_node(project.machine)
    user.click_control("Request changes")
    user.expect_text("No agent has started it")
    user.expect_text("Raise ValueError instead", "#instructions")
    assert drafts_path.read_text() == "{}"
    user.page.go_back()
    user.expect_text("This commit is not merged meanwhile")
    expect(user.locate_element("#merge, #review")).to_have_count(0)

    assert start_acp_worker(project, "--until-empty").wait(60) == 0
    assert (
        'Nearly\n\n### On "logo.png"\nNot needed\n\n### On "ports.py", lines 3-4\n```\n'
        "    port = int(text.strip())\n    assert 0 < port < 65536\n```\nRaise ValueError instead\n\n"
        '### On "ports.py", line 3 of the old version, which you removed\n'
        "```\n    port = int(text)\n```\nWhy?"
    ) in project.read_prompt("..-retry")
    user.click_control("..-retry", "link")
    user.click_control("Changes", "link")
    expect(locate_file(user, "ports.py")).to_contain_text("reworked")
    (project.repository / "logo.png").write_text("mine")
    user.click_control("Merge")
    user.expect_text("cannot be fast-forwarded", "#merge-job")
    (project.repository / "logo.png").unlink()
    user.click_control("Merge")
    user.expect_text("Merged into main")
    assert (project.repository / "ports.py").read_text() == "reworked\n"


def test_each_state_says_what_comes_next(project, user):
    initialize_project(project)
    project.add_task("conflict", "echo theirs > shared")
    project.add_task("protected", "echo '# Reviewed' >> covey.toml")
    project.add_task("failed", "echo partial > draft; echo No disk space >&2; exit 1")
    project.run_worker(status=1)
    project.commit_files({"shared": "ours\n"})
    project.run_merge(status=1)
    for task_id, options in {"blocked": {"deps": "conflict-fix"}, "paused": {}, "cancelled": {}}.items():
        project.add_task(task_id, "", **options)
    project.run_covey("task", "edit", "paused", "--pause")
    project.run_covey("task", "cancel", "cancelled")

    for path, text in {
        "blocked": "It starts when the work that it waits for is done",
        "paused": "Edit it to resume it",
        "cancelled": "no longer wanted",
        "cancelled/changes": "It ended with no commit",
        "conflict": "It conflicts with main. conflict-fix repairs that",
        "failed/changes": "This is the unfinished work",
        "failed": "3. Failed",
    }.items():
        user.open_path(f"/tasks/{path}")
        user.expect_text(text)
    user.audit_page("task-failed")

    user.open_path("/tasks/protected/changes")
    expect(locate_file(user, "covey.toml")).to_contain_text("# Reviewed")
    user.audit_page("task-approval")
    user.click_control("Approve")
    user.locate_field("Method").select_option("Squash")
    user.click_control("Merge")
    user.expect_text("Merged into main")
    assert "Covey-Commit" in project.run_git("log", "-1", "main")


def test_long_transcript_is_paged_and_only_new_entries_are_sent(project, user):
    project.add_task("t", "")
    attempt_id, store = "0" * 16, TranscriptStore(project.machine.state_directory)
    writer = TranscriptWriter(store.get_path("t", attempt_id), TranscriptQuota(store, 100), Redactor({}))

    def write_calls(numbers):
        for number in numbers:
            for status in ("running", "completed"):
                writer.write_event(ToolCall(call_id=str(number), title=f"call {number}", status=status))

    def list_call_numbers():
        return [int(text.split()[1]) for text in user.locate_element(".entry-tool .text").all_text_contents()]

    write_calls(range(1500))
    record = AttemptRecord(started_at=1, agent="fake", days={"2027-01-01": Usage()})
    with project.machine.open_client() as client:
        client.call(RecordUsage(task_id="t", attempt_id=attempt_id, record=record))
    sizes = record_received_sizes(user.page, "/transcript")
    user.open_path("/tasks/t")
    expect(user.page.get_by_text("call 1499")).to_be_in_viewport()
    assert len(list_call_numbers()) < 1000

    sizes.clear()
    for word in ("One", " two"):
        writer.write_event(MessageChunk(word))
    expect(user.page.get_by_text("One two")).to_be_in_viewport()
    assert 0 < sum(sizes) < 400

    # Old rows leave the page as new ones arrive, and scrolling back returns each exactly once.
    write_calls(range(1500, 4500))
    expect(user.page.get_by_text("call 4499")).to_be_in_viewport()
    assert len(list_call_numbers()) <= 3000
    while user.page.get_by_role("button", name="Show earlier entries").is_visible():
        user.locate_element(".transcript-scroll").evaluate("element => element.scrollTop = 0")
    assert list_call_numbers() == list(range(4500))
    assert user.locate_element(".entry-tool.is-working").count() == 0
    writer.write_event(AttemptEnded("failed"))
    user.expect_text("1. Failed", "#attempts")
    expect(user.locate_element(".entry-end")).not_to_be_in_viewport()
    user.click_control("Jump to the end")
    expect(user.locate_element(".entry-end")).to_be_in_viewport()

    store.get_path("t", attempt_id).unlink()
    user.page.reload()
    user.expect_text("This transcript was removed")
    with user.expect_console_errors("404"):
        user.open_path("/tasks/absent")
        user.expect_text("Check the URL")


@pytest.mark.parametrize("screen", ["phone"])
def test_task_of_another_machine_is_reviewed_once_its_commit_arrives(project, user, tmp_path):
    initialize_project(project)
    team = Team(tmp_path)
    team.members.append(project)
    bob = team.add_member("bob")
    try:
        team.connect_members()
        config = project.repository / "covey.toml"
        config.rename(config.with_suffix(".away"))
        bob.add_task("t", "echo draft > notes")
        bob.run_worker()
        user.open_path("/tasks/t")
        user.expect_text("This attempt is on bob")
        user.expect_text("1. Done", "#attempts")
        user.audit_page("task-elsewhere")
        user.click_control("Changes", "link")
        user.expect_text("is in no clone that this node knows", "covey-diff")
        config.with_suffix(".away").rename(config)
        locate_file(user, "notes").locator("i").click()
        user.page.keyboard.type("Finish it")
        user.click_control("Request changes")
        retry = wait_for_task(bob, "t-retry", lambda task: task.status == "open")
        assert retry.instructions[0].text.endswith("line 1\n```\ndraft\n```\nFinish it")
    finally:
        bob.close()
