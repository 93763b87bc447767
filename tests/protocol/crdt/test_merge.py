"""Merging is a join: any order, grouping or repetition of the same ops gives the same cell."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import UNSET

from covey.protocol.canonical_json import encode_canonical, parse_json_as
from covey.protocol.crdt.add_wins_set import create_tag
from covey.protocol.crdt.cell import build_cell, restore_cell
from covey.protocol.crdt.lease import ClaimCell
from covey.protocol.crdt.task import TaskCell
from covey.protocol.hlc import HlcTimestamp
from covey.protocol.ops import ClaimEntry, Op, SetEntry, TaskEntry, ValueEntry, Vouch, encode_unsigned_entry

A, B = "a" * 16, "b" * 16
VOUCH = Vouch("c" * 64, "d" * 64, "s" * 88)
STAMPS = [HlcTimestamp(w, 0, node) for w in (1, 2, 3) for node in (A, B)]
TAGS = [*(create_tag(stamp, 0) for stamp in STAMPS[::2]), "foreign"]
VALUES = [1, "x", "\ue000", "\U0001f600", None]


def generate_op(key, rng):
    """Return a random op for `key`, drawn from so few values that ties and overlaps are common."""

    def choose_or_unset(*options):
        return rng.choice([UNSET, *options])

    stamp = rng.choice(STAMPS)
    if key == "@claim/t":
        gen, ttl = rng.randrange(2), rng.choice([2000, 10000])
        entry = ClaimEntry(
            hlc=stamp, gen=gen, ttl=ttl, released=choose_or_unset(True), note=choose_or_unset("n")
        )
    elif key == "@task/t":
        entry = TaskEntry(
            hlc=stamp,
            status=rng.choice(["open", "open", "cancelled", "failed", "done", "done"]),
            attempts=rng.randrange(2),
            title=rng.choice("tu"),
            priority=5,
            created_by=A,
            created_at=1,
            needs=choose_or_unset(UNSET, [], list("abcde"), list("efghi")),
            result=choose_or_unset(1, 2),
            last_error=choose_or_unset(UNSET, f"Completed first by {A} at {rng.randint(1, 2)}.0"),
        )
    elif rng.random() < 0.3:
        entry = ValueEntry(
            hlc=stamp, value=choose_or_unset(*VALUES), deleted=choose_or_unset(UNSET, True, False)
        )
    else:
        adds = {tag: rng.choice(VALUES[1:4]) for tag in rng.sample(TAGS, rng.randrange(3))}
        removes = rng.sample(TAGS, rng.choice([0, 0, 1, 2]))
        entry = SetEntry(hlc=stamp, adds=adds, removes=removes, floor=choose_or_unset(*[UNSET] * 12, *STAMPS))
    return Op(key, entry, vouch=VOUCH) if rng.random() < 0.3 else make_signed_op(key, entry)


def make_signed_op(key, entry):
    return Op(key, msgspec.structs.replace(entry, by=entry.hlc.n * 4, sig="s" * 88))


def get_observable_state(cell):
    """Return everything that the node reads from `cell`."""
    if isinstance(cell, ClaimCell):
        return cell.newest
    if isinstance(cell, TaskCell):
        creation = cell.creation and (cell.creation.entry.hlc, cell.creation.entry.title, cell.creation.actor)
        completions = [(each.stamp, each.result, each.actor) for each in cell.completions]
        cancellations = {op.entry.hlc for op in cell.cancellations}
        return cell.entry and encode_unsigned_entry(cell.entry), creation, completions, cancellations
    members = cell.members
    return (
        cell.text,
        cell.newest and cell.newest.entry.hlc,
        members and (members.elements, members.removed_tags, members.floor),
    )


def with_random_histories(test):
    """Run `test` on many op histories for each Hypothesis seed, which is much faster than drawing each op."""

    @pytest.mark.parametrize("key", ["plain", "@claim/t", "@task/t"])
    @settings(max_examples=15)
    @given(rng=st.randoms(use_true_random=True))
    def run_histories(key, rng):
        for _ in range(25):
            test(key, [generate_op(key, rng) for _ in range(rng.randint(2, 8))], rng)

    return run_histories


@with_random_histories
def test_merge_is_commutative(key, ops, rng):
    assert get_observable_state(build_cell(key, ops)) == get_observable_state(
        build_cell(key, rng.sample(ops, len(ops)))
    )


@with_random_histories
def test_merge_is_associative(key, ops, rng):
    split_index = rng.randrange(len(ops))
    relayed = [*build_cell(key, ops[split_index:]).ops, *build_cell(key, ops[:split_index]).ops]
    assert get_observable_state(build_cell(key, relayed)) == get_observable_state(build_cell(key, ops))


@with_random_histories
def test_merge_is_idempotent(key, ops, rng):
    cell = build_cell(key, ops)
    before = get_observable_state(build_cell(key, ops))
    assert [op for op in rng.sample(ops, len(ops)) if cell.merge_op(op).is_retained] == []
    assert get_observable_state(cell) == before


@with_random_histories
def test_cell_is_rebuilt_from_retained_ops(key, ops, rng):
    cell, stored = build_cell(key), {}
    for op in ops:
        merge_result = cell.merge_op(op)
        if merge_result.is_retained:
            assert op.id not in stored
            stored[op.id] = encode_canonical(op)
        for dropped in merge_result.dropped_ops:
            del stored[dropped.id]
        rows = [parse_json_as(body, Op) for body in rng.sample(list(stored.values()), len(stored))]
        assert stored.keys() == {retained_op.id for retained_op in cell.ops}
        assert (
            get_observable_state(restore_cell(key, rows))
            == get_observable_state(build_cell(key, rows))
            == get_observable_state(cell)
        )


@with_random_histories
def test_vouched_op_never_supersedes_signed_op(key, ops, rng):
    cell = build_cell(key)
    for op in ops:
        dropped = cell.merge_op(op).dropped_ops
        assert op.is_first_party or not any(old.is_first_party for old in dropped)


def make_task_entry(stamp, **fields):
    defaults = {
        "status": "open",
        "attempts": 0,
        "title": "t",
        "priority": 5,
        "created_by": A,
        "created_at": 1,
    }
    return TaskEntry(hlc=stamp, **defaults | fields)


def test_later_vouched_op_cannot_change_signed_title_or_result():
    cell = build_cell(
        "@task/t",
        [
            make_signed_op("@task/t", make_task_entry(HlcTimestamp(1, 0, A), title="real")),
            make_signed_op("@task/t", make_task_entry(HlcTimestamp(2, 0, B), status="done", result="real")),
            Op("@task/t", make_task_entry(HlcTimestamp(3, 0, A), title="fake"), vouch=VOUCH),
            Op("@task/t", make_task_entry(HlcTimestamp(4, 0, B), status="done", result="fake"), vouch=VOUCH),
        ],
    )
    assert (cell.creation.entry.title, cell.completions[0].result) == ("real", "real")


def test_later_failure_preserves_result():
    done = make_signed_op("@task/t", make_task_entry(HlcTimestamp(2, 0, A), status="done", result=7))
    cell = build_cell(
        "@task/t", [done, make_signed_op("@task/t", make_task_entry(HlcTimestamp(3, 0, B), attempts=1))]
    )
    assert (cell.entry.status, cell.entry.attempts, cell.completions[0].op) == ("done", 1, done)
