"""A minimal HTTP client, so that thousands of connections leave the CPU to the hub."""

import asyncio
import contextlib
import json
from urllib.parse import urlsplit


class Connection:
    """One keep-alive HTTP/1.1 connection."""

    def __init__(self, url):
        self._address, self.reader, self._writer = urlsplit(url), None, None

    async def send_request(self, path, token, body, headers):
        """Send a request, and return the response's status and headers."""
        if self._writer is None:
            self.reader, self._writer = await asyncio.open_connection(
                self._address.hostname, self._address.port
            )
        content = b"" if body is None else json.dumps(body).encode()
        fields = {
            "host": self._address.netloc,
            "authorization": f"Bearer {token}",
            "content-length": len(content),
        }
        lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in (fields | headers).items()]
        self._writer.write("\r\n".join([*lines, "", ""]).encode() + content)
        status, *rest = (await self.reader.readuntil(b"\r\n\r\n")).decode().strip().split("\r\n")
        return int(status.split()[1]), dict(line.lower().split(": ", 1) for line in rest)

    async def fetch_response(self, path, token, body=None, headers=None):
        """Return the status and body. Raises OSError or EOFError if there is no response, and reconnects on
        the next call.
        """
        try:
            async with asyncio.timeout(20):
                status, fields = await self.send_request(path, token, body, headers or {})
                return status, await self.reader.readexactly(int(fields["content-length"]))
        except BaseException:
            self.close()
            raise

    def close(self):
        if self._writer:
            self._writer.close()
        self._writer = None


async def read_events(url, path, token, headers=None):
    """Yield server-sent events until the stream ends. Yield nothing if the request is rejected."""
    with contextlib.closing(Connection(url)) as connection:
        status, _ = await connection.send_request(path, token, None, headers or {})
        while status == 200 and (size := int(await connection.reader.readuntil(b"\r\n"), 16)):
            for line in (await connection.reader.readexactly(size + 2)).splitlines():
                if line.startswith(b"data: "):
                    yield json.loads(line[6:])
