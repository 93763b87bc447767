"""A scripted agent for `covey work` that plans, builds, reviews or merges the totals of sales files.

Its first attempt at a file counts a refund, which is written in brackets, as a sale. The review rejects that.
"""

import csv
import json
import os
import sys
import time
from decimal import Decimal
from pathlib import Path
from typing import Any

Task = dict[str, Any]


def sum_amounts(path: Path, *, subtract_refunds: bool) -> Decimal:
    amounts = [row["amount"] for row in csv.DictReader(path.read_text().splitlines())]
    return sum(
        (Decimal(a.strip("()")) * (-1 if subtract_refunds and "(" in a else 1) for a in amounts), Decimal()
    )


def plan_subtasks(task: Task, directory: Path) -> object:
    names = [name for name in task["attachments"] if name.startswith("sales/")]
    return {
        "subtasks": [{"title": f"Total {name}", "body": f"Add up the amounts in {name}."} for name in names]
    }


def build_total(task: Task, directory: Path) -> object:
    name = task["title"].removeprefix("Total ")
    amount = sum_amounts(directory / name, subtract_refunds="refund" in task["last_error"])
    (directory / "totals").mkdir(exist_ok=True)
    (directory / "totals" / f"{Path(name).stem}.txt").write_text(f"{amount}\n")
    return f"{name} {amount}"


def review_totals(task: Task, directory: Path) -> object:
    scores = []
    for dependency in task["dependencies"]:
        name, amount = dependency["result"].split()
        is_correct = Decimal(amount) == sum_amounts(directory / name, subtract_refunds=True)
        feedback = "It adds up." if is_correct else "An amount in brackets is a refund: subtract it."
        scores.append(
            {"task_id": dependency["task_id"], "score": 100 if is_correct else 20, "feedback": feedback}
        )
    return {"scores": scores}


def merge_totals(task: Task, directory: Path) -> object:
    rows = sorted(dependency["result"].split() for dependency in task["dependencies"])
    (directory / "report.csv").write_text("".join(f"{name},{amount}\n" for name, amount in rows))
    return {"answer": f"Net sales: {sum(Decimal(amount) for _, amount in rows)}"}


ROLE_HANDLERS = {
    "planner": plan_subtasks,
    "builder": build_total,
    "reviewer": review_totals,
    "aggregator": merge_totals,
}


def main(seconds_per_subtask: float = 0) -> None:
    task = json.loads(Path(os.environ["COVEY_TASK_FILE"]).read_bytes())
    time.sleep(seconds_per_subtask * (task["role"] == "builder"))
    result = ROLE_HANDLERS[task["role"]](task, Path(task["folder"]))
    # Wrap the JSON in prose and a code fence, as a model would.
    print(f"Here it is:\n```json\n{json.dumps(result)}\n```" if task["result_schema"] else result)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
