"""Receivers of notifications: an HTTP server for Apprise, and a notification server on a private bus."""

import contextlib
import http.server
import json
import queue
import subprocess
import threading

from tests.support.programs import require_program

_TIMEOUT_SECONDS = 60
# It lists no service directory, so the bus cannot start a real notification server.
_BUS_CONFIG = """<busconfig>
<type>session</type><listen>unix:tmpdir=/tmp</listen>
<policy context="default"><allow send_destination="*"/><allow receive_sender="*"/><allow own="*"/></policy>
</busconfig>"""


class HttpReceiver(http.server.ThreadingHTTPServer):
    """Answers with `status` once `may_respond` is set."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.url = f"json://127.0.0.1:{self.server_port}/T0ps3cretPath"
        self.status = 200
        self.may_respond = threading.Event()
        self.may_respond.set()
        self.messages = queue.Queue()

    def receive_message(self):
        return self.messages.get(timeout=_TIMEOUT_SECONDS)


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        status = self.server.status
        self.server.messages.put((payload["title"], payload["message"]))
        self.server.may_respond.wait(_TIMEOUT_SECONDS)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def start_http_receiver():
    with HttpReceiver() as receiver:
        threading.Thread(target=receiver.serve_forever, args=[0.01]).start()
        try:
            yield receiver
        finally:
            receiver.may_respond.set()
            receiver.shutdown()


@contextlib.contextmanager
def start_session_bus(directory):
    """Yield the address of a new bus."""
    (config_path := directory / "bus.conf").write_text(_BUS_CONFIG)
    command = [require_program("dbus-daemon"), f"--config-file={config_path}", "--print-address", "--nofork"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as bus:
        try:
            yield bus.stdout.readline().strip()
        finally:
            bus.terminate()


class DesktopReceiver:
    """Implements org.freedesktop.Notifications on the bus at `address`."""

    def __init__(self, address):
        from jeepney import message_bus
        from jeepney.io.blocking import open_dbus_connection

        self._connection = open_dbus_connection(address, auth_timeout=_TIMEOUT_SECONDS)
        self._connection.send_and_get_reply(message_bus.RequestName("org.freedesktop.Notifications"))

    def receive_message(self):
        """Serve calls until a notification arrives, and return its title and body."""
        from jeepney import HeaderFields, new_method_return

        while True:
            call = self._connection.receive(timeout=_TIMEOUT_SECONDS)
            method = call.header.fields.get(HeaderFields.member)
            if method == "GetCapabilities":
                self._connection.send(new_method_return(call, "as", (["body", "body-markup"],)))
            elif method == "Notify":
                self._connection.send(new_method_return(call, "u", (1,)))
                return call.body[3:5]

    def close(self):
        self._connection.close()
