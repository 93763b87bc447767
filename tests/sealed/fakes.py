"""Shared test support for sealed compute: tools, data, a recording proxy and a tampering client."""

import base64
import contextlib
import random
import socket
import socketserver
import threading
from importlib import resources

from covey.hubclient.client import HubClient

UPPERCASE_TOOL = "function run(input) { return input.toUpperCase(); }"
CSV_STATS_TOOL = resources.files("covey.hub.sealed").joinpath("templates/csv-stats.js").read_text()


def generate_sales_csv(seed, row_count, note="note"):
    rng = random.Random(seed)
    lines = [
        f'{n},{rng.uniform(-50, 900):.3f},{rng.randint(1, 40)},"São Paulo, {n}"' for n in range(row_count)
    ]
    return "\n".join([f"id,price,units,{note}", *lines, ""]).encode()


def list_encodings(secret):
    """Return `secret` as raw bytes, as hex and as base64 at each alignment."""
    shifted = [base64.b64encode(secret[offset:])[:-4] for offset in range(3)]
    return [secret, secret.hex().encode(), *shifted]


class TamperingClient(HubClient):
    """Passes each reply through `modify_reply(route, reply)` to simulate a dishonest hub."""

    def __init__(self, url, token, modify_reply):
        super().__init__(url, token)
        self.modify_reply, self.routes = modify_reply, []

    async def call(self, route, request, reply, **options):
        self.routes.append(route)
        response = await super().call(route, request, reply, **options)
        self.modify_reply(route, response)
        return response


@contextlib.contextmanager
def run_recording_proxy(hub_url):
    """Proxy the test's own hub. Yield the proxy's URL and the bytes of each direction of each connection."""
    streams, connections = [], []

    def copy_stream(source, sink):
        streams.append(captured := bytearray())
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                captured += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            connections.append(self.request)
            with socket.create_connection(("127.0.0.1", int(hub_url.rpartition(":")[2]))) as hub:
                for endpoint in (hub, self.request):
                    endpoint.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                response_thread = threading.Thread(target=copy_stream, args=(hub, self.request))
                response_thread.start()
                copy_stream(self.request, hub)
                response_thread.join(20)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}", streams
        finally:
            server.shutdown()
            for connection in connections:
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)
