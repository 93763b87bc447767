import json
import shutil
import signal
import subprocess

import pytest

from covey.sealed.identity import ensure_sealed_directory
from covey.sealed.sandbox import Limits, Sandbox
from tests.sealed.fakes import CSV_STATS_TOOL, UPPERCASE_TOOL

SLOW_AFTER_FIRST_TOOL = """\ufefffunction run(input) {\r
  for (const start = Date.now(); input !== "0" && Date.now() < start + 300; );\r
  if (input === "5") throw new Error("\\u001b[2J five");\r
  return Number(input) * 2;\r
}"""


def test_interrupted_run_resumes_and_is_charged_once(start_command, owner, tmp_path):
    (tmp_path / "tool.js").write_bytes(SLOW_AFTER_FIRST_TOOL.encode())
    names = [f"é {number}.txt" for number in range(6)]
    for number, name in enumerate(names):
        (tmp_path / name).write_text(str(number))
    first = start_command("run", "tool.js", *names)
    assert json.loads(first.stdout.readline()) == {"file": names[0], "result": 0}
    first.send_signal(signal.SIGINT)
    stderr = first.communicate(timeout=30)[1]
    job = stderr.split()[-1]
    assert (first.returncode, f"covey sealed resume {job}" in stderr) == (130, True)
    assert job in start_command("jobs").communicate(timeout=30)[0]

    resumed = start_command("resume", job)
    stdout, summary = resumed.communicate(timeout=60)
    lines = [json.loads(line) for line in stdout.splitlines()]
    assert [line["file"] for line in lines] == names
    assert [line.get("result") for line in lines] == [0, 2, 4, 6, 8, None]
    assert (lines[5]["error"][:16], "\x1b" in stdout) == ("Error: \x1b[2J five", False)
    assert (resumed.returncode, summary.splitlines()[-1]) == (1, "5 succeeded, 1 failed.")
    assert owner.get_balance() == 994
    assert "no unfinished job" in start_command("resume", job).communicate(timeout=30)[1]


def test_covey_work_triggers_sealed_job_without_running_its_command(
    hub_server, owner, machine, engine_cache, tmp_path
):
    laptop = machine()
    laptop.run_command("hub", "join", hub_server.url, "--token", owner.token, "--work")
    shutil.copytree(engine_cache, ensure_sealed_directory(laptop.state_directory), dirs_exist_ok=True)
    (tmp_path / "tool.js").write_text(UPPERCASE_TOOL)
    with laptop.spawn_command("work", "--", "touch", "ran", stderr=subprocess.STDOUT) as worker:
        try:
            assert any(b"waiting" in line for line in worker.stdout)
            assert (
                json.loads(
                    laptop.run_command("sealed", "run", "tool.js", "tool.js", "--patience", "60").stdout
                )["result"]
                == UPPERCASE_TOOL.upper()
            )
            (job,) = owner.get("/task/my-swarm")["tasks"]
            run = owner.get(f"/task/{job['task_id']}/run")
            while run["status"] == "running":
                run = owner.get(f"/task/{job['task_id']}/run", after=run["last_seq"], wait_ms=20_000)
        finally:
            worker.terminate()
    assert (owner.get_balance(), (tmp_path / "ran").exists()) == (999.7, False)


@pytest.mark.anyio
async def test_csv_template_handles_bom_crlf_and_blank_lines(engine_cache):
    clean = 'name,"price, net"\n"a ""b""\nc",1.5\nd,-4\ne,\n'
    columns = [
        {"name": "name", "numbers": 0, "texts": 3},
        {"name": "price, net", "numbers": 2, "texts": 0, "sum": -2.5, "mean": -1.25, "min": -4, "max": 1.5},
    ]
    async with Sandbox(engine_cache, Limits()) as sandbox:
        for csv_text in (clean, clean.rstrip(), f"\ufeff{clean}".replace("\n", "\r\n"), f"\n{clean},\n\n"):
            report = await sandbox.run_tool(CSV_STATS_TOOL.encode(), csv_text.encode())
            assert json.loads(report.result) == {"rows": 3, "columns": columns}
        for csv_text, expected_error in [
            ("a;b\n1;2", "not separated by commas"),
            (f"Prices\n{clean}", "Record 1 has 2"),
        ]:
            assert (
                expected_error in (await sandbox.run_tool(CSV_STATS_TOOL.encode(), csv_text.encode())).error
            )
