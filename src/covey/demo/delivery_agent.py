"""The delivery demo's repository, its plan, and the scripted agent that `covey work` runs on each task."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any

PLAN = """\
id,title,after
tax,Add 10% tax,
shipping,Add 5 for shipping,
discount,Add a discount function,
receipt,Print a receipt,"tax,shipping,discount"
"""

_TEST_TEMPLATE = """\
import unittest

import {module}


class Test(unittest.TestCase):
    def test_{name}(self):
        self.{assertion}
"""

INITIAL_FILES = {
    "prices.py": "def compute_total(prices):\n    total = sum(prices)\n    return total\n",
    "test_prices.py": _TEST_TEMPLATE.format(
        module="prices", name="total", assertion="assertGreaterEqual(prices.compute_total([40, 60]), 100)"
    ),
}

_PARALLEL_TASK_IDS = ("tax", "shipping")
_START_TIMEOUT_SECONDS = 30


def run_task(task: dict[str, Any]) -> str:
    """Do `task` in the current directory, and return the agent's answer."""
    task_id, prices = task["task_id"], Path("prices.py")
    if task["conflicts"]:
        both_sides = "    total += total // 10\n    total += 5\n"
        prices.write_text(re.sub(r"<{7}.*>{7}[^\n]*\n", both_sides, prices.read_text(), flags=re.DOTALL))
        return "Add tax before shipping"
    if task_id in _PARALLEL_TASK_IDS:
        _wait_for_parallel_tasks(task_id)
        line = "total += total // 10" if task_id == "tax" else "total += 5"
        prices.write_text(prices.read_text().replace("    return", f"    {line}\n    return"))
    elif task_id == "discount":
        # The first version is wrong, and the agent claims success all the same.
        operator = "-" if task["feedback"] else "+"
        Path("discount.py").write_text(
            f"def apply_discount(total, percent):\n    return total {operator} total * percent // 100\n"
        )
        _write_test("discount", "assertEqual(discount.apply_discount(200, 10), 180)")
    else:
        Path("receipt.py").write_text(
            "from discount import apply_discount\nfrom prices import compute_total\n\n\n"
            "def format_receipt(prices):\n    return f'Total: {apply_discount(compute_total(prices), 20)}'\n"
        )
        _write_test("receipt", "assertEqual(receipt.format_receipt([40, 60]), 'Total: 92')")
    return f"{task['title']}\n\nAll tests pass."


def _write_test(module: str, assertion: str) -> None:
    Path(f"test_{module}.py").write_text(
        _TEST_TEMPLATE.format(module=module, name=module, assertion=assertion)
    )


def _wait_for_parallel_tasks(task_id: str) -> None:
    """Make sure that both tasks start from the same commit, so that they conflict on any machine."""
    directory, deadline = (
        Path(os.environ["COVEY_TASK_FILE"]).parent,
        time.monotonic() + _START_TIMEOUT_SECONDS,
    )
    (directory / task_id).touch()
    while not all((directory / name).exists() for name in _PARALLEL_TASK_IDS) and time.monotonic() < deadline:
        time.sleep(0.02)


if __name__ == "__main__":
    print(run_task(json.loads(Path(os.environ["COVEY_TASK_FILE"]).read_bytes())))
    print("COVEY_OUTCOME: done")
