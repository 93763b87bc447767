"""The response headers and request checks that keep other sites out of the pages."""

import ipaddress
from collections.abc import Collection, Mapping
from urllib.parse import urlsplit

DEFAULT_HEADERS = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
PAGE_HEADERS = DEFAULT_HEADERS | {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "referrer-policy": "same-origin",
    "cross-origin-opener-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}


def is_allowed_host(host: str, allowed_names: Collection[str]) -> bool:
    """Return whether the Host header `host` is an IP address or in `allowed_names`, so not DNS rebinding."""
    try:
        name = urlsplit(f"//{host}").hostname or ""
        return name in allowed_names or bool(ipaddress.ip_address(name))
    except ValueError:
        return False


def is_cross_origin(headers: Mapping[str, str]) -> bool:
    """Return whether the Origin header names another host than the Host header."""
    host = headers.get("host", "").lower()
    return headers.get("origin", f"http://{host}").lower() not in (f"http://{host}", f"https://{host}")


def is_cross_site_embedding(headers: Mapping[str, str]) -> bool:
    """Return whether another site requests an image, script or frame, which sends no Origin header."""
    is_cross_site = headers.get("sec-fetch-site") in ("cross-site", "same-site")
    return is_cross_site and headers.get("sec-fetch-dest") != "document"
