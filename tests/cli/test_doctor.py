"""`covey doctor`."""

import json
import socket
import sys

import psutil
import pytest

from covey.cli.commands.doctor.clients import check_clients
from covey.cli.commands.doctor.node import check_files
from covey.cli.commands.doctor.peers import check_network
from covey.cli.main import root_group
from covey.config.node_settings import NodeSettings
from covey.config.peers import read_peers
from covey.config.settings import load_settings
from covey.config.state_directory import StateDirectory
from tests.support.machines import has_exited
from tests.support.waiting import wait_until


def format_network_problems(machine):
    state_directory = machine.state_directory
    findings = check_network(
        machine.get_status(), load_settings(state_directory, NodeSettings), read_peers(state_directory)
    )
    return "\n".join(" ".join([f"{f.subject}: {f.what}", *f.fixes]) for f in findings if f.level == "problem")


def get_first_peer(machine):
    return machine.get_status().peers[0]


def set_clock_offset(machine, seconds):
    (site_directory := machine.cwd / "clock").mkdir()
    patch_source = f"import time\nreal = time.time_ns\ntime.time_ns = lambda: real() + {seconds * 10**9}\n"
    (site_directory / "sitecustomize.py").write_text(patch_source)
    machine.env["PYTHONPATH"] = str(site_directory)


def test_each_peer_failure_has_specific_hint(machine):
    laptop, desktop = machine("laptop"), machine("desktop")
    set_clock_offset(desktop, 40)
    token = laptop.create_invite(desktop.create_invite())
    laptop.start_node()
    assert "desktop: No message was received from it" in (output := format_network_problems(laptop))
    assert "on desktop run `covey pair TOKEN`" in output

    desktop.start_node().run_command("pair", machine("third").create_invite(token))
    wait_until(lambda: get_first_peer(laptop).last_close)
    assert "has not accepted this node: pairing takes both sides" in format_network_problems(laptop)

    desktop.run_command("pair", token)
    wait_until(lambda: get_first_peer(laptop).clock_ahead_ms)
    (skew,) = format_network_problems(laptop).splitlines()
    assert "s ahead of this one" in skew
    assert "NTP" in skew

    desktop.stop_node()
    wait_until(lambda: not get_first_peer(laptop).connected)
    assert format_network_problems(laptop) == "peer desktop: Its node was stopped. Run `covey up` on desktop."

    process = psutil.Process(laptop.get_status().pid)
    laptop.stop_node()
    wait_until(lambda: has_exited(process))
    port = json.loads((laptop.path / "config.json").read_text())["port"]
    with socket.socket(type=socket.SOCK_DGRAM) as blocking_socket:
        blocking_socket.bind(("127.0.0.1", port))
        laptop.start_node()
        wait_until(lambda: laptop.get_status().port or laptop.get_status().problems)
        assert f"Another program has UDP port {port}" in format_network_problems(laptop)


def test_start_failure_is_reported_and_repaired_node_starts(machine):
    laptop = machine()
    laptop.path.mkdir()
    (laptop.path / "config.json").write_text('{"auth": "strict",}')
    result = laptop.run_command("doctor", check=False)
    assert result.stdout.count("config.json is not valid JSON") == 1
    assert (laptop.path / "config.json").read_text() == '{"auth": "strict",}'

    (laptop.path / "config.json").unlink()
    (laptop.path / "covey.db").write_text("not a database, but long enough to be read as one")
    result = laptop.run_command("doctor", "--json", check=False)
    assert result.returncode == 1
    assert "covey.db is damaged or is not a node's database" in json.loads(result.stdout)[0]["what"]

    (laptop.path / "covey.db").unlink()
    output = laptop.run_command("doctor").stdout
    assert "ok       node: was stopped, and is now running" in output
    assert output.endswith("No problems found.\n")


@pytest.mark.parametrize(
    ("config", "level", "expected_text"),
    [
        ({"network": "wifi"}, "problem", "Use one of: internet, lan, local"),
        ({"peers": [{"pubkey": "abc"}]}, "problem", "64 hex digits"),
        ({"netwrk": "lan"}, "note", "Did you mean network?"),
    ],
)
def test_invalid_setting_is_reported(tmp_path, config, level, expected_text):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (finding,) = check_files(StateDirectory(tmp_path))
    assert finding.level == level
    assert expected_text in finding.what


class ClientEnvironment:
    """A home directory and a project, with no client on the PATH."""

    def __init__(self, home):
        self.home = home
        self.gemini_config = home / ".gemini" / "settings.json"

    def run_connect(self, *arguments):
        root_group.main(["connect", *arguments], standalone_mode=False)

    def edit_server(self, **changes):
        settings = json.loads(self.gemini_config.read_text())
        settings["mcpServers"]["covey"] |= changes
        self.gemini_config.write_text(json.dumps(settings))

    def format_finding(self):
        (finding,) = check_clients(StateDirectory.from_environment(), self.home / "project")
        return f"{finding.level} {finding.subject}: {finding.what} {' '.join(finding.fixes)}"


@pytest.fixture
def client_environment(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name in ("HOME", "USERPROFILE", "PATH", "APPDATA", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"):
        monkeypatch.delenv(name, raising=False)
    return ClientEnvironment(tmp_path)


@pytest.mark.parametrize(
    "arguments", ["claude-code", "codex", "gemini", "cursor", "vscode --project", "claude-desktop"]
)
def test_config_written_by_connect_passes(client_environment, arguments):
    assert "None that Covey knows" in client_environment.format_finding()
    client_environment.run_connect(*arguments.split())
    assert client_environment.format_finding().startswith("ok ")


def test_missing_server_or_hooks_suggests_connect(client_environment):
    client_environment.gemini_config.parent.mkdir()
    client_environment.gemini_config.write_text('{"theme": "dark"} // mine')
    assert (
        client_environment.format_finding()
        == "note Gemini CLI: Its settings lack Covey. Run `covey connect gemini`."
    )

    manual_config = {"mcpServers": {"covey": {"command": sys.executable, "args": ["-m", "covey", "mcp"]}}}
    client_environment.gemini_config.write_text(json.dumps(manual_config))
    assert "are missing" in client_environment.format_finding()
    assert json.loads(client_environment.gemini_config.read_text()) == manual_config

    client_environment.gemini_config.write_text('{"mcpServers": ')
    assert client_environment.format_finding().startswith(
        f"problem Gemini CLI: {client_environment.gemini_config} is not valid JSON"
    )


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        (
            {"command": "/gone/bin/covey"},
            "/gone/bin/covey, which does not exist. Run `covey connect gemini` again",
        ),
        ({"command": "moved-covey"}, "whose Python at /gone/bin/python has gone"),
        ({"args": []}, "does not run `covey mcp`"),
        ({"disabled": True}, "switched off"),
        ({"env": {"COVEY_SPACE": "Work"}}, "work, not this one"),
    ],
)
def test_unusable_server_entry_is_reported(client_environment, changes, expected_text):
    (client_environment.home / "moved-covey").write_text("#!/gone/bin/python\n")
    (client_environment.home / "moved-covey").chmod(0o755)
    client_environment.run_connect("gemini")
    client_environment.edit_server(**changes)
    assert expected_text in client_environment.format_finding()
