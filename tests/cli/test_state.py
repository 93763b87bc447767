"""`covey get` and `covey set`."""

import pytest

from covey.cli.commands.state import parse_value
from tests.support import cli_runner as support

cli_runner, cli_machine = support.cli_runner, support.cli_machine


@pytest.mark.parametrize(
    ("raw_value", "value"),
    [("42", 42), ("-1.5", -1.5), ("true", True), ("null", None), ('"42"', "42"), ('{"a": [1]}', {"a": [1]})],
)
def test_json_argument_is_decoded(raw_value, value):
    assert (type(parse_value(raw_value)), parse_value(raw_value)) == (type(value), value)


@pytest.mark.parametrize(
    "raw_value", ["1.10", "007", "1234e56", "12345678901234567891", "[WIP] plan", "{{x}}", ""]
)
def test_argument_that_json_would_alter_stays_text(raw_value):
    assert parse_value(raw_value) == raw_value


def test_values_are_set_read_listed_and_deleted(cli_runner):
    cli_runner("set", "plan/notes", "-", stdin="one\ntwo \x9b\n")
    cli_runner("set", "plan/port", "8080", "--text")
    assert cli_runner.run_json("set", "other", "[1, 2]")["keys"] == ["other"]
    assert cli_runner("get", "plan/notes") == "one\ntwo \x9b\n"
    assert cli_runner("get", "plan/notes", "--json") == '"one\\ntwo \\u009b"\n'
    assert cli_runner.run_json("get", "--prefix", "plan/p") == {"plan/port": "8080"}
    assert cli_runner("get").splitlines() == [
        "other       [1,2]",
        "plan/notes  one two \ufffd",
        "plan/port   8080",
    ]
    cli_runner("set", "other", "--delete")
    assert 'No key "other"' in cli_runner.run_expecting_error("get", "other")


@pytest.mark.parametrize("text", ["b\n\n", "\n\n\n", " a \r\n\n"])
def test_piped_text_round_trips(cli_runner, text):
    cli_runner("set", "piped", "-", stdin=text)
    assert cli_runner.run_command("get", "piped").stdout_bytes == text.encode()
    cli_runner("set", "piped", "--delete")


def test_invalid_arguments_give_hint(cli_runner):
    assert "--text" in cli_runner.run_expecting_error("set", "key", '{"a": 1,}')
    assert "--delete" in cli_runner.run_expecting_error("set", "key")
    assert "UTF-8" in cli_runner.run_expecting_error("set", "key", "-", stdin=b"\xff")
    assert "empty" in cli_runner.run_expecting_error("get", "")
