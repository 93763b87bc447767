"""Reads a P2PA directory, including the replica in its shared_context.md. Nothing here writes to it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from covey.config.config_file import CONFIG_FILE, read_json_object
from covey.config.endpoint import DATABASE_FILE
from covey.config.node_settings import NodeSettings
from covey.config.peers import IDENTITY_FILE, Peer, SavedIdentity, read_identity
from covey.config.settings import normalize_name, parse_setting
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.protocol.canonical_json import Json, parse_json
from covey.protocol.frames import Intent, UpdateFrame, decode_frame
from covey.protocol.identity import PUBLIC_KEY_PATTERN
from covey.protocol.ops import Op
from covey.protocol.validation import MalformedError

# Only a line feed ends a line here: a value may hold U+2028 and, after it, something like a heading.
_HEADING_PATTERN = re.compile(
    r"^[ \t]*##[ \t]+(Active State|Replica State|Claims|Backlog|Concurrent Updates|Audit Trail)[ \t]*$",
    re.MULTILINE | re.IGNORECASE,
)
_BOOT_TIME_TOLERANCE_SECONDS = 5


class ContextFile(msgspec.Struct, frozen=True):
    """The state parsed from P2PA's shared_context.md."""

    ops: list[Op] = []
    malformed_keys: list[str] = []
    """The keys of ops that P2PA would skip too."""
    active_state: dict[str, Json] | None = None
    """Active State, unless it cannot be read. P2PA uses it only when there are no ops."""


def read_context_file(path: Path) -> ContextFile:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        return ContextFile()
    except UnicodeDecodeError:
        raise CoveyError(f"{path} is not UTF-8. Save it as UTF-8, as P2PA does.") from None
    _, *pieces = _HEADING_PATTERN.split(text)
    sections: dict[str, str] = {}
    for heading, body in zip(pieces[::2], pieces[1::2], strict=True):
        sections.setdefault(heading.lower(), body)
    if text.strip() and not sections.keys() & {"active state", "replica state"}:
        raise CoveyError(f'{path} has no "## Active State" heading. Restore it, or move the file away.')
    try:
        raw_ops = _parse_json_between("[", "]", sections.get("replica state", "[]"))
    except ValueError as error:
        raise CoveyError(
            f'"Replica State" in {path} is not valid JSON: {error}. Correct it, or delete that section to '
            "import the values alone, without leases and tasks."
        ) from None
    try:
        active_state = _parse_json_between("{", "}", sections.get("active state", "{}"))
    except ValueError as error:
        if not raw_ops:
            raise CoveyError(f'"Active State" in {path} is not valid JSON: {error}. Correct it.') from None
        active_state = None
    ops, malformed_keys = [], []
    for fields in raw_ops:
        try:
            update = decode_frame({"type": "update", "v": 4, "ops": [fields]})
        except MalformedError:
            malformed_keys.append(str(fields.get("key") if isinstance(fields, dict) else fields)[:80])
        else:
            ops += update.ops if isinstance(update, UpdateFrame) else []
    return ContextFile(ops, malformed_keys, active_state)


def _parse_json_between(opening: str, closing: str, section: str) -> Json:
    start, end = section.find(opening), section.rfind(closing)
    if not 0 <= start < end:
        raise ValueError(f"it is not enclosed in {opening} and {closing}")
    return parse_json(section[start : end + 1])


class QueuedMessage(msgspec.Struct, frozen=True, rename="camel"):
    """A message in P2PA's outbox.json."""

    id: Annotated[str, Meta(min_length=1, max_length=64)]
    text: Annotated[str, Meta(min_length=1)]
    created_at: str
    acked_by: tuple[str, ...] = ()
    recipients: tuple[str, ...] = ()
    to: str = ""
    corr: Annotated[str, Meta(max_length=64)] = ""
    intent: Intent = "tell"


class SavedOutbox(msgspec.Struct, frozen=True):
    """The contents of P2PA's outbox.json."""

    version: Literal[1]
    messages: tuple[QueuedMessage, ...]
    seen: dict[str, tuple[str, ...]] = {}
    """By sender, the ids of the messages that were delivered here."""
    dropped: int = 0


