"""A Playwright page driver. Set SCREENSHOTS to a directory to save a screenshot of each audited page."""

import contextlib
import functools
import os
from pathlib import Path

from playwright.sync_api import expect

from tests.hub.web.seed_data import create_sign_in_link

AXE_SCRIPT_PATH = Path(__file__).parent / "node_modules/axe-core/axe.min.js"
SCREENS = {
    "desktop": {"viewport": {"width": 1440, "height": 900}, "color_scheme": "light"},
    "phone": {"viewport": {"width": 390, "height": 844}, "color_scheme": "dark", "has_touch": True},
}
# axe is slow, so only these pages are audited at phone width.
_PHONE_AUDIT_PAGES = ("plan", "building", "answer", "deliberation", "account")
_FIND_VIOLATIONS_JS = """async () => (await axe.run({resultTypes: ["violations"]})).violations.flatMap(
    (rule) => rule.nodes.map((node) => `${rule.impact} ${rule.id}: ${node.html} ${node.failureSummary}`))"""
_FIND_OVERFLOW_JS = """() =>
    [document.documentElement, ...document.querySelectorAll(".scroll, .page-header, dialog[open]")]
    .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.className || box.tagName)"""

# A page may wait 15 s before it reconnects.
expect.set_options(timeout=30_000)
_read_axe_script = functools.cache(lambda: AXE_SCRIPT_PATH.read_text(encoding="utf-8"))


class BrowserUser:
    """Drives one browser page and records its console errors."""

    def __init__(self, page, screen):
        self.page, self.screen, self.errors = page, screen, []
        page.set_default_timeout(30_000)
        page.on("console", lambda message: message.type == "error" and self.errors.append(message.text))
        page.on("pageerror", lambda error: self.errors.append(str(error)))

    def sign_in(self, hub_server, name="admin"):
        self.open_sign_in_link(create_sign_in_link(hub_server, name))

    def open_sign_in_link(self, link):
        self.origin = link.partition("/sign-in")[0]
        self.page.goto(link)
        self.expect_text("What should the swarm do?")

    def open_path(self, path):
        self.page.goto(self.origin + path)
        self.wait_until_loaded()

    def wait_until_loaded(self):
        """Wait until the signed-in page has replaced the one that the navigation returned."""
        expect(self.locate_element("html[data-loading]")).to_have_count(0)

    def locate_element(self, selector):
        return self.page.locator(selector)

    def click_control(self, name, role="button"):
        self._get_active_scope().get_by_role(role, name=name, exact=True).first.click()

    def locate_field(self, label):
        return self._get_active_scope().get_by_label(label).filter(visible=True).first

    def fill_field(self, label, text):
        self.locate_field(label).fill(text)

    def click_sidebar_link(self, name):
        """Follow the sidebar link `name`, opening the drawer first on a phone."""
        if self.screen == "phone":
            self.click_control("Menu")
        with self.page.expect_navigation():
            self.locate_element("#sidebar").get_by_role("link", name=name).first.click()
        self.wait_until_loaded()

    def expect_text(self, text, within="main"):
        expect(self.locate_element(within)).to_contain_text(text, use_inner_text=True)

    def expect_toast(self, text):
        """Assert that a toast contains `text`, even if it is already hidden."""
        expect(self.locate_element("#toasts")).to_contain_text(text)

    @contextlib.contextmanager
    def expect_console_errors(self, *error_patterns):
        """Expect errors that match `error_patterns`: Chromium logs each rejected or aborted request."""
        yield
        matching_errors = [
            error for error in self.errors if any(pattern in error for pattern in error_patterns)
        ]
        assert matching_errors
        self.errors[:] = [error for error in self.errors if error not in matching_errors]

    def audit_page(self, name):
        """Assert that the page has no horizontal overflow and no axe violation of any severity."""
        self.wait_until_loaded()
        if output_directory := os.environ.get("SCREENSHOTS"):
            self._save_screenshot(Path(output_directory, f"{name}-{self.screen}.png"))
        assert self.page.evaluate(_FIND_OVERFLOW_JS) == []
        if self.screen == "phone" and name not in _PHONE_AUDIT_PAGES and not output_directory:
            return
        if not self.page.evaluate("'axe' in window"):
            self.page.evaluate(_read_axe_script())
        assert self.page.evaluate(_FIND_VIOLATIONS_JS) == []

    def _save_screenshot(self, path):
        size = self.page.viewport_size
        overflow_height = self.page.evaluate(
            "(s = document.querySelector('.scroll')) ? s.scrollHeight - s.clientHeight : 0"
        )
        self.page.set_viewport_size(size | {"height": size["height"] + min(overflow_height, 2000)})
        self.page.screenshot(path=path)
        self.page.set_viewport_size(size)

    def _get_active_scope(self):
        dialog = self.locate_element("dialog[open]")
        return dialog if dialog.count() else self.page
