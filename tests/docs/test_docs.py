"""Checks the generated pages and the links in the docs."""

import re

import pytest

from tests.docs.reference import DOCS, PAGE_RENDERERS

MARKDOWN_FILES = [*sorted(DOCS.parent.glob("*.md")), *sorted(DOCS.rglob("*.md"))]


@pytest.mark.parametrize("name", PAGE_RENDERERS)
def test_reference_pages_match_the_code(name):
    assert (DOCS / name).read_text("utf-8") == PAGE_RENDERERS[name](), "run: python -m tests.docs.reference"


@pytest.mark.parametrize("page", MARKDOWN_FILES, ids=lambda page: page.name)
def test_links_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), flags=re.M)
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert anchor in anchors
