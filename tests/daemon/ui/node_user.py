"""A Playwright page driver for a node's pages."""

import re

import httpx2
from playwright.sync_api import expect

from tests.hub.web.browser_user import BrowserUser


def create_link(machine):
    return machine.run_command("ui", "--no-browser").stdout.strip()


def open_http_client(origin, key=None):
    """Unlike a browser, the system's resolver may not know a name under `localhost`."""
    url = httpx2.URL(origin)
    headers = {"host": url.netloc.decode()} | ({"authorization": f"Bearer {key}"} if key else {})
    return httpx2.Client(base_url=url.copy_with(host="127.0.0.1"), headers=headers)


class NodeUser(BrowserUser):
    def sign_in(self, machine):
        link = create_link(machine)
        self.origin = link.partition("/sign-in")[0]
        self.page.goto(link)
        self.expect_text("Needs you", "h1")

    def wait_until_live(self):
        expect(self.locate_element("#connection")).to_have_attribute("data-state", "live")

    def restart_node(self, machine):
        with self.expect_console_errors("net::ERR_"):
            machine.kill_node()
            self.expect_text(re.compile("Reconnecting|Offline"), "#connection")
            machine.start_node()
            self.wait_for_new_origin()

    def wait_for_new_origin(self):
        """Wait until the page has moved to a restarted node."""
        self.page.wait_for_url(lambda url: not url.startswith(self.origin))
        self.wait_until_live()
        self.origin = self.page.evaluate("location.origin")

    def wait_for_dialog(self):
        """A dialog opens only once the node has sent its content."""
        self.locate_element("dialog[open] form").wait_for()

    def click_dialog_control(self, name):
        """Click the button `name`, and wait for the dialog to close."""
        self.locate_element("dialog[open]").get_by_role("button", name=name, exact=True).click()
        expect(self.locate_element("dialog[open]")).to_have_count(0)
