"""Renders an agent's result as Markdown. HTML is escaped, and images are rendered as links."""

import functools
import json
import re
from collections.abc import Sequence

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from markupsafe import Markup

MAX_RENDERED_CHARACTERS = 40_000
"""Characters. A page offers a longer result as a download."""

_DEMOTED_HEADINGS = {"h1": "h3", "h2": "h4", "h3": "h5", "h4": "h6", "h5": "h6"}
_parser = MarkdownIt("commonmark", {"html": False, "breaks": True}).enable(["table", "strikethrough"])
_parser.disable("image")
_UNDERSCORES = re.compile(r"__+")


def _keep_underscores(state: StateInline, silent: bool) -> bool:
    """Consume a run of underscores as text, so that `__init__.py` is not a bold "init"."""
    if match := _UNDERSCORES.match(state.src, state.pos, state.posMax):
        state.pending += "" if silent else match[0]
        state.pos = match.end()
    return match is not None


_parser.inline.ruler.before("emphasis", "underscores", _keep_underscores)


def format_result(result: object) -> str:
    return result if isinstance(result, str) else json.dumps(result, indent=2, ensure_ascii=False)


def is_truncated(result: object, limit: int = MAX_RENDERED_CHARACTERS) -> bool:
    return len(format_result(result)) > limit


def render_result(result: object, limit: int = MAX_RENDERED_CHARACTERS) -> Markup:
    """Render the first `limit` characters of `result`: a string as Markdown, anything else as JSON."""
    text = format_result(result)[:limit]
    return (
        _render_markdown(text)
        if isinstance(result, str)
        else Markup("<pre><code>{}</code></pre>").format(text)
    )


# Cached because a live page renders the same results repeatedly.
@functools.lru_cache(maxsize=256)
def _render_markdown(text: str) -> Markup:
    tokens = _parser.parse(text)
    _rewrite_tokens(tokens)
    return Markup(_parser.renderer.render(tokens, _parser.options, {}))


def _rewrite_tokens(tokens: Sequence[Token]) -> None:
    for token in tokens:
        token.tag = _DEMOTED_HEADINGS.get(token.tag, token.tag)
        # The content security policy forbids inline styles.
        if style := token.attrs.pop("style", None):
            token.attrs["class"] = str(style).replace("text-align:", "align-")
        if token.type == "link_open":
            token.attrs |= {"rel": "noopener noreferrer nofollow", "target": "_blank"}
        elif token.type == "table_open":
            # Tables scroll, so they must accept keyboard focus.
            token.attrs["tabindex"] = 0
        _rewrite_tokens(token.children or ())
