"""The test vectors that docs/internals/protocol.md provides for Covey's extensions."""

import itertools
import json

import msgspec
import pytest

from covey.protocol.canonical_json import encode_canonical, parse_json
from covey.protocol.crdt.cell import build_cell
from covey.protocol.frames import decode_frame
from covey.protocol.globs import patterns_overlap
from covey.protocol.identity import Identity, verify_signature
from covey.protocol.ops import Op
from covey.protocol.signatures import verify_op, vouch_for_op
from covey.protocol.validation import MalformedError
from tests.support.vectors import DATA_DIRECTORY

VECTORS = json.loads((DATA_DIRECTORY / "covey1.json").read_bytes())


def parametrize_cases(section):
    return pytest.mark.parametrize("case", VECTORS[section], ids=lambda case: case.get("name"))


@parametrize_cases("ops")
def test_ops(case):
    op = msgspec.convert(case["op"], Op)
    assert (op.id, verify_op(op)) == (case["id"], case["verdict"])
    if "agent" in case:
        assert str(op.actor) == case["agent"]
    if "seed" in case:
        assert verify_signature(op.vouch.by, case["vouched_text"].encode(), op.vouch.sig)
        assert vouch_for_op(Identity(bytes.fromhex(case["seed"])), op, op.vouch.peer) == op


@parametrize_cases("merge")
def test_merge(case):
    ops = msgspec.convert(case["ops"], list[Op])
    assert all(verify_op(op) in ("valid", "vouched") for op in ops)
    for order in itertools.permutations(ops):
        cell = build_cell(ops[0].key, order)
        assert sorted(map(ops.index, cell.ops)) == case["retained"]
        if "value" in case:
            assert parse_json(cell.text) == case["value"]
        else:
            entry, result = cell.entry, cell.completions[0].result
            assert {"status": entry.status, "attempts": entry.attempts, "result": result} == case["task"]


@parametrize_cases("frames")
def test_frames(case):
    fields = parse_json(case["line"])
    if case["valid"]:
        assert encode_canonical(decode_frame(fields)) == encode_canonical(fields)
    else:
        with pytest.raises(MalformedError):
            decode_frame(fields)


@parametrize_cases("patterns")
def test_patterns(case):
    assert patterns_overlap(case["one"], case["other"]) == case["overlap"]


@pytest.mark.anyio
@parametrize_cases("chunked_results")
async def test_chunked_results(case, cluster):
    node, result = cluster.add_member("a").node, case["repeats"] * case["times"]
    for key, chunk in case["records"].items():
        node.state.replica.put_record(key, chunk)
    assert node.tasks.results.load_result(case["manifest"]) == result
    assert node.tasks.results.store_result(result, "") == case["manifest"]
