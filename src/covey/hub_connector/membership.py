"""`hub.json`, which stores this machine's credentials for a hub. Only its owner can read it."""

import contextlib
import os
from typing import Literal

import msgspec

from covey.config.config_file import read_json_object, write_json_object
from covey.config.state_directory import MEMBERSHIP_FILE, StateDirectory
from covey.errors import CoveyError


class Credential(msgspec.Struct, frozen=True):
    """The id and secret of one hub node."""

    node_id: str
    secret: str


class Membership(msgspec.Struct, kw_only=True):
    """The contents of `hub.json`: the joined hub and this machine's credentials for it."""

    version: Literal[1] = 1
    hub_id: str
    url: str
    """For a peer's hub, the local address of the tunnel."""
    peer: str = ""
    """The key of the peer that shares the hub."""
    hosted: bool = False
    shared: bool = False
    work: bool = False
    token: str
    seat_token: str
    """The token that registers each new seat. Unlike a join token, it does not expire."""
    operator: Credential
    """The hub node that represents this machine's user, if `token` is only a join token."""
    seats: dict[str, Credential] = {}

    @property
    def operator_token(self) -> str:
        return self.token if self.token.startswith("covey_user_") else self.operator.secret


def read_membership(state_directory: StateDirectory) -> Membership | None:
    raw_value = read_json_object(path := state_directory.get_path(MEMBERSHIP_FILE))
    try:
        return None if raw_value is None else msgspec.convert(raw_value, Membership)
    except msgspec.ValidationError as error:
        raise CoveyError(
            f"{path} cannot be used: {error}.", code="invalid_config", hint="Join the hub again."
        ) from None


def save_membership(state_directory: StateDirectory, membership: Membership | None) -> None:
    """Write `membership` to `hub.json`, or delete the file if it is None."""
    if membership:
        write_json_object(state_directory.get_path(MEMBERSHIP_FILE), msgspec.to_builtins(membership))
    else:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(state_directory.get_path(MEMBERSHIP_FILE))
