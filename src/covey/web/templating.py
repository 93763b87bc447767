"""The Jinja environment, with the filters that the shared macros use."""

import zlib
from collections.abc import Mapping
from datetime import UTC, datetime

import jinja2
from markupsafe import Markup

from covey.web import graph_layout, markdown

_HUE_COUNT = 8


def create_environment(package: str) -> jinja2.Environment:
    """Return an environment that loads the templates of `package`, and then the shared ones."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader("covey.web")]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {
        "pluralize": _pluralize_count,
        "timestamp": _format_timestamp,
        "code_spans": _format_code_spans,
        "hue": _compute_hue,
        "markdown": markdown.render_result,
    }
    environment.tests["truncated"] = markdown.is_truncated
    environment.globals["graph_layout"] = graph_layout
    return environment


def get_theme(cookies: Mapping[str, str]) -> str:
    """Return the theme that the user chose, or "" for the system's."""
    theme = cookies.get("covey_theme", "")
    return theme if theme in ("light", "dark") else ""


def format_number(number: float) -> str:
    return f"{number:,.2f}".removesuffix(".00").replace("-", "−")


def _format_code_spans(text: str) -> Markup:
    """Escape `text`, with each span between backticks as a code element."""
    code = Markup("<code>{}</code>")
    return Markup().join(
        code.format(part) if index % 2 else part for index, part in enumerate(text.split("`"))
    )


def _pluralize_count(number: float, noun: str) -> str:
    return f"{format_number(number)} {noun}{'' if number == 1 else 's'}"


def _format_timestamp(timestamp: int | str) -> str:
    if isinstance(timestamp, str):
        return timestamp
    return datetime.fromtimestamp(timestamp / 1000, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def _compute_hue(name: str) -> int:
    return zlib.crc32(name.encode(errors="replace")) % _HUE_COUNT
