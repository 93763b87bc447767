"""The admission handshake: one request line and one response line, exchanged before replication starts."""

import asyncio
import contextlib

import msgspec

from covey.node.node import Node
from covey.node.replication.connection import Stream
from covey.protocol.admission import (
    MAX_ADMISSION_REQUEST_BYTES,
    MAX_ADMISSION_RESPONSE_BYTES,
    AdmissionAccepted,
    AdmissionRejected,
    AdmissionRequest,
    compute_topic_proof,
    verify_topic_proof,
)
from covey.protocol.canonical_json import encode_compact

HANDSHAKE_TIMEOUT_SECONDS = 5


async def exchange_topic_proofs(node: Node, stream: Stream) -> bool:
    """Exchange proofs that both ends of `stream` know the topic. Both ends must call this; the dialer sends
    first.

    Return True if the stream is ready for replication. Otherwise close it and return False.
    """
    proof = create_topic_proof(node, stream.peer_key)
    if stream.dialled:
        response = await request_admission(
            stream, AdmissionRequest(proof), max_bytes=MAX_ADMISSION_REQUEST_BYTES
        )
        is_verified = isinstance(response, AdmissionAccepted) and verify_peer_proof(
            node, stream.peer_key, response.proof
        )
    else:
        request = await read_admission_request(stream)
        is_verified = request is not None and verify_peer_proof(node, stream.peer_key, request.proof)
        if is_verified:
            await send_message(stream, AdmissionAccepted(proof))
    if not is_verified:
        await stream.close()
    return is_verified


def create_topic_proof(node: Node, peer_key: str) -> str:
    return compute_topic_proof(node.settings.topic, node.identity.public_key, peer_key)


def verify_peer_proof(node: Node, peer_key: str, proof: str) -> bool:
    return verify_topic_proof(proof, node.settings.topic, peer_key, node.identity.public_key)


async def request_admission(
    stream: Stream, request: AdmissionRequest, max_bytes: int = MAX_ADMISSION_RESPONSE_BYTES
) -> AdmissionAccepted | AdmissionRejected | None:
    """Send `request` and return the response, or None if it is missing, malformed or over `max_bytes`."""
    await send_message(stream, request)
    line, remainder = await _read_line(stream, max_bytes)
    stream.unread(remainder)
    try:
        response: AdmissionAccepted | AdmissionRejected = msgspec.json.decode(
            line, type=AdmissionAccepted | AdmissionRejected
        )
    except ValueError, RecursionError:
        return None
    return response


async def read_admission_request(stream: Stream) -> AdmissionRequest | None:
    """Read the peer's admission request. Leave any other first line unread and return None."""
    line, remainder = await _read_line(stream, MAX_ADMISSION_REQUEST_BYTES)
    try:
        # msgspec requires a struct's tag only when the struct is a member of a union.
        request = msgspec.json.decode(line, type=AdmissionRequest | AdmissionAccepted)
    except ValueError, RecursionError:
        request = None
    stream.unread(remainder if isinstance(request, AdmissionRequest) else line + remainder)
    return request if isinstance(request, AdmissionRequest) else None


async def send_message(
    stream: Stream, message: AdmissionRequest | AdmissionAccepted | AdmissionRejected
) -> None:
    # The next read reports the closed stream.
    with contextlib.suppress(OSError):
        await asyncio.wait_for(stream.write([encode_compact(message) + b"\n"]), HANDSHAKE_TIMEOUT_SECONDS)


async def _read_line(stream: Stream, max_bytes: int) -> tuple[bytes, bytes]:
    """Return a line and the bytes after it, which may be the first frames.

    Close `stream` if it sends no line within `max_bytes` and the handshake timeout.
    """
    received = bytearray()
    with contextlib.suppress(OSError):
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
            while len(received) <= max_bytes and (data := await stream.read()):
                line, newline, remainder = data.partition(b"\n")
                received += line + newline
                if newline and len(received) <= max_bytes:
                    return bytes(received), remainder
    await stream.close()
    return b"", b""
