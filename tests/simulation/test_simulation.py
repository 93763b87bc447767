"""A quick batch of seeds. `python -m tests.simulation 0 10000` runs a long one."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import msgspec
import pytest

from covey.node.agents.router import MessageRouter
from covey.node.replication.peer_manager import PeerManager
from covey.node.replication.sender import OpSender
from covey.node.reservations import index
from covey.node.state.replica import Replica
from covey.node.storage.database import Store
from covey.node.tasks import models
from covey.node.tasks.deletion import TaskDeleter
from covey.node.tasks.lease_manager import LeaseManager
from covey.node.tasks.reconciliation import OutcomeReconciler
from covey.protocol import validation
from covey.protocol.crdt import completion, task
from covey.protocol.crdt.completion import parse_completion
from covey.protocol.hlc import DAY_MS
from tests.simulation.oracle import InvariantViolation
from tests.simulation.scenario import simulate_seed


async def confirm_without_barrier(*_):
    return ""


def receive_without_id(router, peer_key, frame, receive=MessageRouter.receive_message):
    return receive(router, peer_key, msgspec.structs.replace(frame, id=msgspec.UNSET))


def lose_edits_of_done_tasks(edited_task, name, *rest, apply_record=models._apply_record):
    if (edited_task.status, name) != ("done", "detail"):
        apply_record(edited_task, name, *rest)


def get_role_of_any_completion(op):
    """Return one role for all completions, so that the newest dominates the others."""
    return ("completion",) if parse_completion(op) else ()


def prefer_newest_completion(candidate):
    return -candidate.stamp.w, -candidate.stamp.c, candidate.stamp.n, candidate.op.id


def accept_every_op(deleter, op, filter_op=TaskDeleter._filter_op):
    return filter_op(deleter, op) or True


INJECTED_BUGS = {
    "the newest completion erases the others": (
        task,
        "_get_role",
        get_role_of_any_completion,
        "results kept",
    ),
    "the newest completion stands": (
        completion,
        "_get_precedence",
        prefer_newest_completion,
        "earliest stands",
    ),
    "nothing is restated": (OutcomeReconciler, "_should_restate", lambda *_: False, "one result"),
    "a peer restores deleted text": (
        TaskDeleter,
        "_filter_op",
        accept_every_op,
        "convergence|deleted for good",
    ),
    "deleted bytes stay on disk": (TaskDeleter, "_erase_entries", lambda *_: None, "deleted for good"),
    "future ops are set aside": (validation, "MAX_COVEY_SKEW_MS", DAY_MS, "convergence"),
    "claims skip the barrier": (
        PeerManager,
        "run_barrier",
        confirm_without_barrier,
        "one |confirmed is final",
    ),
    "globs never overlap": (index, "patterns_overlap", str.__eq__, "one reservation|the loser is told"),
    "losers are not told": (
        LeaseManager,
        "_notify_lease_lost",
        lambda *_: None,
        "one holder|the loser is told",
    ),
    "any cursor is trusted": (Replica, "is_valid_cursor", lambda *_: True, "convergence"),
    "a lagging peer is forgotten": (OpSender, "_restart_catch_up", lambda *_: None, "convergence|one "),
    "writes are confirmed early": (
        Store,
        "write",
        Store.write_lazily,
        "nothing lost|results kept|deleted for good|mail once|one |the loser",
    ),
    "repeats are not noticed": (MessageRouter, "receive_message", receive_without_id, "mail once"),
    "completing loses an edit": (models, "_apply_record", lose_edits_of_done_tasks, "nothing lost"),
}


def test_every_invariant_holds_under_every_fault():
    counts = sum((simulate_seed(seed)[1] for seed in range(40)), Counter())
    faults = [
        "partition",
        "reset_link",
        "crash",
        "crash_before_commit",
        "fail_commit",
        "wipe",
        "restore",
        "jump_clock",
        "sleep",
        "join_late",
    ]
    assert all(
        counts[name]
        for name in [
            *faults,
            "confirmed",
            "unconfirmed",
            "notified",
            "writes",
            "messages",
            "deletions",
            "duplicates",
        ]
    ), counts


def test_seed_sends_same_bytes_in_any_process():
    def run_simulation(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-m", "tests.simulation", "40", "3"]
        return subprocess.run(
            command,
            cwd=Path(__file__).parents[2],
            env=environment,
            capture_output=True,
            check=True,
            timeout=100,
        ).stdout

    assert run_simulation("1") == run_simulation("2")


@pytest.mark.parametrize("bug", INJECTED_BUGS)
def test_injected_bug_is_detected(bug, monkeypatch):
    *change, invariant = INJECTED_BUGS[bug]
    monkeypatch.setattr(*change)
    with pytest.raises(InvariantViolation, match=f"^({invariant})"):
        list(map(simulate_seed, range(300)))
