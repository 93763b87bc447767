"""A scripted peer that implements only protocol v4."""

import asyncio
import json

from covey.protocol.canonical_json import encode_canonical, parse_json
from covey.protocol.frames import decode_frame
from covey.protocol.signatures import sign_op
from tests.support.cluster import MemoryStream, derive_identity

P2PA_CAPABILITIES = ("sig", "chunk", "addr", "presence", "task")


class ScriptedPeer:
    """Sends the frames that a test specifies to a cluster member, and records the responses."""

    def __init__(self, member, name="old", *, paired=True):
        self.identity = derive_identity(name)
        self.id, self.key = self.identity.node_id, self.identity.public_key
        self.member = member
        if paired:
            member.trust_peer(name, addresses=None)

    async def connect(self, caps=P2PA_CAPABILITIES, snapshot=(), **hello):
        self.stream, member_stream = MemoryStream.create_pair(self.key, self.member.key)
        self.member.serve(member_stream)
        await self.send_frame(**{"type": "hello", "min": 3, "max": 4, "node": self.id, "caps": caps} | hello)
        if snapshot is not None and not self.stream.closed:
            await self.send_frame(type="snapshot", ops=snapshot, part=1, of=1)
        return self

    async def send_frame(self, v=4, **frame):
        await self.send_bytes(encode_canonical({"v": v, **frame}) + b"\n")

    async def send_bytes(self, data):
        if not self.stream.closed:
            self.stream.other._incoming.put_nowait(data)
        await asyncio.sleep(0.2)

    def get_received_frames(self, kind=None):
        frames = [json.loads(line) for line in self.stream.other.written]
        return [frame for frame in frames if kind in (None, frame["type"])]

    def get_received_ops(self, kind):
        return [op for frame in self.get_received_frames(kind) for op in frame["ops"]]

    def make_unsigned_op(self, key, kind="lww", *, at=0, n=None, **fields):
        stamp = {"w": self.member.now() + at, "c": 0, "n": n or self.id}
        return {"key": key, "entry": {"kind": kind, "hlc": stamp, **fields}}

    def make_signed_op(self, key, kind="lww", **fields):
        (op,) = decode_frame(
            {"type": "update", "v": 4, "ops": [self.make_unsigned_op(key, kind, **fields)]}
        ).ops
        return parse_json(encode_canonical(sign_op(self.identity, op)))
