"""One goal, through `covey work` and `covey swarm`, that meets every interruption; and its prompts."""

import json
import sys

import pytest

from tests.hub_connector.test_kept_files import write_files

AGENT = """
import json, os, sys
from pathlib import Path

task = json.loads(Path(os.environ["COVEY_TASK_FILE"]).read_text())
key = task["task_id"].partition("-")[2]
run_count = len(list(Path("prompts").glob(f"*-{key}")))
Path("prompts", f"{len(os.listdir('prompts')):02}-{key}").write_text(sys.stdin.read())
if key == "plan":
    route = {"title": "Route", "body": "Plan the days in Lisbon."}
    print(json.dumps({"subtasks": [route, {"title": "Budget", "body": "Price it.", "depends_on": [1]}]}))
elif key == "part-02" and run_count < 3:
    with Path(task["folder"], "draft.md").open("a") as draft:
        draft.write(str(run_count))
    outputs = ["", "Which currency?\\nCOVEY_OUTCOME: needs_input", "No prices\\nCOVEY_OUTCOME: failed"]
    print(outputs[run_count])
    sys.exit(0 if run_count else 75)
elif task["role"] == "builder":
    Path(task["folder"], f"{key}.md").write_text(f"Version {run_count}")
    print(f"Wrote {key}.md")
elif task["role"] == "reviewer":
    ids = [each["task_id"] for each in task["dependencies"]]
    scores = [0 if key == "triage" and each.endswith("02") else 90 for each in ids]
    rows = [{"task_id": each, "score": score, "feedback": "Noted"} for each, score in zip(ids, scores)]
    print(json.dumps({"scores": rows}))
else:
    print("The trip")
"""


@pytest.mark.anyio
async def test_goal_survives_a_usage_limit_a_question_a_failure_and_being_sent_back(
    hub_host, owner_client, tmp_path
):
    await owner_client.call("PUT /task/swarm-policy", {"maxFailoverRetries": 0}, dict)
    write_files(tmp_path, {"agent.py": AGENT} | {f"notes/{number}.txt": "x" for number in range(40)})
    (tmp_path / "prompts").mkdir()
    work_arguments = ["work", "--retry-delay", "0", "--", sys.executable, "agent.py"]

    def run_swarm(*arguments, stdin=""):
        return hub_host.run_command(
            "swarm", *arguments, "--out", "out", stdin=stdin, cwd=tmp_path, check=False
        )

    with hub_host.spawn_command(*work_arguments, cwd=tmp_path) as worker:
        try:
            goal_arguments = ["Plan a trip\nFor two people.", "--mode", "pdri", "--file", "notes", "--json"]
            asked = run_swarm(*goal_arguments, stdin="e\n1\nPorto, not Lisbon\n\ny\n")
            goal_id = json.loads(asked.stdout)["run"]["task_id"]
            assert (asked.returncode, "asks:\n    Which currency?" in asked.stderr) == (3, True), asked.stderr
            failed = run_swarm("--resume", goal_id, stdin="Euros\n")
            assert (failed.returncode, f"covey swarm --retry {goal_id}" in failed.stderr) == (1, True)
            assert "No prices" in failed.stderr
            accepted = run_swarm("--retry", goal_id, stdin="s\nThe budget part is wrong\ny\n")
            assert accepted.returncode == 0, accepted.stderr
        finally:
            worker.terminate()
            await owner_client.call("PUT /task/swarm-policy", {"maxFailoverRetries": None}, dict)

    # The usage limit and the question paused the step in its directory. Only the failure left it behind.
    assert [path.read_text() for path in tmp_path.glob(".covey-task-*/files/draft.md")] == ["012"]
    assert (tmp_path / "out/part-02.md").read_text() == "Version 4"
    prompts = [(path.name[3:], path.read_text()) for path in sorted((tmp_path / "prompts").iterdir())]
    assert [key for key, _ in prompts] == [
        *("plan", "part-01", "part-02", "part-02", "part-02", "part-02", "review-1", "merge"),
        *("triage", "part-02", "review-2", "merge"),
    ]
    for index, (_, prompt) in enumerate(prompts):
        assert prompt.split("\n\n")[1].startswith("Work in the directory")
        assert (prompt.count("Plan a trip"), "notes/7.txt" in prompt, "`inputs`" in prompt) == (
            1,
            False,
            False,
        )
        instructions = prompt.partition("## The owner's instructions")[2].partition("\n## ")[0]
        expected = [index >= first_index for first_index in (1, 4, 8)]
        assert [text in instructions for text in ("Porto, not", "Euros", "budget part is wrong")] == expected
    plan, rework, merge = prompts[0][1], prompts[9][1], prompts[11][1]
    assert "from 1 to 6" in plan
    assert "Continue from that" in prompts[4][1]
    assert f"### Result: {goal_id}-part-02" not in rework
    assert "The result that was sent back" in rework
    assert f'### Result: {goal_id}-part-02 "Budget"' in merge
    assert "scored 90 of 100" in merge
