"""Synthetic sales files with known totals."""

import random
from decimal import Decimal
from pathlib import Path

GOAL = "Total each file in sales/, and report the net sales"
REGIONS = ("central", "coast", "east", "north", "south", "west")
REGION_WITH_REFUNDS = "north"


def write_sales_files(parent: Path) -> dict[str, Decimal]:
    """Fill `parent`/sales, and return each region's net total."""
    (parent / "sales").mkdir()
    rng, totals = random.Random(), {}
    for region in REGIONS:
        amounts = [Decimal(rng.randint(100, 99_999)).scaleb(-2) for _ in range(500)]
        if region == REGION_WITH_REFUNDS:
            amounts[::25] = [-amount for amount in amounts[::25]]
        rows = (f"{n},{a if a > 0 else f'({-a})'}\n" for n, a in enumerate(amounts, 1))
        (parent / "sales" / f"{region}.csv").write_text("order,amount\n" + "".join(rows))
        totals[region] = sum(amounts, Decimal())
    return totals
