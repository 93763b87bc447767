"""Runs the shell examples in docs/guides/modes."""

import os
import re
import shutil
import subprocess
from pathlib import Path

from covey.hub.db import tables
from tests.support.programs import skip_missing

MODE_DOCS_DIRECTORY = Path(__file__).parents[3] / "docs" / "guides" / "modes"


def test_each_documented_example_settles_its_run(start_sqlite_hub):
    for program in ("bash", "curl", "jq"):
        if not shutil.which(program):
            skip_missing(program)
    hub_server = start_sqlite_hub()
    pages = [
        MODE_DOCS_DIRECTORY / "README.md",
        *(page for page in sorted(MODE_DOCS_DIRECTORY.glob("*.md")) if page.name != "README.md"),
    ]
    blocks = [
        block for page in pages for block in re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.S)
    ]
    script = "\n".join([f"covey() {{ echo {hub_server.admin.token}; }}", *blocks])
    environment = {"PATH": os.environ["PATH"], "HUB": hub_server.url}
    process = subprocess.run(
        ["bash", "-e"], input=script, env=environment, capture_output=True, text=True, timeout=100
    )
    assert (process.returncode, process.stderr, '"error"' in process.stdout) == (0, "", False), process.stdout
    assert [run.status for run in hub_server.find_rows(tables.runs) if run.mode != "chat"] == ["settled"] * (
        len(blocks) - 1
    )
