"""Resolves the seat that a hook runs for.

A client starts both its MCP proxy and its hooks, so the process tree links them. Unlike the working
directory, that distinguishes two sessions in one checkout, and unlike a session ID, it survives `/clear`.
"""

import functools
import os

import msgspec

from covey.daemon.rpc.connection import ClientConnection
from covey.git.checkout import find_checkout
from covey.node.agents.seats import SeatManager
from covey.operations.hooks import HookOrigin


class SeatResolution(msgspec.Struct, frozen=True):
    """The seat of a hook's session, or the candidates for it."""

    seat: str | None
    """The session's seat, if it is unambiguous. Mail is delivered only in that case."""
    candidates: list[str]
    """The seats that the session may have. It may edit files that any of them reserved."""


class SeatResolver:
    """Matches a hook's process to the attached MCP proxies that the same client started."""

    def __init__(self, seats: SeatManager) -> None:
        self._seats = seats
        self._get_proxy_client_pid = functools.lru_cache(maxsize=1024)(
            lambda pid: _find_client_pid(pid, "mcp")
        )
        # Process IDs are reused.
        seats.on_attach.append(lambda _: self._get_proxy_client_pid.cache_clear())

    def resolve_seat(self, connection: ClientConnection, origin: HookOrigin) -> SeatResolution:
        if connection.worker_seat:
            return SeatResolution(connection.worker_seat, [connection.worker_seat])
        attached, client_pid = self._seats.attached, _find_client_pid(connection.pid, "hook")
        proxy_seats = [
            name for name, attachment in attached.items() if attachment.pid and not attachment.is_worker
        ]
        siblings = [
            name
            for name in proxy_seats
            if client_pid and self._get_proxy_client_pid(attached[name].pid) == client_pid
        ]
        if origin.editor:
            editor_seats = [name for name in proxy_seats if origin.editor in attached[name].client.lower()]
            matches = [name for name in siblings if name in editor_seats] or self._filter_by_directory(
                connection.working_directory, editor_seats
            )
            return SeatResolution(_get_single(matches), [*matches, *siblings])
        if origin.has_threads:
            return self._resolve_by_thread(siblings, connection.working_directory, origin)
        return SeatResolution(_get_single(siblings), siblings)

    def has_reconnecting_proxy(self, connection: ClientConnection) -> bool:
        """Return whether the hook's client has a live proxy that has not reattached after a restart."""
        proxy_pids = [
            seat.occupant_pid
            for name, seat in self._seats.known.items()
            if seat.occupant_pid and name not in self._seats.attached
        ]
        client_pid = _find_client_pid(connection.pid, "hook") if proxy_pids else None
        return client_pid is not None and any(
            _find_client_pid(pid, "mcp") == client_pid for pid in proxy_pids
        )

    def _resolve_by_thread(self, siblings: list[str], directory: str, origin: HookOrigin) -> SeatResolution:
        threads = {name: self._seats.known[name].threads for name in siblings}
        session_seats = [name for name in siblings if origin.session in threads[name]]
        subagent_seats = [name for name in siblings if origin.subagent in threads[name]]
        seats_without_threads = [name for name in siblings if not threads[name]]
        matches = session_seats or self._filter_by_directory(directory, seats_without_threads)
        return SeatResolution(_get_single(matches), [*matches, *subagent_seats])

    def _filter_by_directory(self, directory: str, names: list[str]) -> list[str]:
        root = _get_project_root(directory)
        return [
            name for name in names if _get_project_root(self._seats.attached[name].working_directory) == root
        ]


def _get_single(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


def _get_project_root(directory: str) -> str:
    checkout = find_checkout(directory)
    return str(checkout.root) if checkout else os.path.realpath(directory)


def _find_client_pid(pid: int, subcommand: str) -> int | None:
    # Imported lazily, so that a node that serves no hook never loads psutil.
    from covey.system.process_ancestry import find_client_pid

    return find_client_pid(pid, subcommand)
