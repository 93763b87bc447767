"""A TCP proxy from another port of 127.0.0.1 to a hub."""

import contextlib
import socket
import socketserver
import threading


class _ProxyHandler(socketserver.BaseRequestHandler):
    def handle(self):
        with (
            contextlib.suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.target_port)) as upstream,
        ):
            response_thread = threading.Thread(target=_copy_stream, args=(upstream, self.request))
            response_thread.start()
            _copy_stream(self.request, upstream)
            response_thread.join()


def _copy_stream(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


class Tunnel(socketserver.ThreadingTCPServer):
    """A TCP proxy whose upstream port can change while it runs."""

    daemon_threads = True
    target_port = None
    """The hub's port."""

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_address[1]}"


@contextlib.contextmanager
def open_tunnel():
    with Tunnel(("127.0.0.1", 0), _ProxyHandler) as tunnel:
        threading.Thread(target=tunnel.serve_forever, args=(0.05,)).start()
        try:
            yield tunnel
        finally:
            tunnel.shutdown()