class P2paDirectory(msgspec.Struct, frozen=True, kw_only=True):
    """The parsed contents of a P2PA directory."""

    identity: SavedIdentity
    settings: dict[str, Json]
    """The settings, keyed by their names in config.json."""
    peers: list[Peer]
    context_file: ContextFile
    outbox: SavedOutbox
    notes: list[str]


def read_p2pa_directory(path: Path) -> P2paDirectory:
    if not path.is_dir():
        raise CoveyError(f"{path} is not a directory. Name P2PA's, which is usually ~/.p2pa.")
    if (path / DATABASE_FILE).exists():
        raise CoveyError(f"{path} is a Covey state directory. To use it, set COVEY_CONFIG_DIR to it.")
    if (identity := read_identity(StateDirectory(path))) is None:
        raise CoveyError(f"{path} has no {IDENTITY_FILE}. Name P2PA's directory, which is usually ~/.p2pa.")
    _check_is_stopped(path / "state-writer.lock")
    notes: list[str] = []
    config = {
        normalize_name(name): value for name, value in (read_json_object(path / CONFIG_FILE) or {}).items()
    }
    return P2paDirectory(
        identity=identity,
        settings=_parse_settings(config, path / CONFIG_FILE, notes),
        peers=_parse_peers(config.get("peers") or [], path / CONFIG_FILE, notes),
        context_file=read_context_file(path / "shared_context.md"),
        outbox=_read_outbox(path / "outbox.json"),
        notes=notes,
    )


def _check_is_stopped(lock_path: Path) -> None:
    import psutil

    try:
        pid, booted_at = map(int, lock_path.read_bytes().split())
    except FileNotFoundError, ValueError:
        return
    if abs(booted_at - psutil.boot_time()) <= _BOOT_TIME_TOLERANCE_SECONDS and psutil.pid_exists(pid):
        raise CoveyError(
            f"P2PA is running there, as process {pid}, and two nodes must not share one key. "
            "Run `p2pa stop` and close the agents that use it; if that process stays, end it."
        )


def _parse_settings(config: dict[str, Any], path: Path, notes: list[str]) -> dict[str, Json]:
    auth = str(config.get("auth")).strip().lower()
    if config and auth not in ("strict", "open"):
        notes.append(
            "P2PA let in anyone who knew the topic, as its `auth` was not `strict`. This node lets in only "
            "paired peers; `covey auth open` changes that."
        )
    settings: dict[str, Json] = {"auth": "open" if auth == "open" else "strict"}
    for setting in msgspec.structs.fields(NodeSettings):
        raw_value = config.get(normalize_name(setting.name))
        if setting.name in ("topic", "require_signatures") and raw_value is not None:
            settings[setting.name] = parse_setting(
                setting, raw_value, f'"{setting.name}" in {path}', str(path.parent)
            )
    match config.get("doc"):
        case {"documentId": str()} as link:
            settings["doc"] = link
    return settings


def _parse_peers(raw_peers: Json, path: Path, notes: list[str]) -> list[Peer]:
    if not isinstance(raw_peers, list):
        raise CoveyError(f'"peers" in {path} must be a list, in square brackets. Correct it.')
    peers: dict[str, Peer] = {}
    for number, fields in enumerate(raw_peers, 1):
        match fields:
            case {"pubkey": str(raw_key)} if PUBLIC_KEY_PATTERN.fullmatch(key := raw_key.strip().lower()):
                label, added_at = (str(fields.get(name) or "") for name in ("label", "addedAt"))
                peers.setdefault(key, Peer(key, label, added_at))
            case _:
                notes.append(f'Peer {number} in {path} has no "pubkey" of 64 hex digits, and was skipped.')
    return list(peers.values())


def _read_outbox(path: Path) -> SavedOutbox:
    if (saved := read_json_object(path)) is None:
        return SavedOutbox(1, ())
    try:
        return msgspec.convert(saved, SavedOutbox, strict=False)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise CoveyError(
            f"{path} cannot be read: {error}. Correct it, or move it away to import without queued messages."
        ) from None
