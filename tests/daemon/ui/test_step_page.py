"""The page of a swarm step, with a hub and a worker on another machine."""

import contextlib
import re

import psutil
import pytest
from playwright.sync_api import expect

from tests.daemon.ui.node_user import NodeUser
from tests.hub.web.browser_user import SCREENS
from tests.hub_connector.harness import HUB_SETTINGS, get_hub_status
from tests.hub_connector.repository_harness import RepositoryHarness, format_plan
from tests.support.machines import Machine

pytestmark = pytest.mark.posix
BUILDER_SCRIPT = """
    echo "Run $RUN of $KEY" >&2
    case $RUN in
    1) echo "Which number?"; echo COVEY_OUTCOME: needs_input; exit;;
    2) until [ -e "$SCRATCH/resume" ]; do sleep 0.02; done;;
    esac
    echo "run = $RUN" > one.py; echo COVEY_OUTCOME: done"""


@pytest.fixture
def swarm(tmp_path):
    host = Machine(tmp_path, "host", **HUB_SETTINGS)
    with contextlib.ExitStack() as stack:
        stack.callback(host.stop_node)
        host.run_command("up", "--hub", "--work")
        yield stack.enter_context(contextlib.closing(RepositoryHarness(tmp_path, host)))


@pytest.fixture
def user(swarm, browser):
    with browser.new_context(**SCREENS["desktop"], reduced_motion="reduce") as context:
        node_user = NodeUser(context.new_page(), "desktop")
        node_user.sign_in(swarm.owner)
        yield node_user
        assert node_user.errors == []


def test_step_is_answered_steered_reviewed_and_merged(swarm, user):
    swarm.set_scripts(
        planner=format_plan("Add one", "Add two"), part_01=BUILDER_SCRIPT, part_02="echo 2 > two.py"
    )
    local_worker = swarm.start_worker()
    command = swarm.start_command(swarm.owner, "swarm", "Count to two", "--mode", "pdri")
    user.click_control("Confirm the plan")
    user.expect_toast("Confirmed")
    user.open_path("/board")
    user.click_control("Add one", "link")
    command.kill()
    user.expect_text("Run 1 of part-01", "covey-transcript")
    step_url = user.page.url
    user.fill_field("Your answer", "One")
    user.click_control("Answer")
    user.expect_text("Run 2 of part-01", "covey-transcript")
    user.fill_field("Instruction", "Be brief")
    hub_process = psutil.Process(get_hub_status(swarm.owner).pid)
    hub_process.suspend()
    try:
        user.expect_text("The hub cannot be reached")
        user.expect_text("Run 2 of part-01", "covey-transcript")
    finally:
        hub_process.resume()
    expect(user.page.get_by_text("The hub cannot be reached")).to_have_count(0)
    user.click_control("Steer")
    user.expect_text("as an instruction", "#steer")
    user.audit_page("step-running")
    (swarm.scratch / "resume").touch()
    user.page.get_by_role("link", name="Count to two").click()
    user.expect_text("Accept the answer", ".attention")
    assert "Be brief" in swarm.read_prompt("part-01", 3)
    user.audit_page("step-run")

    # The rework is done on another machine, so its commit is not in this clone.
    local_worker.terminate()
    local_worker.wait(60)
    swarm.start_worker(swarm.add_clone("bob"))
    user.page.goto(f"{step_url}/changes")
    user.locate_element('i[data-new="1"]').click()
    user.page.keyboard.type("Count again")
    user.click_control("Request changes")
    user.expect_text("Count to two", "h1")
    user.expect_text("Accept the answer", ".attention")
    assert re.search(r'"one.py", line 1.*run = 3.*Count again', swarm.read_prompt("part-01", 4), re.S)
    assert swarm.list_runs().count("part-02") == 1
    user.click_control("Changes", "link")
    expect(user.locate_element("covey-diff")).to_contain_text("run = 4")

    user.click_control("Accept the answer")
    user.page.get_by_text("It continues as").get_by_role("link").click()
    user.click_control("Merge")
    user.expect_text("Merged into main")
    assert (swarm.repository / "one.py").read_text() == "run = 4\n"
