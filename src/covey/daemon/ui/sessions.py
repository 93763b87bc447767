"""One-time sign-in links, and the browsers that have used one.

Once the node has stopped, another program can listen on its port and run scripts under the pages' origin. So
each node process has a random host name, and a browser stores only a key for that name. An open page also has
the session's secret, in memory only, from which it derives the key for the next process's name.
"""

import contextlib
import hmac
import secrets
from collections.abc import Callable

import msgspec

from covey.config.config_file import read_json_object, write_json_object
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.protocol.hlc import MINUTE_MS

SESSIONS_FILE = "ui.json"
LINK_TTL_MS = 15 * MINUTE_MS
SESSION_TTL_MS = 30 * 24 * 60 * MINUTE_MS


class _SavedSessions(msgspec.Struct):
    port: int = 0
    expiry_times: dict[str, int] = {}
    """By session id."""


class SessionStore:
    """Sessions are saved with the port, on which their open pages look for the next node process."""

    def __init__(self, state_directory: StateDirectory, seed: bytes, now: Callable[[], int]) -> None:
        self._path, self._seed, self._now = state_directory.get_path(SESSIONS_FILE), seed, now
        saved = _SavedSessions()
        # A damaged file only signs the browsers out.
        with contextlib.suppress(CoveyError, OSError, msgspec.ValidationError):
            saved = msgspec.convert(read_json_object(self._path) or {}, _SavedSessions)
        self.port = saved.port
        self.hostname = f"covey-{secrets.token_hex(8)}.localhost"
        self._expiry_times = {key: time for key, time in saved.expiry_times.items() if time > now()}
        self._link_expiry_times: dict[str, int] = {}

    @property
    def has_sessions(self) -> bool:
        return bool(self._expiry_times) and 0 < self.port < 2**16

    def create_link(self) -> str:
        secret = f"covey_link_{secrets.token_hex(24)}"
        self._link_expiry_times[secret] = self._now() + LINK_TTL_MS
        return f"http://{self.hostname}:{self.port}/sign-in#{secret}"

    def find_session(self, key: str) -> str | None:
        """Return the id of the unexpired session whose key for `hostname` is `key`."""
        session_id = key.partition(".")[0]
        is_current = self._expiry_times.get(session_id, 0) > self._now()
        if is_current and hmac.compare_digest(key.encode(), self._derive_key(session_id).encode()):
            return session_id
        return None

    def derive_secret(self, session_id: str) -> str:
        return hmac.digest(self._seed, f"covey-ui-session {session_id}".encode(), "sha256").hex()

    def create_session(self, link_secret: str) -> str:
        """Redeem `link_secret`, and return the new session's key."""
        if self._link_expiry_times.pop(link_secret, 0) <= self._now():
            hint = "Run `covey ui` for a new one."
            raise CoveyError("That link is unknown, used or expired.", code="sign_in_invalid", hint=hint)
        session_id = secrets.token_hex(16)
        self._expiry_times[session_id] = self._now() + SESSION_TTL_MS
        self._save_sessions()
        return self._derive_key(session_id)

    def delete_session(self, session_id: str) -> None:
        self._expiry_times.pop(session_id, None)
        self._save_sessions()

    def revoke_sessions(self) -> None:
        self._expiry_times.clear()
        with contextlib.suppress(OSError):
            self._save_sessions()

    def _derive_key(self, session_id: str) -> str:
        """`session.js` derives the same key."""
        digest = hmac.digest(self.derive_secret(session_id).encode(), self.hostname.encode(), "sha256")
        return f"{session_id}.{digest.hex()}"

    def _save_sessions(self) -> None:
        write_json_object(self._path, msgspec.to_builtins(_SavedSessions(self.port, self._expiry_times)))
