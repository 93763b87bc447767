"""Serves the style sheets, scripts and images under a URL prefix that changes with their content."""

import functools
import hashlib
from importlib import resources

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from covey.web.security import PAGE_HEADERS

_MEDIA_TYPES = {"css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = PAGE_HEADERS | {"cache-control": "public, max-age=31536000, immutable"}


class StaticFiles:
    """The files in the `static` directory of this package and of each of `packages`."""

    def __init__(self, *packages: str) -> None:
        self._files = {
            file.name: file.read_bytes()
            for package in ("covey.web", *packages)
            for file in (resources.files(package) / "static").iterdir()
            if file.name.rpartition(".")[2] in _MEDIA_TYPES
        }
        fingerprint = hashlib.sha256(b"".join(self._files[name] for name in sorted(self._files)))
        self.prefix = f"/web/static/{fingerprint.hexdigest()[:12]}"

    def build_routes(self) -> list[Route]:
        return [
            Route(f"{self.prefix}/{name}", functools.partial(self._serve_file, name)) for name in self._files
        ]

    async def _serve_file(self, name: str, request: Request) -> Response:
        return Response(self._files[name], headers=_HEADERS, media_type=_MEDIA_TYPES[name.rpartition(".")[2]])
