"""A scripted peer that implements Covey's protocol extensions."""

from covey.protocol.connection import COVEY_CAPABILITY
from tests.support.p2pa_peer import P2PA_CAPABILITIES, ScriptedPeer


class ScriptedCoveyPeer(ScriptedPeer):
    """Sends the extension frames that a test specifies."""

    async def complete_handshake(self, links=()):
        """Connect, request no ops, and answer the initial barrier."""
        await self.connect(caps=[*P2PA_CAPABILITIES, COVEY_CAPABILITY], snapshot=None, epoch="e" * 16)
        await self.send_frame(type="links", covey=links, p2pa=[])
        await self.send_frame(type="resume", epoch="", seq=0)
        while len(self.get_received_frames("answer")) == 0:
            await self.send_frame(type="want", seqs=[])
            await self.send_frame(type="barrier", id=0, keys=[])
        await self.answer_barrier()
        return self

    async def answer_barrier(self, refused=()):
        await self.send_frame(
            type="answer",
            id=self.get_received_frames("barrier")[-1]["id"],
            now=self.member.now(),
            refused=refused,
        )

    async def send_ops(self, *ops):
        await self.send_frame(type="ops", ops=ops)

    def get_bye_reason(self):
        return next((frame["reason"] for frame in self.get_received_frames("bye")), None)
