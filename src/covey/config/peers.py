"""The node's stored identity and its allowlist of paired peers."""

import errno
import re
import secrets
import socket
import string
from datetime import UTC, datetime
from typing import Any

import msgspec

from covey.config.config_file import (
    CONFIG_FILE,
    edit_config,
    lock_config,
    read_config,
    read_json_object,
    write_json_object,
)
from covey.config.node_settings import NodeSettings
from covey.config.settings import load_settings, save_setting
from covey.config.state_directory import StateDirectory, get_env
from covey.errors import CoveyError

IDENTITY_FILE = "identity.json"


_HEX_KEY = re.compile(r"[0-9a-f]{64}")


class SavedIdentity(msgspec.Struct, frozen=True):
    """The key seed and label stored in identity.json."""

    seed: bytes
    label: str


class Peer(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """An allowlist entry."""

    pubkey: str
    label: str = ""
    added_at: str = ""
    addresses: tuple[str, ...] | None = None
    """Taken from the peer's invite. None for a P2PA node, whose invite has no addresses."""


def read_state_file[Saved: msgspec.Struct](
    state_directory: StateDirectory, name: str, struct_type: type[Saved]
) -> Saved | None:
    """Decode the state file `name` as `struct_type`, or return None if it does not exist yet."""
    if (saved := read_json_object(path := state_directory.get_path(name))) is None:
        return None
    try:
        return msgspec.convert(saved, struct_type)
    except msgspec.ValidationError as error:
        raise CoveyError(
            f"{path} cannot be read: {error}.", code="invalid_config", hint="Restore it; it was not changed."
        ) from None


def read_identity(state_directory: StateDirectory) -> SavedIdentity | None:
    path = state_directory.get_path(IDENTITY_FILE)
    if (saved := read_json_object(path)) is None:
        return None
    seed, label = str(saved.get("seed")).strip().lower(), saved.get("label")
    if not _HEX_KEY.fullmatch(seed) or saved.get("version", 1) != 1:
        raise CoveyError(
            f'{path} needs "version": 1 and a "seed" of 64 hex digits.',
            code="invalid_config",
            hint="Restore it, or move it away to become a new node that must pair again.",
        )
    return SavedIdentity(bytes.fromhex(seed), label if isinstance(label, str) else socket.gethostname())


def write_identity(state_directory: StateDirectory, identity: SavedIdentity) -> None:
    path = state_directory.get_path(IDENTITY_FILE)
    existing_fields = read_json_object(path) or {"version": 1, "createdAt": format_timestamp()}
    write_json_object(path, existing_fields | {"seed": identity.seed.hex(), "label": identity.label})


def initialize_node(state_directory: StateDirectory) -> tuple[SavedIdentity, NodeSettings]:
    """Load the identity and settings, first generating the key, topic and port if they are missing."""
    state_directory.ensure_exists()
    identity, settings = read_identity(state_directory), load_settings(state_directory, NodeSettings)
    read_peers(state_directory)
    if identity is None:
        with lock_config(state_directory):
            identity = read_identity(state_directory)
            if identity is None:
                identity = SavedIdentity(
                    secrets.token_bytes(32), get_env("PEER_LABEL") or socket.gethostname()
                )
                write_identity(state_directory, identity)
    if not (settings.topic and settings.port) or settings.topic != read_config(state_directory).get("topic"):
        with edit_config(state_directory) as config:
            settings = load_settings(state_directory, NodeSettings)
            save_setting(config, "topic", settings.topic or _generate_topic())
            if not settings.port:
                save_setting(config, "port", _find_free_port())
        settings = load_settings(state_directory, NodeSettings)
    return identity, settings


def read_peers(state_directory: StateDirectory) -> list[Peer]:
    return parse_peers(read_config(state_directory), state_directory)


def add_peer(
    state_directory: StateDirectory, key: str, label: str, addresses: tuple[str, ...] | None
) -> None:
    """Add the node with public key `key` to the allowlist, or update its label and addresses."""
    with edit_config(state_directory) as config:
        peers_by_key = {peer.pubkey: peer for peer in parse_peers(config, state_directory)}
        peers_by_key[key] = Peer(
            key, label, peers_by_key[key].added_at if key in peers_by_key else format_timestamp(), addresses
        )
        config["peers"] = msgspec.to_builtins(list(peers_by_key.values()))


def remove_peer(state_directory: StateDirectory, key: str) -> None:
    with edit_config(state_directory) as config:
        config["peers"] = msgspec.to_builtins(
            [p for p in parse_peers(config, state_directory) if p.pubkey != key]
        )


def parse_peers(config: dict[str, Any], state_directory: StateDirectory) -> list[Peer]:
    location = f'"peers" in {state_directory.get_path(CONFIG_FILE)}'
    try:
        entries = msgspec.convert(config.get("peers") or [], list[Peer])
    except msgspec.ValidationError as error:
        raise CoveyError(
            f"{location} cannot be read: {error}.",
            code="invalid_config",
            hint="Correct it; it was not changed.",
        ) from None
    peers: dict[str, Peer] = {}
    for position, peer in enumerate(entries, 1):
        if not _HEX_KEY.fullmatch(key := peer.pubkey.strip().lower()):
            raise CoveyError(
                f'Item {position} of {location} needs a "pubkey" of 64 hex digits.',
                code="invalid_config",
                hint="Correct or delete it.",
            )
        peers.setdefault(key, msgspec.structs.replace(peer, pubkey=key))
    return list(peers.values())


def format_timestamp(milliseconds: int | None = None) -> str:
    """Format epoch `milliseconds` (default: now) as ISO 8601 in UTC."""
    instant = datetime.now(UTC) if milliseconds is None else datetime.fromtimestamp(milliseconds / 1000, UTC)
    return instant.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _generate_topic() -> str:
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(22))


def _find_free_port() -> int:
    """Return an unused UDP port below the ephemeral range, so that it is likely to stay unused."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
            return port
