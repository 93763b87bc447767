"""What differs on Windows and macOS, as far as another system can run it."""

import _socket
import errno
import json
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest

from covey.client import connection
from covey.client.hook_adapters import HOOK_ADAPTERS
from covey.config.endpoint import ENDPOINT_FILE, encode_endpoint
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.git.repository import get_task_branch
from covey.integrations.clients import CLIENTS
from covey.system import app_paths, files, start_detached
from covey.system.batch_files import build_batch_command_line
from covey.system.process_runner import ProcessRunner
from covey.system.streams import wait_for_pipe_close
from tests.support.platforms import needs_posix

# click decides by `os.name`, which pathlib also reads, so only click's reference to the module is replaced.
RUN_AS_ON_WINDOWS_SCRIPT = """
import click.core, os, sys, types
from covey.__main__ import main
click.core.os = types.SimpleNamespace(**vars(os) | {"name": "nt"})
sys.stdout.reconfigure(encoding="cp1252")
main()
"""
REMOVE_READ_ONLY_TREE_SCRIPT = """
import os, pathlib, tempfile
from covey.system.files import remove_tree
if os.name != "nt" and os.geteuid() == 0:
    os.setuid(65534)
root = pathlib.Path(tempfile.mkdtemp(dir=None if os.name == "nt" else "/tmp"))
(root / "modules" / "nested").mkdir(parents=True)
(root / "modules" / "nested" / "file").touch(0o444)
for directory in (root / "modules" / "nested", root / "modules"):
    directory.chmod(0o555)
remove_tree(root)
assert not root.exists()
"""


@pytest.fixture
def windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")


def run_as_on_windows(laptop, *arguments):
    command = [sys.executable, "-c", RUN_AS_ON_WINDOWS_SCRIPT, *arguments]
    return subprocess.check_output(command, env=laptop.env, cwd=laptop.cwd, encoding="utf-8", timeout=90)


def test_arguments_are_not_expanded_on_windows(machine):
    laptop = machine()
    laptop.env["API_KEY"] = "s3cret"
    run_as_on_windows(laptop, "task", "add", "Rotate $API_KEY")
    assert "Rotate $API_KEY" in laptop.run_command("task", "list").stdout


def test_piped_output_is_utf8_under_legacy_code_page(machine):
    laptop = machine()
    laptop.run_command("task", "add", "a → 日本")
    assert "a → 日本" in run_as_on_windows(laptop, "task", "list")


@pytest.mark.parametrize("denied_call", ["__init__", "connect"])
def test_sandbox_denial_names_cause_and_mcp_tools(tmp_path, monkeypatch, denied_call):
    def deny_call(*_):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    (tmp_path / ENDPOINT_FILE).write_bytes(encode_endpoint(9, "secret"))
    monkeypatch.setattr(_socket, "socket", type("DeniedSocket", (_socket.socket,), {denied_call: deny_call}))
    with pytest.raises(CoveyError, match=r"sandbox.*MCP tools") as raised:
        connection.NodeConnection.connect_or_start(StateDirectory(tmp_path), {})
    assert raised.value.code == "socket_denied"


@pytest.mark.parametrize(
    ("existing_files", "expected"),
    [([], "private"), (["shared"], "shared"), (["shared", "private"], "private")],
)
def test_claude_desktop_config_is_file_that_its_package_reads(
    windows, tmp_path, monkeypatch, existing_files, expected
):
    monkeypatch.setenv("APPDATA", str(tmp_path / "Roaming"))
    monkeypatch.setenv("LOCALAPPDATA", str(tmp_path / "Local"))
    name = "Roaming/Claude/claude_desktop_config.json"
    paths = {"shared": tmp_path / name, "private": tmp_path / "Local/Packages/Claude_pzs8/LocalCache" / name}
    assert CLIENTS["claude-desktop"].get_user_paths().servers == paths["shared"]
    for kind, path in paths.items():
        path.parent.mkdir(parents=True)
        if kind in existing_files:
            path.touch()
    assert CLIENTS["claude-desktop"].get_user_paths().servers == paths[expected]


@pytest.mark.parametrize("allows_breakaway", [True, False])
def test_node_leaves_client_job_if_allowed_and_starts_anyway(windows, monkeypatch, allows_breakaway):
    flags = {"CREATE_NO_WINDOW": 1, "CREATE_NEW_PROCESS_GROUP": 2, "CREATE_BREAKAWAY_FROM_JOB": 4}
    for name, value in flags.items():
        monkeypatch.setattr(subprocess, name, value, raising=False)

    def create_process(command, *, creationflags, **_):
        if creationflags & 4 and not allows_breakaway:
            raise PermissionError
        return creationflags

    monkeypatch.setattr(subprocess, "Popen", create_process)
    assert start_detached(["node"], ".", None) == (7 if allows_breakaway else 3)


