"""Delivers events to nodes' webhooks: signed, without redirects, and only to permitted addresses."""

import asyncio
import functools
import hashlib
import hmac
import ipaddress
import logging
import socket
from collections.abc import Sequence
from typing import Self

import httpx2

from covey.concurrency.backoff import compute_backoff
from covey.errors import CoveyError
from covey.hub.conversions import encode_json
from covey.hub.core import jobs
from covey.hub.core.hub import Hub
from covey.hub.db.tables import Job, Node, nodes
from covey.hub.errors import ApiError

MAX_ATTEMPTS = 3
TIMEOUT_SECONDS = 5

log = logging.getLogger("covey.hub.core.webhooks")

# IPv6 ranges that embed an IPv4 address: compatible, mapped, NAT64, Teredo and 6to4.
_IPV4_EMBEDDING_NETWORKS = [
    ipaddress.ip_network(n) for n in ("::/80", "64:ff9b::/32", "2001::/32", "2002::/16", "fec0::/10")
]


def parse_networks(allowed_networks: Sequence[str]) -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    try:
        return [ipaddress.ip_network(network, strict=False) for network in allowed_networks]
    except ValueError as error:
        raise CoveyError(
            f"webhook_networks takes addresses and CIDR ranges: {error}.", code="invalid_setting"
        ) from None


def is_address_permitted(address: str, allowed_networks: Sequence[str]) -> bool:
    """Return whether `address` is public or belongs to one of `allowed_networks`."""
    ip = ipaddress.ip_address(address)
    if any(ip in network for network in parse_networks(allowed_networks)):
        return True
    return (
        ip.is_global
        and not ip.is_multicast
        and not any(ip in network for network in _IPV4_EMBEDDING_NETWORKS)
    )


def validate_url(url: str, allowed_networks: Sequence[str]) -> None:
    """Reject a `url` that is malformed or names a private address.

    A host name is resolved and checked at each delivery instead.
    """
    try:
        parsed = httpx2.URL(url)
        is_valid = parsed.scheme in ("http", "https") and parsed.host and 0 < (parsed.port or 1) < 65536
    except httpx2.InvalidURL, ValueError:
        is_valid = False
    if not is_valid:
        raise ApiError(
            400, "invalid_webhook_url", "webhook_url is not a valid URL.", "Use an http(s):// URL."
        )
    try:
        permitted = is_address_permitted(
            "127.0.0.1" if parsed.host == "localhost" else parsed.host, allowed_networks
        )
    except ValueError:
        return
    if not permitted:
        hint = "Use a public address, or have the operator list it in the webhook_networks setting."
        raise ApiError(400, "invalid_webhook_url", f"{parsed.host} is a private address.", hint)


def compute_signature(secret_hash: str, timestamp: str, body: bytes) -> str:
    return (
        "sha256="
        + hmac.new(secret_hash.encode(), f"{timestamp}.".encode() + body, hashlib.sha256).hexdigest()
    )


class WebhookSender:
    """Posts queued events to nodes' webhook URLs, with retries."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub

    @functools.cached_property
    def _transport(self) -> httpx2.AsyncHTTPTransport:
        # A bare transport has no cookies, proxies or redirects. Connections are keyed by IP address, so
        # keep-alive is off: a connection verified for one host name must not be reused for another.
        return httpx2.AsyncHTTPTransport(limits=httpx2.Limits(max_keepalive_connections=0))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if "_transport" in vars(self):
            await self._transport.aclose()

    async def deliver_event(self, job: Job) -> None:
        node = await self._hub.run_transaction_async(
            lambda tx: nodes.require_row(tx, job.subject), write=False
        )
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                should_retry = bool(node.webhook_url) and await self._post_event(
                    node, encode_json(job.detail)
                )
        except (httpx2.HTTPError, OSError, UnicodeError) as error:
            log.info("The webhook of %s failed: %s", node.id, type(error).__name__)
            should_retry = True
        if should_retry and job.attempts < MAX_ATTEMPTS:
            delay_ms = round(1000 * compute_backoff(job.attempts, 1, 60))
            await self._hub.run_transaction_async(lambda tx: jobs.postpone_job(tx, job, delay_ms))
        else:
            await self._hub.run_transaction_async(lambda tx: jobs.finish_job(tx, job))

    async def _post_event(self, node: Node, body: bytes) -> bool:
        """Post `body` to the webhook of `node`. Return True if the delivery should be retried."""
        url = httpx2.URL(node.webhook_url)
        host = url.raw_host.decode()
        address_infos = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
        allowed_networks = self._hub.settings.webhook_networks
        addresses = [
            str(entry[4][0])
            for entry in address_infos
            if is_address_permitted(str(entry[4][0]), allowed_networks)
        ]
        timestamp = str(self._hub.clock() // 1000)
        headers = {
            "host": url.netloc.decode(),
            "content-type": "application/json",
            "x-covey-timestamp": timestamp,
            "x-covey-signature": compute_signature(node.secret_hash, timestamp, body),
        }
        # Connect to the checked address, so that a second DNS lookup cannot return a different one.
        for address in addresses:
            target = url.copy_with(host=address)
            request = httpx2.Request(
                "POST", target, headers=headers, content=body, extensions={"sni_hostname": host}
            )
            try:
                response = await self._transport.handle_async_request(request)
            except httpx2.ConnectError:
                continue
            await response.aclose()
            return response.is_server_error
        if not addresses:
            log.warning("The webhook of %s resolves to no permitted address; see webhook_networks", node.id)
        return bool(addresses)
