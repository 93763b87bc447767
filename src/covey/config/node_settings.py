"""The node's settings."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta


class NodeSettings(msgspec.Struct, frozen=True, kw_only=True):
    """The settings that a node reads."""

    topic: Annotated[
        str,
        Meta(
            max_length=512,
            description="The secret group name that paired nodes share. Generated at first use.",
        ),
    ] = ""
    auth: Annotated[
        Literal["strict", "open"],
        Meta(description="Who may connect: paired nodes only, or anyone who knows the topic."),
    ] = "strict"
    require_signatures: Annotated[
        bool, Meta(description="Reject a P2PA peer's unsigned ops, except merged sets and tasks.")
    ] = False
    network: Annotated[
        Literal["internet", "lan", "local"],
        Meta(description="`internet` uses lookup and relays; `lan` no outside host; `local` only loopback."),
    ] = "internet"
    transports: Annotated[
        Literal["auto", "iroh", "hyperswarm"],
        Meta(description="`auto` uses iroh, and adds Hyperswarm when a peer needs it."),
    ] = "auto"
    port: Annotated[
        int, Meta(ge=0, le=65535, description="The UDP port for peers. Chosen at first use, then kept.")
    ] = 0
    relay_url: Annotated[str, Meta(description="Your own iroh relay, instead of the public ones.")] = ""
    dht_bootstrap: Annotated[
        tuple[str, ...], Meta(description="`host:port` of your own DHT nodes, instead of the public DHT.")
    ] = ()
    lease_seconds: Annotated[
        int, Meta(ge=2, le=3600, description="The length of a lease that the node renews.")
    ] = 300
    lease_grace_seconds: Annotated[
        int, Meta(ge=0, description="How long a disconnected agent keeps its leases.")
    ] = 120
    lease_idle_seconds: Annotated[
        int, Meta(ge=1, description="How long an attached but inactive agent keeps its leases.")
    ] = 3600
    max_disk_mb: Annotated[
        int, Meta(ge=1, description="The data size at which the node stops storing peers' writes.")
    ] = 8192
    max_transcripts_mb: Annotated[
        int, Meta(ge=1, description="The total size of workers' transcripts. One may take an eighth of it.")
    ] = 1024
    max_bundle_mb: Annotated[
        int,
        Meta(ge=1, description="The largest commit, with its LFS files, that the node takes from a peer."),
    ] = 1024
    mcp_http_port: Annotated[
        int, Meta(ge=0, le=65535, description="Also serve MCP over HTTP on this loopback port. 0 is off.")
    ] = 0
    notify_desktop: Annotated[
        bool, Meta(description="Show a desktop notification when something needs you or a run ends.")
    ] = True
    notify_url: Annotated[
        str, Meta(description="Apprise URLs that also get each notification. It needs the notify extra.")
    ] = ""
    notify_batch_seconds: Annotated[
        int, Meta(ge=1, le=86_400, description="How long events are collected into one notification.")
    ] = 10
    google_sa_json: Annotated[
        str, Meta(description="The full path of a Google service account's key, for `covey doc`.")
    ] = ""
    google_api_url: Annotated[
        str, Meta(description="A gateway to use instead of Google's Docs and Drive hosts.")
    ] = ""
    doc_poll_ms: Annotated[
        int, Meta(ge=1000, le=120_000, description="How often the linked Google Doc is read.")
    ] = 4000
