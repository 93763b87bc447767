"""Takes docs/images/ui.png and run.png: python -m tests.docs.screenshot [ui] [run]

It needs Chromium and Pillow. The pages use the font Inter where it is installed.
"""

import io
import shutil
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from tests.daemon.ui.node_user import NodeUser
from tests.daemon.ui.sample_team import run_sample_team
from tests.docs.reference import DOCS
from tests.hub.harness import run_hub
from tests.hub.web.browser_user import BrowserUser
from tests.hub.web.fake_agents import GOAL, PLAN, FakeAgents
from tests.support.machines import Machine


def capture_board(page, directory):
    machine, user = Machine(directory, "laptop", notify_desktop="false"), NodeUser(page, "desktop")
    try:
        user.sign_in(machine)
        with run_sample_team(machine):
            user.open_path("/board")
            user.wait_until_live()
            return page.screenshot()
    finally:
        machine.stop_node()


def capture_run(page, directory):
    """Show a run in which one part is being reworked."""
    with run_hub(directory, f"sqlite:///{directory}/hub.db") as hub:
        agents, clock = FakeAgents(hub), hub.hub.clock
        # The run ends at about the present, by which the page computes its times.
        clock.offset_ms -= 290_000
        for title in ("Audit the upload endpoint", "Name the 2.0 release", "Should we split the monorepo?"):
            task_id = hub.admin.submit_goal(title=title, strategy="single")
            agents.run_all_tasks()
            if not title.endswith("?"):
                hub.admin.post(f"/bounty/{task_id}/accept")
        parts = [*PLAN[:3], PLAN[4] | {"depends_on": [2]}]
        body = "We send two million invoices a day."
        task_id = hub.admin.submit_goal(title=GOAL, body=body, amount=40, strategy="pdri", subtasks=parts)
        agents.scores = [92, 88, 58, 95]
        claude, codex, gemini = agents.agents
        for agent in (claude, codex, codex, claude, gemini):
            claim = agents.claim_task(None, agent)
            clock.offset_ms += 43_000
            agents.complete_task(claim)
        agents.claim_task("builder", codex)
        clock.offset_ms += 75_000
        page.set_viewport_size({"width": 1400, "height": 880})
        user = BrowserUser(page, "desktop")
        user.sign_in(hub)
        user.open_path(f"/swarm/{task_id}")
        user.expect_text("Live", "#connection")
        screenshot = page.screenshot()
        page.close()
        return screenshot


def main():
    captures = {"ui": capture_board, "run": capture_run}
    for name in sys.argv[1:] or captures:
        with tempfile.TemporaryDirectory() as directory, sync_playwright() as playwright:
            program = shutil.which("chromium-headless-shell") or shutil.which("chromium")
            browser = playwright.chromium.launch(executable_path=program, args=["--font-render-hinting=none"])
            page = browser.new_page(viewport={"width": 1440, "height": 756}, device_scale_factor=1.5)
            image = Image.open(io.BytesIO(captures[name](page, Path(directory))))
        # A palette makes the file a third of the size.
        palette_image = image.convert("RGB").quantize(
            method=Image.Quantize.MAXCOVERAGE, kmeans=1, dither=Image.Dither.NONE
        )
        palette_image.save(DOCS / f"images/{name}.png", optimize=True)


if __name__ == "__main__":
    main()
