import pytest

from tests.daemon.ui.node_user import NodeUser
from tests.hub.web.browser_user import SCREENS
from tests.hub.web.conftest import browser as browser
from tests.support.projects import project as project


@pytest.fixture
def screen():
    """Parametrize a test with `screen` to run it at another of `SCREENS`."""
    return "desktop"


@pytest.fixture
def user(project, browser, screen):
    """A browser that is signed in to the node of `project`. The test fails on a console error."""
    with browser.new_context(**SCREENS[screen], reduced_motion="reduce") as context:
        node_user = NodeUser(context.new_page(), screen)
        node_user.sign_in(project.machine)
        yield node_user
        assert node_user.errors == []
