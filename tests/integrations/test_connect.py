"""`covey connect` on realistic client config files."""

import json
import shlex
import stat
import subprocess
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from covey.cli.commands.connect import connect_client
from covey.errors import CoveyError
from covey.integrations.clients import CLIENTS
from covey.integrations.jsonc import JsoncEditor
from tests.support.programs import COVEY_EXECUTABLE

GEMINI_CONFIG = """\
// My settings
{
    "theme": "dark // not a comment", /* nor "this" a string */
    "mcpServers": {
        "db": {"command": "db-mcp", "env": {"KEY": "s3cret"}} // keep me
    },
    "hooks": {
        "AfterTool": [{"hooks": [{"type": "command", "command": "lint"}]},],
    },
    "name": "Zoë"
}
"""
CODEX_CONFIG = """\
# My settings
model = "o3"   # the usual

[mcp_servers.db]
command = "db-mcp"

[projects."/home/zoë"]
trust_level = "trusted"
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "XDG_CONFIG_HOME", "APPDATA":
        monkeypatch.delenv(name, raising=False)
    for name in "HOME", "USERPROFILE":
        monkeypatch.setenv(name, str(tmp_path))
    (tmp_path / "app").mkdir()
    monkeypatch.chdir(tmp_path / "app")
    return tmp_path


def run_connect(*arguments):
    result = CliRunner().invoke(connect_client, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def parse_config(path):
    text = path.read_text(encoding="utf-8-sig")
    return tomllib.loads(text) if path.suffix == ".toml" else JsoncEditor(text, "\n").get_value(())


def test_connect_without_client_prints_server_entry(home):
    assert json.loads(run_connect())["mcpServers"]["covey"]["args"] == ["mcp"]
    assert read_files(home) == {}


@pytest.mark.parametrize(
    "arguments",
    [[name] for name in CLIENTS] + [[name, "--project"] for name in CLIENTS if name != "claude-desktop"],
    ids=" ".join,
)
def test_connect_supports_dry_run_repeat_and_remove(home, arguments):
    assert '"mcp"' in run_connect(*arguments, "--dry-run")
    assert read_files(home) == {}

    run_connect(*arguments)
    written = read_files(home)

    client = CLIENTS[arguments[0]]
    settings = {key: value for path in written for key, value in parse_config(path).items()}
    assert settings[client.servers_key]["covey"]["command"] == COVEY_EXECUTABLE
    assert set(settings.get("hooks", ())) == {hook.client_event for hook in client.hooks}
    assert {path.is_relative_to(home / "app") for path in written} == {"--project" in arguments}
    assert "already" in run_connect(*arguments)
    assert read_files(home) == written
    run_connect(*arguments, "--remove")
    assert read_files(home) == {}
    assert "not in" in run_connect(*arguments, "--remove")


@pytest.mark.parametrize("bom", [b"", b"\xef\xbb\xbf"], ids=["plain", "bom"])
@pytest.mark.parametrize("newline", [b"\n", b"\r\n"], ids=["lf", "crlf"])
@pytest.mark.parametrize(
    ("client", "name", "text"),
    [("gemini", ".gemini/settings.json", GEMINI_CONFIG), ("codex", ".codex/config.toml", CODEX_CONFIG)],
    ids=["jsonc", "toml"],
)
def test_unrelated_bytes_are_preserved(home, client, name, text, newline, bom):
    original = bom + text.encode().replace(b"\n", newline)
    path = write_file(home / name, original)

    run_connect(client)

    assert list(parse_config(path)[CLIENTS[client].servers_key]) == ["db", "covey"]
    assert path.read_bytes().startswith(original[:20])
    assert not {*b"\r\n"} & {*path.read_bytes().replace(newline, b"")}
    run_connect(client, "--remove")
    assert path.read_bytes() == original


@pytest.mark.parametrize(
    "text",
    [
        'mcp_servers = { db = { command = "db-mcp" } }\n',
        'mcp_servers.db.command = "db-mcp"\nmodel = "o3"\n[tui]\nx = 1\n',
        '[mcp_servers]\ndb = { command = "db-mcp" }',
        '[mcp_servers.db]\ncommand = "db-mcp"\n[tui]\nx = 1\n[mcp_servers.db.env]\nA = "b"\n',
    ],
    ids=["inline", "dotted", "no last newline", "scattered"],
)
def test_toml_values_are_preserved_in_any_layout(home, monkeypatch, text):
    monkeypatch.setenv("COVEY_SPACE", "work")
    path = write_file(home / ".codex/config.toml", text)
    run_connect("codex")
    settings = parse_config(path)
    assert settings["mcp_servers"].pop("covey")["env"]["COVEY_CONFIG_DIR"].endswith("work")
    assert settings == tomllib.loads(text)
    run_connect("codex", "--remove")
    assert parse_config(path) == tomllib.loads(text)


def test_mixed_line_endings_are_preserved(home):
    original = CODEX_CONFIG.replace("\n", "\r\n", 2).encode()
    path = write_file(home / ".codex/config.toml", original)
    run_connect("codex")
    assert path.read_bytes().startswith(original)


def test_remove_preserves_text_after_covey_table(home):
    path = write_file(home / ".codex/config.toml", CODEX_CONFIG)
    run_connect("codex")
    later = "\n# Added later\n[tui]\nanimations = false\n"
    write_file(path, path.read_bytes() + later.encode())
    run_connect("codex", "--remove")
    assert path.read_bytes().decode() == CODEX_CONFIG + later


def test_dry_run_does_not_print_other_servers_secrets(home):
    write_file(home / ".gemini/settings.json", GEMINI_CONFIG)
    write_file(home / ".cursor/mcp.json", '{"mcpServers":{"db":{"env":{"KEY":"s3cret"}}}}')
    assert "s3cret" not in run_connect("gemini", "--dry-run") + run_connect("cursor", "--dry-run")


def test_reconnect_updates_command_and_preserves_user_edits(home):
    server = {"command": "/old/covey", "args": ["mcp", "--as", "ada"], "trust": True}
    server["env"] = {"COVEY_CONFIG_DIR": "/old", "A": "b"}
    group = [{"command": "lint"}, {"command": "'/old path/covey' hook gemini tool", "timeout": 1}]
    settings = {"mcpServers": {"covey": server}, "hooks": {"AfterTool": [{"hooks": group}]}}
    path = write_file(home / ".gemini/settings.json", json.dumps(settings))

    run_connect("Gemini CLI")

    assert parse_config(path)["mcpServers"]["covey"] == server | {
        "command": COVEY_EXECUTABLE,
        "env": {"A": "b"},
    }
    ((lint, covey_hook),) = (entry["hooks"] for entry in parse_config(path)["hooks"]["AfterTool"])
    assert (lint, covey_hook["timeout"], "old path" in covey_hook["command"]) == (group[0], 1, False)
    run_connect("gemini", "--remove")
    assert parse_config(path) == {"hooks": {"AfterTool": [{"hooks": [lint]}]}}


@pytest.mark.parametrize(
    ("name", "content", "expected_error"),
    [
        ("hooks.json", '{"hooks": {', "not valid JSON: .* line 1"),
        ("hooks.json", "[]", "one JSON object"),
        ("hooks.json", '{"hooks": []}', "an object at hooks"),
        ("hooks.json", '{"hooks": {"Stop": {}}}', "a list at hooks.Stop"),
        ("hooks.json", '{"hooks": {"Stop": ["x"]}}', "an object at hooks.Stop.0"),
        ("hooks.json", "{}".encode("utf-16"), "UTF-8"),
        ("config.toml", "model = o3", "not valid TOML: .* line 1"),
        ("config.toml", "mcp_servers = 1", "a table at mcp_servers"),
        ("config.toml", '[mcp_servers.covey]\nurl = "http://127.0.0.1"', "no command"),
    ],
)
def test_invalid_config_aborts_without_changes(home, name, content, expected_error):
    write_file(home / ".codex" / name, content)
    before = read_files(home)
    with pytest.raises(CoveyError, match=f"{name}.*{expected_error}"):
        run_connect("codex")
    assert read_files(home) == before


@pytest.mark.posix
def test_symlinks_and_permissions_are_preserved(home):
    target = write_file(home / "dotfiles/gemini.json", GEMINI_CONFIG)
    link = home / ".gemini/settings.json"
    link.parent.mkdir()
    link.symlink_to(target)
    target.chmod(0o444)
    with pytest.raises(CoveyError, match="read-only"):
        run_connect("gemini")
    target.chmod(0o640)

    run_connect("gemini")

    assert link.is_symlink()
    assert "covey" in parse_config(target)["mcpServers"]
    assert stat.S_IMODE(target.stat().st_mode) == 0o640


@pytest.mark.posix
def test_hook_command_quotes_state_directory(home, monkeypatch):
    directory = home / "it's $HOME; a folder"
    monkeypatch.setenv("COVEY_CONFIG_DIR", str(directory))
    run_connect("cursor")
    command = parse_config(home / ".cursor/hooks.json")["hooks"]["preToolUse"][0]["command"]
    assert shlex.split(command)[-2:] == ["--folder", str(directory.resolve())]
    process = subprocess.run(command, shell=True, input="{}", capture_output=True, text=True)
    assert (process.stdout, process.stderr) == ('{"permission": "allow"}\n', "")


def test_client_environment_variable_overrides_config_path(home, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(home / "work"))
    run_connect("claude")
    assert {path.relative_to(home) for path in read_files(home)} == {
        Path("work/.claude.json"),
        Path("work/settings.json"),
    }


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["emacs"], "It knows claude-code"),
        (["--remove"], "Name the"),
        (["claude-desktop", "--project"], "Leave"),
    ],
)
def test_invalid_arguments_give_hint(arguments, expected_error):
    with pytest.raises(CoveyError, match=expected_error):
        run_connect(*arguments)


SEPARATORS = st.sampled_from(["", " ", "\n", "\n\t", '/* "}, */', " // ],\n", "\n  // x\n  "])
VALUES = st.sampled_from(["1", '"//"', '"\\""', "[]", '{"a": [1,],}', "null"])


@st.composite
def commented_objects(draw):
    members = [
        f'{draw(SEPARATORS)}"k{number}"{draw(SEPARATORS)}:{draw(SEPARATORS)}{draw(VALUES)}{draw(SEPARATORS)}'
        for number in range(draw(st.integers(0, 3)))
    ]
    last_comma = draw(st.sampled_from(["", ","])) if members else ""
    return f"{draw(SEPARATORS)}{{{','.join(members)}{last_comma}{draw(SEPARATORS)}}}{draw(SEPARATORS)}"


@given(commented_objects(), st.sampled_from(["k0", "k1", "k2", "new"]))
def test_edits_change_one_member_and_keep_the_comments_around_it(text, key):
    document = JsoncEditor(text, "\n")
    expected = dict(document.get_value(()))

    document.set_value(("new", "list", 0), {"a": 1})
    assert document.get_value(()) == expected | {"new": {"list": [{"a": 1}]}}
    document.remove_value((key,))

    expected["new"] = {"list": [{"a": 1}]}
    expected.pop(key, None)
    assert document.get_value(()) == expected
    if key == "new":
        assert "".join(document.text.split()) == "".join(text.split())
