"""A replica holds one cell for each key: the ops that no other op dominates, and their join."""

from collections.abc import Iterable

from covey.protocol.crdt.lease import ClaimCell
from covey.protocol.crdt.register import ValueCell
from covey.protocol.crdt.task import TaskCell
from covey.protocol.ops import CLAIM_PREFIX, TASK_PREFIX, Op

Cell = ValueCell | ClaimCell | TaskCell


def build_cell(key: str, ops: Iterable[Op] = ()) -> Cell:
    """Return a cell of the type that `key` requires, with `ops` merged into it."""
    cell: Cell
    if key.startswith(CLAIM_PREFIX):
        cell = ClaimCell()
    elif key.startswith(TASK_PREFIX):
        cell = TaskCell()
    else:
        cell = ValueCell()
    for op in ops:
        cell.merge_op(op)
    return cell


def restore_cell(key: str, retained_ops: list[Op]) -> Cell:
    """Rebuild a cell from its `retained_ops`. None dominates another, so they are not compared."""
    cell = build_cell(key)
    cell.restore_ops(retained_ops)
    return cell
