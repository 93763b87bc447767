"""The real iroh library, on loopback."""

import asyncio
import contextlib
import random

import pytest

from covey.net.addresses import filter_direct_addresses, get_local_addresses
from covey.protocol.admission import AdmissionRequest, InviteRedemption, compute_topic_proof
from covey.protocol.canonical_json import encode_compact
from covey.protocol.connection import build_hello
from covey.protocol.frames import encode_frame
from covey.protocol.invites import Invite, decode_invite, encode_invite
from tests.support.cluster import derive_identity

iroh_transport = pytest.importorskip("covey.net.iroh_transport", reason="iroh has no build for this machine")
pytestmark = pytest.mark.anyio


@contextlib.asynccontextmanager
async def bind_transport(name, port=0):
    transport = await iroh_transport.IrohTransport.bind(derive_identity(name).seed, port, network="local")
    try:
        async with asyncio.timeout(60):
            yield transport
    finally:
        await transport.close()


def test_iroh_uses_patched_write_method():
    ffi = iroh_transport.iroh.iroh_ffi
    assert ffi._UniffiRustBufferBuilder.write is iroh_transport._write_in_one_copy
    with pytest.MonkeyPatch.context() as patch:
        written = []
        patch.setattr(ffi._UniffiRustBufferBuilder, "write", lambda _, value: written.append(value))
        ffi._UniffiFfiConverterBytes.lower(b"payload").free()
    assert written == [b"payload"]


async def test_chunks_of_any_size_arrive_intact_before_close():
    chunks = [random.Random(size).randbytes(size) for size in (1, 11, 12, 13, 4096, 1_000_003, 0, 7)]
    async with bind_transport("near") as client, bind_transport("far") as server:
        inbound_streams = asyncio.Queue()
        accept_task = asyncio.create_task(server.accept_forever(lambda _: True, inbound_streams.put_nowait))
        stream = await client.dial(derive_identity("far").public_key, [f"127.0.0.1:{server.port}"])

        async def send_chunks():
            for chunk in chunks:
                await stream.write([chunk])
            await stream.close()

        send_task, caller, received = asyncio.create_task(send_chunks()), await inbound_streams.get(), b""
        while data := await caller.read():
            received += data
        await send_task
        accept_task.cancel()
    assert (caller.peer_key, received) == (derive_identity("near").public_key, b"".join(chunks))


async def test_bind_falls_back_when_port_is_in_use():
    async with bind_transport("near") as first, bind_transport("far", first.port) as second:
        assert second.port not in (0, first.port)


async def test_unknown_peer_with_topic_receives_no_bytes(machine):
    laptop, unknown_peer = machine("laptop"), derive_identity("stranger")
    invite = decode_invite(laptop.create_invite())
    laptop.run_command(
        "pair", encode_invite(Invite(invite.topic, derive_identity("friend").public_key, "friend", ()))
    )
    laptop.start_node().wait_for_peers(0)
    first_messages = [
        encode_frame(build_hello(unknown_peer.node_id, "0" * 16)),
        encode_compact(
            AdmissionRequest(compute_topic_proof(invite.topic, unknown_peer.public_key, invite.public_key))
        )
        + b"\n",
        encode_compact(AdmissionRequest(invite=InviteRedemption("0" * 32, "stranger", ()))) + b"\n",
    ]

    async def read_first_bytes(caller, first_message):
        try:
            stream = await caller.dial(invite.public_key, invite.addresses)
        # The node may close the connection before the stream opens.
        except ConnectionError as error:
            if "ApplicationClosed" not in str(error):
                raise
            return b""
        with contextlib.suppress(ConnectionError):
            await stream.write([first_message])
        received = await stream.read()
        await stream.close()
        return received

    async with bind_transport("stranger") as caller:
        assert [await read_first_bytes(caller, first_message) for first_message in first_messages] == [
            b""
        ] * 3
        # With an open invite, the node reads the first line from unknown peers.
        laptop.run_command("invite", "--team")
        assert [await read_first_bytes(caller, first_message) for first_message in first_messages] == [
            b""
        ] * 3
    async with bind_transport("friend") as caller:
        assert b'"hello"' in await read_first_bytes(
            caller,
            first_messages[0].replace(
                unknown_peer.node_id.encode(), derive_identity("friend").node_id.encode()
            ),
        )


def test_only_unicast_ip_addresses_with_port_are_dialed():
    valid = ["127.0.0.1:7", "[::1]:65535"]
    invalid = ["", "localhost:7", "127.0.0.1", "127.0.0.1:0", "127.0.0.1:65536", "::1:7", "[fe80::1%lo]:7"]
    invalid += ["224.0.0.251:7", "0.0.0.0:7", "127.0.0.1:٧", "127.0.0.1:" + "7" * 5000]
    assert filter_direct_addresses(invalid + valid + valid) == valid
    assert get_local_addresses(7, "local") == ("127.0.0.1:7",)
