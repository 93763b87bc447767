"""Every page, empty and full: no overflow, no axe violation, and agents' markup stays text."""

import os

import pytest

from tests.daemon.ui.node_user import NodeUser
from tests.daemon.ui.sample_team import run_sample_team
from tests.hub.web.browser_user import SCREENS

MARKUP = """ "'></textarea></title><img src=x data-markup>"""
PAGES = {
    "attention": "/",
    "board": "/board",
    "list": "/board/list",
    "graph": "/board/graph",
    "merges": "/merges",
    "agents": "/agents",
    "usage": "/usage",
}


@pytest.mark.parametrize("screen", SCREENS)
def test_pages_are_accessible_and_escape_markup(machine, browser, screen):
    laptop, suffix = machine(), "" if os.environ.get("SCREENSHOTS") else MARKUP
    with browser.new_context(**SCREENS[screen], reduced_motion="reduce") as context:
        user = NodeUser(context.new_page(), screen)
        user.sign_in(laptop)
        for name, path in PAGES.items():
            if name not in ("list", "graph"):
                user.open_path(path)
                user.wait_until_live()
                user.audit_page(f"node-{name}-empty")
        with run_sample_team(laptop, suffix):
            for name, path in PAGES.items():
                user.open_path(path)
                user.wait_until_live()
                user.expect_text(suffix.strip())
                assert user.locate_element("[data-markup]").count() == 0
                user.audit_page(f"node-{name}")
            user.open_path("/board")
            for name, control in ("edit", "Change receipts"), ("import", "Import"), ("new", "Add"):
                user.page.get_by_role("button", name=control).first.click()
                user.wait_for_dialog()
                if name == "import":
                    user.fill_field("Or paste it", f"- [ ] Export orders{suffix}\n  - [ ] As CSV\n- [x] Done")
                    user.click_control("Preview")
                    user.expect_text(f"Export orders{suffix}", "#import-preview")
                assert user.locate_element("[data-markup]").count() == 0
                user.audit_page(f"node-{name}")
                user.click_control("Close")
        assert user.errors == []