def test_waiting_for_pipe_leaves_no_read_pending_on_windows(windows):
    read_end, write_end = os.pipe()
    waiter = threading.Thread(target=wait_for_pipe_close, args=[read_end], daemon=True)
    waiter.start()
    waiter.join(0.3)
    assert waiter.is_alive()
    os.close(write_end)
    waiter.join(10)
    assert (waiter.is_alive(), os.get_blocking(read_end)) == (False, False)
    os.close(read_end)


def test_agent_directory_inherits_permissions_on_windows(windows, tmp_path):
    (tmp_path / "plain").mkdir()
    directory = files.create_agent_directory("task-", tmp_path)
    assert directory.stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_agent_directory_is_real_path_if_temporary_directory_is_link(tmp_path, monkeypatch):
    (tmp_path / "private").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "private")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "link"))
    assert files.create_agent_directory("task-").parent == tmp_path / "private"


def test_tree_with_read_only_entries_is_removed():
    result = subprocess.run(
        [sys.executable, "-c", REMOVE_READ_ONLY_TREE_SCRIPT], capture_output=True, text=True, timeout=60
    )
    if "setuid" in result.stderr:
        pytest.skip("root cannot become another user in this namespace")
    assert result.returncode == 0, result.stderr


def test_replacing_open_file_is_retried_on_windows(windows, tmp_path, monkeypatch):
    replace, sharing_errors = os.replace, [PermissionError(), PermissionError()]

    def replace_once_closed(source, target):
        if sharing_errors:
            raise sharing_errors.pop()
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_once_closed)
    (tmp_path / "new").write_text("content")
    files.replace_path(tmp_path / "new", tmp_path / "target")
    assert (tmp_path / "target").read_text() == "content"


def test_branch_is_not_named_after_windows_device(windows):
    assert get_task_branch("aux").startswith("covey/aux-")
    assert get_task_branch("auxiliary") == "covey/auxiliary"


def test_cursor_root_loses_slash_before_drive_letter(windows):
    assert HOOK_ADAPTERS["cursor"].get_working_directory({"workspace_roots": ["/c:/src/app"]}) == "c:/src/app"


def test_claude_code_hook_is_quoted_for_shell_that_is_installed(windows, tmp_path, monkeypatch):
    command = [r"C:\Users\Ada O'Neil\covey.exe", "hook"]
    monkeypatch.delenv("CLAUDE_CODE_GIT_BASH_PATH", raising=False)
    monkeypatch.setattr(app_paths.shutil, "which", lambda _: str(tmp_path / "Git/cmd/git.exe"))
    assert app_paths.quote_command(command, prefers_bash=True) == (
        "& 'C:/Users/Ada O''Neil/covey.exe' 'hook'; exit $LASTEXITCODE"
    )
    (tmp_path / "Git/bin").mkdir(parents=True)
    (tmp_path / "Git/bin/bash.exe").touch()
    assert (
        app_paths.quote_command(command, prefers_bash=True) == """'C:/Users/Ada O'"'"'Neil/covey.exe' hook"""
    )


BATCH_ARGUMENTS = {
    "--yolo": "--yolo",
    "": '""',
    "Bash(npm test:*)": '"Bash(npm test:*)"',
    "a&b|c": '"a&b|c"',
    '{"a": "b&c"}': '"{""a"": ""b&c""}"',
    "%PATH%": '"%%cd:~,%PATH%%cd:~,%"',
    "C:\\my dir\\": '"C:\\my dir\\\\"',
    'a\\"b': '"a\\\\""b"',
}


@pytest.mark.parametrize(("argument", "expected"), BATCH_ARGUMENTS.items())
def test_batch_file_argument_is_quoted_for_cmd(argument, expected):
    command_line = build_batch_command_line([r"C:\npm\codex.cmd", argument])
    assert command_line.partition(" /c ")[2] == rf'""C:\npm\codex.cmd" {expected}"'


def test_batch_file_argument_with_line_break_is_refused():
    with pytest.raises(OSError, match="line break"):
        build_batch_command_line(["codex.cmd", "first\nsecond"])


@pytest.mark.skipif(sys.platform != "win32", reason="needs cmd.exe")
def test_program_behind_batch_file_receives_its_arguments_unchanged(tmp_path):
    Path(tmp_path, "echo.py").write_text("import json, sys; print(json.dumps(sys.argv[1:]))")
    Path(tmp_path, "shim.cmd").write_text(f'@"{sys.executable}" "%~dp0echo.py" %*')
    result = ProcessRunner().run_process([str(tmp_path / "shim.cmd"), *BATCH_ARGUMENTS], tmp_path, os.environ)
    assert json.loads(result.stdout) == list(BATCH_ARGUMENTS)


def test_posix_rule_keeps_portable_test(request):
    assert not needs_posix(request.node)


@pytest.fixture
def shell_command():
    return ["sh", "-c", "true"]


def test_posix_rule_follows_fixtures(request, shell_command):
    assert needs_posix(request.node)
