"""The topic proof and the admission handshake, on in-memory streams and virtual time."""

import asyncio

import pytest

from covey.daemon.peers.handshake import (
    create_topic_proof,
    exchange_topic_proofs,
    read_admission_request,
    request_admission,
)
from covey.protocol.admission import (
    MAX_ADMISSION_REQUEST_BYTES,
    AdmissionAccepted,
    AdmissionRequest,
    compute_mdns_name,
    compute_topic_proof,
)
from covey.protocol.canonical_json import encode_compact
from tests.support.cluster import MemoryStream
from tests.support.virtual_time import anyio_backend as anyio_backend

pytestmark = pytest.mark.anyio


@pytest.fixture
async def endpoints(cluster):
    dialer, listener = (
        cluster.add_member(name, topic="heron", auth="open") for name in ("caller", "listener")
    )
    return dialer, listener, *MemoryStream.create_pair(dialer.key, listener.key)


async def test_nodes_with_same_topic_connect(cluster, endpoints):
    dialer, listener, dialer_stream, listener_stream = endpoints
    assert await asyncio.gather(
        exchange_topic_proofs(dialer.node, dialer_stream),
        exchange_topic_proofs(listener.node, listener_stream),
    ) == [
        True,
        True,
    ]
    dialer.serve(dialer_stream)
    listener.serve(listener_stream)
    await dialer.create_agent().push_context(key="plan", value=1)
    await cluster.advance_time()
    assert await listener.create_agent().get_document() == {"plan": 1}
    assert not listener.node.peers.is_trusted(dialer.key)
    assert b"heron" not in b"".join(dialer_stream.written + listener_stream.written)


@pytest.mark.parametrize(
    "proof_kind", ["another topic", "another's proof", "for another", "reflected", "not hex"]
)
async def test_dialer_with_invalid_proof_receives_no_bytes(endpoints, proof_kind):
    dialer, listener, dialer_stream, listener_stream = endpoints
    proof = {
        "another topic": compute_topic_proof("egret", dialer.key, listener.key),
        "another's proof": compute_topic_proof("heron", "0" * 64, listener.key),
        "for another": compute_topic_proof("heron", dialer.key, "0" * 64),
        "reflected": create_topic_proof(listener.node, dialer.key),
        "not hex": "é" * 64,
    }[proof_kind]
    assert await asyncio.gather(
        request_admission(dialer_stream, AdmissionRequest(proof)),
        exchange_topic_proofs(listener.node, listener_stream),
    ) == [None, False]
    assert (listener_stream.written, listener_stream.closed) == ([], True)


async def test_listener_cannot_reflect_dialer_proof(endpoints):
    dialer, _, dialer_stream, listener_stream = endpoints
    handshake_task = asyncio.create_task(exchange_topic_proofs(dialer.node, dialer_stream))
    await listener_stream.write(
        [encode_compact(AdmissionAccepted((await read_admission_request(listener_stream)).proof)) + b"\n"]
    )
    assert not await handshake_task


async def test_frames_in_same_read_as_response_are_preserved(endpoints):
    dialer, listener, dialer_stream, listener_stream = endpoints
    response = encode_compact(AdmissionAccepted(create_topic_proof(listener.node, dialer.key)))
    for part in (response[:9], response[9:] + b"\nfirst", b"second"):
        await listener_stream.write([part])
    assert await exchange_topic_proofs(dialer.node, dialer_stream)
    assert [await dialer_stream.read(), await dialer_stream.read()] == [b"first", b"second"]


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"{}\n",
        b"\xff\n",
        b'{"type":"knock","x":' + b"[" * 100_000 + b"\n",
        b"x" * (MAX_ADMISSION_REQUEST_BYTES + 1),
    ],
    ids=["silence", "no type", "not text", "deep", "endless"],
)
async def test_malformed_admission_request_is_rejected(endpoints, sent):
    _, listener, dialer_stream, listener_stream = endpoints
    if sent:
        await dialer_stream.write([sent])
    assert not await asyncio.wait_for(exchange_topic_proofs(listener.node, listener_stream), 6)
    assert (listener_stream.written, listener_stream.closed) == ([], True)


def test_proof_and_lan_name_match_documented_vectors():
    one, two = "11" * 32, "22" * 32
    assert (
        compute_topic_proof("heron", one, two)
        == "80d6bcc762e52232b5053b84d97c2fe690a6c1e4c78b3f3c9fee95d294b9325c"
    )
    assert compute_mdns_name("heron", one) == "549b6ba1b8e25fa0cd37fa10407ba4b3"
