import base64
import json
import urllib.parse

import pytest

from covey.config.redaction import Redactor


@pytest.mark.parametrize(
    ("name", "value", "is_secret"),
    [
        ("SERVICE_API_KEY", "abc-12345", True),
        ("GITHUB_TOKEN", "abc-12345", True),
        ("db_password", "correcthorse", True),
        ("POSTGRES_PASSWORD", "postgres", False),
        ("MAX_OUTPUT_TOKENS", "100000000", False),
        ("SSH_AUTH_SOCK", "/run/agent.sock", False),
        ("KEYBOARD_LAYOUT", "us-international", False),
        ("API_KEY", "short", False),
    ],
)
def test_only_secret_looking_variables_are_redacted(name, value, is_secret):
    expected = f"[redacted {name}]" if is_secret else value
    assert Redactor({name: value}).redact_text(f"<{value}>") == f"<{expected}>"


def test_encoded_secret_is_redacted():
    secret = 'p@ss/"wörd"-12345'
    redactor = Redactor({"DB_PASSWORD": secret})
    assert redactor.redact_text(urllib.parse.quote(secret, safe="")) == "[redacted DB_PASSWORD]"
    assert redactor.redact_text(json.dumps(secret)) == '"[redacted DB_PASSWORD]"'
    for user in ("a", "ab", "abc"):
        credentials = base64.b64encode(f"{user}:{secret}\n".encode()).decode()
        assert "[redacted DB_PASSWORD]" in redactor.redact_text(f"Authorization: Basic {credentials}")


def test_secrets_in_a_file_as_windows_saves_it(tmp_path):
    lines = ["export A_SECRET='two words here'", "ID=a1b2c3d4e5f6a7b8c9 # note", "MODE=production"]
    (tmp_path / ".env").write_text("\r\n".join(lines), "utf-8-sig")
    redactor = Redactor({}, [tmp_path / ".env", tmp_path / "absent"])
    assert redactor.redact_json({"text": ["two words here a1b2c3d4e5f6a7b8c9 production"]}) == {
        "text": ["[redacted A_SECRET] [redacted ID] production"]
    }


@pytest.mark.parametrize(
    "content",
    [
        "DEBUG=\nAPI_KEY=ab#cdefgh\n",
        "db:\n  password: ab#cdefgh # note\n",
        '{"user": "app", "client-key": "ab#cdefgh"}',
        '{"headers": {"Authorization": "Bearer ab#cdefgh"}}',
        "//registry.example.invalid/:_authToken=ab#cdefgh\n",
        "env = { API_TOKEN = 'ab#cdefgh' }",
    ],
)
def test_secret_is_found_in_each_file_format(tmp_path, content):
    (tmp_path / "file").write_text(content)
    assert Redactor({}, [tmp_path / "file"]).redact_text("ab#cdefgh").startswith("[redacted")
