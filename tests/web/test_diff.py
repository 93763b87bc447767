"""Parses and renders what real git prints."""

import html
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from covey.web import diff_parser
from covey.web.diff_parser import parse_diff
from covey.web.diff_view import build_diff_response
from covey.web.highlighting import render_lines
from tests.support.repositories import commit_files, create_repository, run_git

pytestmark = pytest.mark.posix
ODD_NAMES = ["a b/ b/c d", 'quote"\\.txt', "tab\tand\nnewline", "naïve 日本.md", "<img src=x>", "trailing "]


def create_diff(directory, old_files, new_files, change=lambda repository: None):
    repository = create_repository(directory / "repository", old_files)
    change(repository)
    commit_files(repository, new_files)
    command = ["git", "-C", repository, "diff-tree", "--patch", "--find-renames", "HEAD^", "HEAD"]
    return subprocess.run(command, check=True, capture_output=True).stdout.decode(errors="replace")


def strip_tags(markup):
    return html.unescape(re.sub("<[^>]*>", "", markup))


def test_every_kind_of_change_and_name(tmp_path):
    def change(repository):
        run_git(repository, "mv", "old name", "né w")
        (repository / "gone").unlink()
        (repository / "script").chmod(0o755)
        (repository / "image").write_bytes(b"\0\1")
        (repository / "link").symlink_to("script")
        Path(os.fsdecode(os.fsencode(repository) + b"/latin-\xe9")).write_bytes(b"caf\xe9\n")

    old_files = {"old name": "same\n" * 9, "gone": "bye\n", "script": "true\n", "patch": "-- a/x\nkeep\n"}
    new_files = {name: f"{index}\n" for index, name in enumerate(ODD_NAMES)} | {"empty é": ""}
    new_files["patch"] = "++ b/y\nkeep\ndiff --git a/z b/z\n@@ -1 +1 @@\f\u2028<script>"
    text = create_diff(tmp_path, old_files, new_files, change)

    files = {file.path: file for file in parse_diff(text).files}
    assert files.keys() == {*new_files, "né w", "gone", "script", "image", "link", "latin-\ufffd"}
    assert (files["né w"].status, files["né w"].old_path) == ("renamed", "old name")
    assert (files["gone"].status, files["gone"].removed_count) == ("deleted", 1)
    assert (files["patch"].added_count, files["patch"].removed_count) == (3, 1)
    page = build_diff_response(text).body.decode()
    for expected in ("Binary file", "Empty file", "Symbolic link", "Mode 644 → 755", "No newline at end"):
        assert expected in page
    assert '<i data-old="2" data-new="2"></i><code>keep</code>' in page
    assert 'data-note="U+2028"' in page
    assert "<img" not in page
    assert "<script" not in page


def test_highlighting_keeps_the_text_and_marks_what_changed(tmp_path):
    source = Path(diff_parser.__file__).read_text("utf-8") * 3
    old_files = {"edit.py": "limit = compute(1)\n", "dos.txt": "a\r\nb", "mixed.txt": "a\n"}
    new_files = {"edit.py": "limit = compute(20)\n", "dos.txt": "c\r\nb", "mixed.txt": "a\r\n"}
    text = create_diff(tmp_path, old_files, new_files | {"new.py": source, "wide.js": "x" * 6000 + "\n"})

    dos, edit, mixed, _, wide = (render_lines(file) for file in parse_diff(text).files)
    assert edit[1] == 'limit = compute(<mark><span class="n">20</span></mark>)'
    assert "U+000D" in mixed[1]
    assert "U+000D" not in "".join(dos)
    assert "1,001 more characters" in wide[0]
    lines = json.loads(build_diff_response(text, "3").body)
    assert list(map(strip_tags, lines)) == source.removesuffix("\n").split("\n")
    assert '<span class="k">return</span>' in lines[-1]
    assert 'data-plain-from="300"' in build_diff_response(text).body.decode()
    assert build_diff_response(text, "-1").status_code == 404


def test_file_over_the_limit_is_omitted_and_the_others_are_shown(tmp_path):
    text = create_diff(tmp_path, {"a": ""}, {"a": "x\n" * (diff_parser.MAX_LINE_COUNT + 1), "b": "shown\n"})
    page = build_diff_response(text).body.decode()
    assert all(expected in page for expected in ("too large", "+50,001", "<code>shown</code>"))
