"""Expected values recorded from P2PA 0.9. COVEY_VECTORS names another file of the same layout."""

import itertools
import json
import random

import msgspec
import pytest

from covey.errors import CoveyError
from covey.protocol import digests
from covey.protocol.canonical_json import encode_canonical, parse_json
from covey.protocol.connection import ProtocolSupport, negotiate_protocol
from covey.protocol.crdt import lease
from covey.protocol.crdt.cell import build_cell
from covey.protocol.crdt.task import make_task_id
from covey.protocol.frames import decode_frame
from covey.protocol.identity import Identity, get_fingerprint
from covey.protocol.invites import Invite, decode_invite, encode_invite
from covey.protocol.labels import sanitize_label
from covey.protocol.ops import Op, encode_unsigned_entry
from covey.protocol.signatures import get_signing_payload, sign_op, verify_op
from covey.protocol.validation import MalformedError, get_earliest_accept_time, validate_bounds
from tests.support.vectors import VECTORS


def parametrize_cases(section):
    return pytest.mark.parametrize("case", section, ids=[case.get("name") for case in section])


def decode_op(fields):
    try:
        return decode_frame(parse_json(json.dumps({"type": "update", "v": 4, "ops": [fields]}))).ops[0]
    except MalformedError:
        return None


def merge_raw_op(cells, fields, now):
    op = decode_op(fields)
    if op is None:
        return "schema"
    try:
        validate_bounds(op.entry)
    except MalformedError:
        return "rejected"
    if now < get_earliest_accept_time(op.entry) or verify_op(op) == "invalid":
        return "rejected"
    return cells.setdefault(op.key, build_cell(op.key)).merge_op(op).status


def replay_ops(ops, now):
    cells = {}
    statuses = [merge_raw_op(cells, fields, now) for fields in ops]
    cells = dict(sorted(cells.items()))
    leases = {key: cell.entry for key, cell in cells.items() if key.startswith("@claim/")}
    tasks = {key: cell.entry for key, cell in cells.items() if key.startswith("@task/")}
    values = {key: cell.text for key, cell in cells.items() if key not in leases | tasks and cell.text}
    return statuses, {
        "document": {key: parse_json(text) for key, text in values.items()},
        "state_digest": digests.compute_state_digest(values.items()),
        "claims_digest": digests.compute_claims_digest(leases.items()),
        "tasks_digest": digests.compute_tasks_digest(
            (key, digests.compute_task_digest(task)) for key, task in tasks.items()
        ),
        "holders": {k[7:]: c.hlc.n if lease.is_held(c, now) else None for k, c in leases.items()},
        "tasks": {key[6:]: parse_json(encode_unsigned_entry(task)) for key, task in tasks.items()},
        "signed_keys": [key for key, cell in cells.items() if cell.entry.sig],
    }


@parametrize_cases(VECTORS["canonical_json"])
def test_canonical_json(case):
    assert encode_canonical(parse_json(case["input"])).decode() == case["output"]
    assert encode_canonical(parse_json(f"[{case['input']}]")).decode() == f"[{case['output']}]"


@parametrize_cases(VECTORS["identities"])
def test_identities(case):
    identity = Identity(bytes.fromhex(case["seed"]))
    assert identity.public_key == case["public_key"]
    assert identity.node_id == case["node_id"]
    assert get_fingerprint(identity.public_key) == case["fingerprint"]


@parametrize_cases(VECTORS["signed_ops"])
def test_signatures(case):
    op = decode_op(case["op"])
    assert (verify_op(op) if op else "schema") == case["verdict"]
    if "seed" in case:
        unsigned_op = Op(op.key, msgspec.structs.replace(op.entry, by=msgspec.UNSET, sig=msgspec.UNSET))
        assert get_signing_payload(op.key, op.entry).decode() == case["signed_text"]
        assert encode_canonical(
            sign_op(Identity(bytes.fromhex(case["seed"])), unsigned_op)
        ) == encode_canonical(case["op"])


@parametrize_cases([case for case in VECTORS["merge"] if case["order_independent"]])
def test_merge_matches_p2pa(case):
    statuses, result = replay_ops(case["ops"], case["now"])
    # P2PA stores the value of an element that is already removed, and Covey discards it.
    assert statuses == (["applied", "ignored"] if case["name"] == "orset_remove_first" else case["statuses"])
    for name, value in result.items():
        assert encode_canonical(value) == encode_canonical(case[name]), name


@parametrize_cases(VECTORS["merge"])
def test_merge_is_order_independent(case):
    ops, rng = case["ops"], random.Random(0)
    orders = itertools.permutations(ops) if len(ops) < 5 else (rng.sample(ops, len(ops)) for _ in range(30))
    results = [replay_ops(order, case["now"])[1] for order in orders]
    assert len({(r["state_digest"], r["claims_digest"], r["tasks_digest"]) for r in results}) == 1


@parametrize_cases(VECTORS["invites"]["encode"])
def test_encode_invite(case):
    assert encode_invite(Invite(case["topic"], case["pubkey"], case["label"])) == case["token"]


@parametrize_cases(VECTORS["invites"]["decode"])
def test_decode_invite(case):
    if case["invite"] is None:
        with pytest.raises(CoveyError):
            decode_invite(case["token"])
    else:
        invite = decode_invite(case["token"])
        assert {"topic": invite.topic, "pubkey": invite.public_key, "label": invite.label} == case["invite"]


@parametrize_cases(VECTORS["labels"])
def test_labels(case):
    assert sanitize_label(case["input"]) == case["output"]


@parametrize_cases(VECTORS["negotiation"])
def test_negotiation(case):
    negotiated = negotiate_protocol(ProtocolSupport(**case["local"]), ProtocolSupport(**case["remote"]))
    expected = case["result"]
    assert (negotiated is not None) == expected["ok"]
    if negotiated:
        assert (negotiated.version, sorted(negotiated.caps)) == (expected["version"], expected["caps"])


@parametrize_cases(VECTORS["digest_match"])
def test_digest_comparison(case):
    remote = case["remote"] and digests.Digest(**case["remote"])
    assert bool(remote and digests.Digest(**case["local"]).matches(remote)) == case["skip_snapshot"]


@parametrize_cases(VECTORS["frames"])
def test_frames(case):
    try:
        frame = decode_frame(parse_json(case["line"]))
    except ValueError, MalformedError:
        frame = None
    assert encode_canonical(frame) == encode_canonical(case["parsed"])


@parametrize_cases(VECTORS["task_slugs"])
def test_task_ids(case):
    assert make_task_id(case["title"], case["suffix"]) == case["task_id"]
