"""Admission control for Hyperswarm, where the peer may be a P2PA node that has no admission handshake."""

import asyncio
from collections.abc import Awaitable, Callable

from covey.daemon.peers.handshake import HANDSHAKE_TIMEOUT_SECONDS, exchange_topic_proofs
from covey.net.hyperswarm.stream import HyperswarmStream
from covey.node.node import Node
from covey.protocol.connection import NegotiatedProtocol, ProtocolConnection

# A Covey node's first message. P2PA skips blank lines, and itself begins with its hello.
_PAIRED_PREAMBLE = b"\n"
_PROOF_REQUIRED_PREAMBLE = b" \n"


async def admit_stream(
    node: Node, stream: HyperswarmStream, is_announced: Callable[[str], Awaitable[bool]]
) -> bool:
    """Return whether `stream` is admitted. `is_announced` checks whether a key is listed under the discovery
    key.
    """
    is_paired = stream.peer_key in node.peers.paired
    await stream.write([_PAIRED_PREAMBLE if is_paired else _PROOF_REQUIRED_PREAMBLE])
    first_message = await asyncio.wait_for(stream.peek(), HANDSHAKE_TIMEOUT_SECONDS)
    if first_message in (_PAIRED_PREAMBLE, _PROOF_REQUIRED_PREAMBLE):
        await stream.read()
        return (is_paired and first_message == _PAIRED_PREAMBLE) or await exchange_topic_proofs(node, stream)
    if is_paired:
        return bool(first_message)
    # Our public key is enough to connect, so an unpaired peer with no proof must at least be announced in the
    # swarm.
    return _negotiates_p2pa_v4(stream.peer_key, first_message) and await is_announced(stream.peer_key)


def _negotiates_p2pa_v4(peer_key: str, first_message: bytes) -> bool:
    agreement = next(ProtocolConnection(peer_key, 0).receive_data(first_message, 0), None)
    return isinstance(agreement, NegotiatedProtocol) and not agreement.is_covey
