"""Prints the answer of the fake agents that the docs run under `covey work`."""

import json
import os
from pathlib import Path

task = json.loads(Path(os.environ["COVEY_TASK_FILE"]).read_bytes())
dependencies = task["dependencies"]
match task["role"]:
    case "planner":
        parts = [{"title": name, "body": "Summarise it."} for name in task["attachments"] or ["A", "B"]]
        print(json.dumps({"subtasks": parts}))
    case "builder" if not task["attachments"]:
        print(task["title"])
    case "builder":
        report = Path(task["folder"], task["title"])
        report.with_suffix(".summary").write_text(report.read_text().upper())
        print(report.read_text().upper())
    case "reviewer":
        scores = [{"task_id": part["task_id"], "score": 100, "feedback": "Good."} for part in dependencies]
        print(json.dumps({"scores": scores}))
    case "aggregator":
        print(json.dumps({"answer": " and ".join(sorted(part["result"] for part in dependencies))}))
    case _:
        print(" after ".join([f"Did {task['title']}", *(part["result"] for part in dependencies)]))
print("COVEY_OUTCOME: done")
