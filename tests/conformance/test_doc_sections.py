"""Covey reads a document's sections as P2PA 0.9 does."""

import pytest

from covey.gdocs.sections import hash_directives, parse_outline
from tests.support.vectors import VECTORS


@pytest.mark.parametrize("case", VECTORS["doc_sections"])
def test_section_parsing_matches_p2pa(case):
    outline = parse_outline(case["text"])
    assert outline.bodies == case["sections"]
    # P2PA's default for a missing title.
    assert (outline.title or "P2PA Mission") == case["title"]
    assert hash_directives(outline.directives) == case["doc_revision"]
