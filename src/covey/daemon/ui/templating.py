"""The Jinja environment of the node's pages."""

import os
import unicodedata
from typing import Any
from urllib.parse import quote

from starlette.responses import HTMLResponse

from covey.daemon.ui import labels
from covey.web.templating import create_environment, format_number


def render_fragment(template: str, /, **values: Any) -> HTMLResponse:
    """Return a part of a page, such as the content of a dialog."""
    return HTMLResponse(templates.get_template(f"{template}.html").render(values).encode(errors="replace"))


def get_task_slug(task_id: str) -> str:
    """Return the path segment for `task_id`. A browser would resolve "." and "..", and no id has a tilde."""
    return "~" * (task_id in (".", "..")) + task_id


def _reveal_controls(text: str) -> str:
    """Spell out invisible characters, which could make a command read as another."""
    return "".join(
        ascii(each)[1:-1] if unicodedata.category(each) in ("Cc", "Cf") and each not in "\n\t" else each
        for each in text
    )


templates = create_environment("covey.daemon.ui")
templates.filters |= {
    "task_url": lambda task_id: f"/tasks/{quote(get_task_slug(task_id), safe='')}",
    "number": format_number,
    "basename": os.path.basename,
    "reveal_controls": _reveal_controls,
}
templates.globals |= {
    "labels": labels,
    # A navigation replaces only the body, so every page loads every file.
    "extra_styles": ["node", "task"],
    "extra_scripts": ["dialogs", "hub-links", "shortcuts", "transcript"],
}
