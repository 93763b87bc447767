"""Writing a run's files safely, and collecting files to send."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from covey.cli.commands.swarm.attachments import describe_selection, select_files
from covey.errors import CoveyError
from covey.hub_connector.files import write_file_safely
from tests.support.repositories import create_repository

IS_WINDOWS = sys.platform == "win32"


def collect_attachments(paths):
    return select_files(paths).attachments


@pytest.mark.parametrize(
    ("filename", "expected_path"),
    [
        ("docs/Résumé.md", "docs/Résumé.md"),
        ("../../outside", "outside"),
        ("/etc/outside", "etc/outside"),
        ("aux.h", "_aux.h" if IS_WINDOWS else "aux.h"),
        ("log 10:30?.txt", "log 10_30_.txt" if IS_WINDOWS else "log 10:30?.txt"),
        ("C:\\Users\\..\\outside", "C_/Users/outside" if IS_WINDOWS else "C:\\Users\\..\\outside"),
        ("..", "file"),
        (".GIT/config", "_.GIT/config"),
        (".g\u200cit/config", "_.g\u200cit/config"),
        ("a\x1b[2J\nb", "a_[2J_b"),
        ("é" * 400, "é" * 127),
        ("d/" * 30 + "deep", "d/" * 30 + "deep"),
    ],
)
def test_filename_is_sanitised_to_stay_inside_directory(tmp_path, filename, expected_path):
    assert write_file_safely(tmp_path, filename, b"x") == tmp_path / expected_path
    assert (tmp_path / expected_path).read_bytes() == b"x"


def test_write_never_overwrites_or_follows_symlinks(tmp_path):
    output_directory, outside_directory = tmp_path / "out", tmp_path / "elsewhere"
    outside_directory.mkdir()
    write_file_safely(output_directory, "notes.txt", b"mine")
    (output_directory / "linked").symlink_to(outside_directory)
    (output_directory / "dangling").symlink_to(outside_directory / "new")

    assert (
        write_file_safely(output_directory, "notes.txt", b"theirs")
        == write_file_safely(output_directory, "notes.txt", b"theirs")
        == output_directory / "notes.2.txt"
    )
    assert (
        write_file_safely(output_directory, "notes.txt/inner", b"x")
        == output_directory / "notes.3.txt" / "inner"
    )
    assert (
        write_file_safely(output_directory, "linked/inner", b"x") == output_directory / "linked.2" / "inner"
    )
    assert write_file_safely(output_directory, "dangling", b"x") == output_directory / "dangling.2"
    assert (output_directory / "notes.txt").read_bytes() == b"mine"
    assert not list(outside_directory.iterdir())


def test_directory_upload_skips_hidden_files_and_symlinks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("app/main.py", "app/.env", "app/.venv/lib.py", "secret"):
        write_file_safely(tmp_path, name, b"\xef\xbb\xbfa\r\n\xff")
    (tmp_path / "app" / "link").symlink_to(tmp_path / "secret")

    (attachment,) = collect_attachments([tmp_path / "app"])
    assert (attachment.filename, attachment.content_base64) == ("app/main.py", b"\xef\xbb\xbfa\r\n\xff")
    assert [item.filename for item in collect_attachments([tmp_path / "app" / ".env"])] == ["app/.env"]
    with (tmp_path / "big").open("wb") as big:
        big.truncate(2**30)
    with pytest.raises(CoveyError, match=r"16 MiB .* big goes past"):
        collect_attachments([tmp_path / "big"])


def test_directory_upload_skips_what_git_ignores(tmp_path, monkeypatch):
    monkeypatch.chdir(repository := create_repository(tmp_path / "repository"))
    contents_by_name = {
        ".gitignore": b"\xef\xbb\xbf*.pem\r\nvenv/\r\n/app/secrets.yaml\r\nbuild/\r\n",
        "app/keys/.gitignore": b"!public.pem\n*.der\n",
    }
    names = [
        "main.py",
        "secrets.yaml",
        "local.txt",
        "deploy.pem",
        "venv/lib.py",
        "keys/public.pem",
        "keys/a.der",
    ]
    contents_by_name |= {f"app/{name}": b"x" for name in [*names, "build/report.html", "build/signing.pem"]}
    for name, content in contents_by_name.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_bytes(content)
    (repository / ".git" / "info").mkdir(exist_ok=True)
    (repository / ".git" / "info" / "exclude").write_text("local.txt\n")

    def list_names(path):
        return [attachment.filename for attachment in collect_attachments([repository / path])]

    assert list_names("app") == ["app/keys/public.pem", "app/main.py"]
    assert list_names("app/build") == ["app/build/report.html"]
    assert list_names("app/secrets.yaml") == ["app/secrets.yaml"]


@pytest.mark.parametrize(
    "ignore_files",
    [
        {".gitignore": "*\n!*/\n!*.py\n"},
        {".gitignore": "*.pem\n", "app/.gitignore": "!keys/\n!keys\n"},
        {".gitignore": "app/keys/**\n!app/keys/*.py\n/app/*.yaml\n"},
        {".gitignore": "**/keys/*\n!deep\nsecrets.yaml  \n", "app/keys/.gitignore": "!/*.py\n"},
        {".gitignore": "[^l]*.p[[:lower:]]m\n\\secrets.*\napp/**/a.py\nmain.py/\n"},
        {"../global-ignore": "*.pem\nSECRETS.*\n", ".git/info/exclude": "deep/\n"},
    ],
)
def test_directory_upload_sends_exactly_what_git_would_add(tmp_path, monkeypatch, ignore_files):
    monkeypatch.chdir(repository := create_repository(tmp_path / "repository"))
    for setting in (["core.excludesFile", str(tmp_path / "global-ignore")], ["core.ignoreCase", "true"]):
        subprocess.run(["git", "config", *setting], check=True)
    names = [
        "main.py",
        "secrets.yaml",
        "keys/load.py",
        "keys/deploy.pem",
        "keys/deep/a.py",
        "keys/deep/b.pem",
    ]
    for name, content in (dict.fromkeys((f"app/{name}" for name in names), "x") | ignore_files).items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        (repository / name).write_text(content)

    output = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard", "app"], text=True)
    expected_names = {name for name in output.split() if not name.endswith(".gitignore")}
    for argument in ("app", "."):
        sent_names = {attachment.filename for attachment in collect_attachments([Path(argument)])}
        assert {name for name in sent_names if name.startswith("app/")} == expected_names


def test_user_sees_what_is_sent_and_skipped_outside_a_repository(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [*(f"app/src/{number}.py" for number in range(30)), "app/main.py", "app/deploy.pem"]
    for name in [*names, "app/env/pyvenv.cfg", "app/node_modules/a.js", "rules"]:
        write_file_safely(tmp_path, name, b"*.pem\n")
    os.rename("rules", ".gitignore")

    assert describe_selection(select_files([Path("app")])).splitlines() == [
        "Attaching app/main.py, app/src/ (30 files)",
        "Skipping app/deploy.pem, app/env/, app/node_modules/",
    ]
