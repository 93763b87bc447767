"""Generates almost valid frames. Ops are signed after mutation, so that they pass signature verification."""

import base64
import hashlib
import json
import zlib

from covey.protocol.canonical_json import encode_canonical, parse_json
from covey.protocol.frames import decode_frame
from covey.protocol.hlc import DAY_MS
from covey.protocol.signatures import sign_op, vouch_for_op
from covey.protocol.validation import MalformedError
from tests.support.cluster import derive_identity

PEER, THIRD = derive_identity("peer"), derive_identity("third")
TASK_IDS = ["t", "u", "mine"]
EDGE_CASE_NUMBERS = [
    0,
    1,
    -1,
    1.5,
    9,
    1000,
    999_999,
    999_000_000,
    2**53,
    2**53 + 1,
    2**63,
    -(2**64),
    10**30,
    1e300,
]
EDGE_CASE_STRINGS = [
    "",
    " ",
    "\ud800",
    "a\udc00",
    "\0",
    "\n## x\u2028",
    "\U0001f600",
    "a/b",
    "*",
    "**/",
    "x" * 300,
    "__proto__",
]


class FrameFuzzer:
    def __init__(self, rng, node_id, now):
        self._rng, self._node_id, self._now = rng, node_id, now

    def generate_line(self, is_covey):
        if self._rng.random() < 0.7:
            kind = "ops" if is_covey else self._pick("update", "snapshot")
            frame = {"type": kind, "ops": self._generate_ops(is_covey)}
        else:
            frame = self._maybe_mutate(self._generate_control_frame())
        line = json.dumps({"v": 4} | frame if isinstance(frame, dict) else frame).encode()
        if self._rng.random() < 0.03:
            offset = self._rng.randrange(len(line))
            line = line[:offset] + self._rng.randbytes(self._pick(0, 1, 2)) + line[offset + 1 :]
        return line + b"\n"

    def _pick(self, *options):
        return self._rng.choice(options)

    def _generate_control_frame(self):
        pick = self._pick
        mail = {
            "id": pick("1", "2"),
            "corr": "c",
            "intent": pick("ask", "reply"),
            "toSeat": "ann",
            "fromSeat": "x",
        }
        return pick(
            {"type": "message", "text": "hi", **mail},
            {"type": "message", "text": "hi", **mail},
            {"type": "ack", "ids": ["1"]},
            {"type": "resume", "epoch": pick("", "e" * 16), "seq": 0},
            {"type": "offer", "ops": [[1, "k", "0" * 16]]},
            {"type": "want", "seqs": [1, 2, 3]},
            {"type": "ops", "ops": [], "upto": 1},
            {"type": "barrier", "id": 1, "keys": ["@claim/"]},
            {"type": "answer", "id": pick(0, 1), "now": self._now, "refused": []},
            {"type": "links", "covey": [THIRD.node_id], "p2pa": []},
            {"type": "snapshot", "ops": [], "part": 1, "of": 2},
        )

    def _generate_ops(self, is_covey):
        author = self._pick(PEER, PEER, THIRD)
        ops = []
        for key, entry in self._pick(
            self._generate_state_entries,
            self._generate_task_entries,
            self._generate_task_entries,
            self._generate_records,
            self._generate_records,
        )(author):
            clock_offset = self._pick(0, 0, 0, 1, -1, 60_000, DAY_MS, -8 * DAY_MS)
            stamp = {"w": self._now + clock_offset, "c": self._pick(0, 1, 999_999), "n": author.node_id}
            op = {"key": key, "entry": self._maybe_mutate({"kind": "lww", "hlc": stamp} | entry), "seat": "x"}
            ops.append(self._sign_or_vouch(op, author, is_covey))
        return ops

    def _generate_state_entries(self, author):
        pick, profile = (
            self._pick,
            {"role": "r", "status": "idle", "capabilities": ["c"], "task": "t", "note": "n"},
        )
        floor = pick({}, {"floor": {"w": self._now, "c": 0, "n": "n"}})
        members = {
            "kind": "orset",
            "adds": {pick("a", "b"): self._generate_edge_case()},
            "removes": [pick("a", "c")],
            **floor,
        }
        presence_record = profile | {"at": "2099-01-01T00:00:00Z", "seats": {"x": profile}}
        yield pick(
            (pick("k", "steering"), pick({"value": self._generate_edge_case()}, {"deleted": True})),
            (pick("k", "steering"), members),
            (f"@agent/{author.node_id}", {"value": presence_record}),
        )

    def _generate_task_entries(self, author):
        pick, name = self._pick, self._pick(*TASK_IDS)
        task = {"kind": "task", "title": "t", "detail": "d", "priority": 5, "attempts": pick(0, 0, 1)}
        task |= {
            "createdBy": author.node_id,
            "createdAt": self._now,
            "needs": pick([], [], ["c"]),
            "lastError": "e",
        }
        task |= {"status": pick("open", "open", "done", "failed"), "deps": pick([], [], [pick(*TASK_IDS)])}
        if self._rng.random() < 0.3:
            yield (
                f"@claim/{name}",
                {"kind": "claim", "gen": 1, "ttl": 1000, "note": "n", "released": pick(True, False)},
            )
        elif self._rng.random() < 0.7:
            yield f"@task/{name}", task | pick({}, {"result": self._generate_edge_case()})
        else:
            text = pick(
                b"[" * 700 + b'"\\ud800"' + b"]" * 700, b"{", json.dumps(self._generate_edge_case()).encode()
            )
            digest = hashlib.sha256(text).hexdigest()
            yield f"@covey/chunk/{digest}/0", {"value": base64.b64encode(zlib.compress(text)).decode()}
            manifest = {"covey:chunked": digest, "chunks": 1, "size": 1, "preview": "p"}
            yield f"@task/{name}", task | {"status": "done", "result": manifest}

    def _generate_records(self, author):
        pick, address = self._pick, f"{self._node_id}/{self._pick('ann', *EDGE_CASE_STRINGS)}"
        fields = {
            "spec": {
                "project": pick([], ["p"]),
                "files": ["*.py"],
                "replaces": pick(*TASK_IDS),
                "assignee": address,
            },
            "assignee": address,
            "title": "t",
            "detail": "d",
            "priority": 1,
            "deps": [pick(*TASK_IDS)],
            "paused": pick(True, False),
            "progress": "p",
            "next.1": pick(*TASK_IDS),
            "late.x": self._generate_edge_case(),
            f"git.{author.node_id}": {"commit": "0" * 40, "branch": "b", "dirty": True},
        }
        if self._rng.random() < 0.75:
            yield f"@covey/task/{pick(*TASK_IDS)}/{(name := pick(*fields))}", {"value": fields[name]}
        else:
            files = {"patterns": ["a.*"], "since": 1, "until": self._now + 9000, "note": "n", "project": []}
            yield f"@covey/files/{pick(author.node_id, author.node_id, self._node_id)}/0", {"value": files}

    def _sign_or_vouch(self, fields, author, is_covey):
        try:
            (op,) = decode_frame(parse_json(json.dumps({"type": "update", "v": 4, "ops": [fields]}))).ops
        except MalformedError:
            return fields
        if self._rng.random() < 0.8:
            signed = parse_json(encode_canonical(sign_op(author, op)))["entry"]
            return fields | {"entry": fields["entry"] | {"by": signed["by"], "sig": signed["sig"]}}
        vouch = parse_json(encode_canonical(vouch_for_op(PEER, op, author.public_key)))["vouch"]
        return fields | {"vouch": vouch} if is_covey else fields

    def _maybe_mutate(self, value):
        """Usually replace one leaf of `value` with an edge case of the same type."""
        if self._rng.random() < 0.3:
            return value
        return self._mutate_leaf(value)

    def _mutate_leaf(self, value):
        if isinstance(value, dict) and value and self._rng.random() < 0.97:
            name = self._pick(*[name for name in value if name not in ("kind", "type", "hlc")] * 4, *value)
            return value | {name: self._mutate_leaf(value[name])}
        if isinstance(value, list) and value and self._rng.random() < 0.9:
            return [self._mutate_leaf(value[0]), *value[1:]]
        if type(value) in (str, int) and self._rng.random() < 0.9:
            return self._pick(*(EDGE_CASE_STRINGS if isinstance(value, str) else EDGE_CASE_NUMBERS))
        return self._generate_edge_case()

    def _generate_edge_case(self):
        leaf = self._pick(None, True, *EDGE_CASE_NUMBERS, *EDGE_CASE_STRINGS)
        for _ in range(self._pick(0, 0, 0, 1, 2, 30)):
            leaf = self._pick([leaf], {self._pick(*EDGE_CASE_STRINGS): leaf})
        return leaf
