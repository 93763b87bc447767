"""Keeps a copy of a state directory from running beside its original under the same identity."""

from pathlib import Path

from covey.client.connection import NodeConnection
from covey.config import endpoint
from covey.config.config_file import replace_file
from covey.config.peers import read_identity
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.operations.admin import DUPLICATE_IDENTITY_HINT


def claim_state_directory(state_directory: StateDirectory) -> None:
    """Record that the node runs in `state_directory`. The caller holds the node's lock.

    Raise CoveyError, and write nothing, if it is a copy of a directory whose node is running.
    """
    original_path = endpoint.find_original_directory(state_directory)
    if original_path and _is_running_with_same_identity(StateDirectory(original_path), state_directory):
        raise CoveyError(
            f"{state_directory.path} is a copy of {original_path}, whose node is running "
            "with the same identity.",
            code="duplicate_identity",
            hint=DUPLICATE_IDENTITY_HINT,
            details={"original": original_path},
        )
    # Remove a copied endpoint first, since clients trust the endpoint once the owner file matches.
    Path(state_directory.get_path(endpoint.ENDPOINT_FILE)).unlink(missing_ok=True)
    owner_file = Path(state_directory.get_path(endpoint.OWNER_FILE))
    if original_path is not None or not owner_file.exists():
        replace_file(owner_file, bytes(Path(state_directory.path)))


def _is_running_with_same_identity(original: StateDirectory, copy: StateDirectory) -> bool:
    try:
        NodeConnection(original, {"mode": "calls"}).close()
        original_identity, copied_identity = read_identity(original), read_identity(copy)
    except CoveyError, OSError:
        return False
    return bool(original_identity and copied_identity and original_identity.seed == copied_identity.seed)
