import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.hub.harness import run_hub
from tests.hub.web.browser_user import AXE_SCRIPT_PATH, SCREENS, BrowserUser
from tests.support.programs import require_program, skip_missing


@pytest.fixture(scope="module")
def browser():
    """Launch Chromium. Module-scoped, because Playwright's thread cannot start another event loop while it
    runs.
    """
    if not AXE_SCRIPT_PATH.exists():
        skip_missing("axe-core (npm install in tests/hub/web)")
    # The headless shell uses fewer resources.
    program = shutil.which("chromium-headless-shell") or require_program("chromium")
    with sync_playwright() as playwright:
        chromium = playwright.chromium.launch(executable_path=program, args=["--disable-gpu"])
        yield chromium
        chromium.close()


@pytest.fixture
def hub(tmp_path):
    with run_hub(tmp_path, f"sqlite:///{tmp_path}/hub.db") as hub_server:
        yield hub_server
        hub_server.check_ledger()


@pytest.fixture(params=SCREENS)
def screen(request):
    return request.param


@pytest.fixture
def browser_user(browser, screen):
    with browser.new_context(**SCREENS[screen], reduced_motion="reduce") as context:
        user = BrowserUser(context.new_page(), screen)
        yield user
        assert user.errors == []
