"""The swarm demo's repository, and the scripted agent that plans, builds, reviews and summarises its goal.

The first version of the shipping part passes its own test but misses a criterion, which the review catches.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

Task = dict[str, Any]

GOAL = "Charge tax and shipping, and tidy up"
CHECK_ARGUMENTS = ("-B", "-m", "unittest", "-q")

_TEST_TEMPLATE = """\
import unittest

import {module}


class Test(unittest.TestCase):
    def test_value(self):
        self.assertEqual({module}.{call}, {expected!r})
"""
_SHOP = '''\
def compute_tax(subtotal):
    return 0


def compute_total(prices):
    """Return the amount to pay for `prices`."""
    subtotal = sum(prices)
    return subtotal + compute_tax(subtotal) + compute_shipping(subtotal)


def compute_shipping(subtotal):
    return 0
'''
INITIAL_FILES = {
    "shop.py": _SHOP,
    "fmt.py": "def format_total(total):\n    return f'Total: {total}'\n",
    "legacy.py": "OLD_TAX_RATE = 7\n",
    "test_shop.py": _TEST_TEMPLATE.format(module="shop", call="compute_tax(0)", expected=0),
}
_TAX, _SHIPPING, _CLEANUP = "Add 10% tax", "Charge 5 for shipping", "Rename fmt.py, and delete legacy.py"
PLAN = [
    {"title": _TAX, "body": "", "files": ["shop.py", "test_tax.py"]},
    {
        "title": _SHIPPING,
        "body": "",
        "files": ["shop.py", "test_shipping.py"],
        "criteria": ["An order of 100 ships free"],
    },
    {"title": _CLEANUP, "body": "", "files": ["fmt.py", "receipt.py", "legacy.py"]},
]


def build_part(task: Task) -> str:
    if task["title"] == _TAX:
        _set_function("compute_tax", "subtotal // 10")
        _write_test("tax", "shop", "compute_tax(200)", 20)
    elif task["title"] == _SHIPPING:
        _set_function(
            "compute_shipping", "0 if subtotal >= 100 else 5" if "100" in task["last_error"] else "5"
        )
        _write_test("shipping", "shop", "compute_shipping(40)", 5)
    elif Path("fmt.py").exists():
        Path("fmt.py").rename("receipt.py")
        Path("legacy.py").unlink()
        _write_test("receipt", "receipt", "format_total(3)", "Total: 3")
    subject = "Ship large orders for free" if "100" in task["last_error"] else task["title"]
    return f"{subject}\nCOVEY_OUTCOME: done"


def review_part(task: Task) -> object:
    (change,) = task["changes"]
    if "+    return 5\n" in f"{change['diff']}\n":
        return {"score": 20, "feedback": "An order of 100 or more must ship for free."}
    return {"score": 100, "feedback": "It does what was asked."}


def _set_function(name: str, expression: str) -> None:
    lines = Path("shop.py").read_text().splitlines()
    lines[lines.index(f"def {name}(subtotal):") + 1] = f"    return {expression}"
    Path("shop.py").write_text("\n".join([*lines, ""]), newline="\n")


def _write_test(name: str, module: str, call: str, expected: object) -> None:
    Path(f"test_{name}.py").write_text(_TEST_TEMPLATE.format(module=module, call=call, expected=expected))


def main(seconds_per_part: float = 0) -> None:
    task = json.loads(Path(os.environ["COVEY_TASK_FILE"]).read_bytes())
    match task["role"]:
        case "planner":
            print(json.dumps({"subtasks": PLAN}))
        case "builder":
            time.sleep(seconds_per_part)
            print(build_part(task))
        case "reviewer":
            print(json.dumps(review_part(task)))
        case _:
            print("Orders now include 10% tax, and 5 for shipping under 100. fmt.py is now receipt.py.")


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
