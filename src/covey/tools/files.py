"""The tools that reserve and release files."""

from covey.errors import CoveyError
from covey.node.node import Node
from covey.node.reservations.paths import normalize_paths
from covey.operations import table
from covey.operations.results import Released, Reserved
from covey.protocol.labels import format_names
from covey.tools.call_context import Caller, Reply
from covey.tools.leases import format_p2pa_note, format_unconfirmed_note


async def reserve_files(node: Node, caller: Caller, call: table.ReserveFiles) -> Reply[Reserved]:
    patterns = normalize_paths(call.paths, caller.checkout, caller.working_directory)
    project = await node.tasks.projects.resolve_project(caller.checkout)
    unconfirmed_reason = await node.reservations.manager.reserve_files(
        caller.seat, project, patterns, call.note
    )
    if caller.seat in node.agents.seats.attached:
        duration_text = "until you call release_files"
    else:
        duration_text = f"for {node.settings.lease_seconds} s"
    confirmation = format_unconfirmed_note(unconfirmed_reason) or "Confirmed."
    text = f"Reserved {format_names(list(patterns))} {duration_text}. {confirmation}{format_p2pa_note(node)}"
    return Reply(Reserved(paths=list(patterns), confirmed=not unconfirmed_reason), text)


async def release_files(node: Node, caller: Caller, call: table.ReleaseFiles) -> Reply[Released]:
    patterns = normalize_paths(call.paths, caller.checkout, caller.working_directory) if call.paths else None
    released = node.reservations.manager.release_files(caller.seat, patterns)
    remaining_patterns = [
        pattern
        for reservation in node.reservations.manager.list_seat_reservations(caller.seat)
        for pattern in reservation.record.patterns
    ]
    remaining_text = (
        f" You still hold {format_names(remaining_patterns)}; a task's files go with its lease."
        if remaining_patterns
        else ""
    )
    if patterns and not released:
        raise CoveyError(
            f"You have not reserved {format_names(list(patterns))} by that name.{remaining_text}",
            code="files_not_reserved",
            details={"paths": list(patterns)},
        )
    return Reply(
        Released(released=released), f"Released {format_names(released) or 'nothing'}.{remaining_text}"
    )
