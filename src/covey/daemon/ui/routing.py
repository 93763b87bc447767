"""How a module of `pages` registers its handlers. Only a signed-in browser reaches one."""

from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from starlette.responses import Response

from covey.daemon.ui.page_context import PageContext


class Page(msgspec.Struct):
    """A template, by its name without `.html`, and its values."""

    template: str
    values: dict[str, Any]


PageHandler = Callable[[PageContext], Awaitable[Page]]
ActionHandler = Callable[[PageContext], Awaitable[object]]
ResourceHandler = Callable[[PageContext], Awaitable[Response]]

PAGES: dict[str, PageHandler] = {}
ACTIONS: dict[str, ActionHandler] = {}
RESOURCES: dict[str, ResourceHandler] = {}


def use_template(template: str, /, **values: Any) -> Page:
    return Page(template, values)


def register_page(path: str) -> Callable[[PageHandler], PageHandler]:
    """Serve a live page: while it is open, its handler runs again after each change to the node's state."""
    return lambda handler: PAGES.setdefault(path, handler)


def register_action(path: str) -> Callable[[ActionHandler], ActionHandler]:
    """Serve a POST from a form with `data-api` (see `forms.js`). The handler's result is sent as JSON."""
    return lambda handler: ACTIONS.setdefault(path, handler)


def register_resource(path: str) -> Callable[[ResourceHandler], ResourceHandler]:
    """Serve a GET that a script makes with `fetchWithSession`, such as a stream or a download."""
    return lambda handler: RESOURCES.setdefault(path, handler)
