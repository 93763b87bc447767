"""Finding the JSON in an agent's answer."""

import pytest

from covey.protocol.embedded_json import extract_json


@pytest.mark.parametrize(
    "template",
    [
        "%s",
        "Here it is: %s Done.",
        "I read [the docs](docs) and `items[0]`.\n```json\n%s\n```\nAsk if {anything} is unclear.",
        'The route is /users/{id}, and returns {"id": 1}. My review: %s',
        "```python\ndefaults = {}\n```\n%s",
    ],
)
def test_json_is_found_in_prose(template):
    assert extract_json(template % '{"score": 90, "notes": ["a"]}') == {"score": 90, "notes": ["a"]}


@pytest.mark.parametrize("text", ["", "Is it {a} or items[0]?", '{"scores": [{"score": 90}, '])
def test_prose_and_malformed_json_are_rejected(text):
    with pytest.raises(ValueError, match="no JSON"):
        extract_json(text)
