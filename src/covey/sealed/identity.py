"""Long-lived keys: the publisher's key signs manifests, and the runner's key decrypts job keys."""

import os
import re
from pathlib import Path

from filelock import FileLock
from nacl.public import PrivateKey
from nacl.signing import SigningKey

from covey.config.config_file import read_json_object, write_json_object
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.hubclient.sealed import compute_sha256

_HEX_32_BYTES_PATTERN = re.compile(r"[0-9a-f]{64}")


def ensure_sealed_directory(state_directory: StateDirectory) -> Path:
    state_directory.ensure_exists()
    path = Path(state_directory.get_path("sealed"))
    path.mkdir(mode=0o700, exist_ok=True)
    return path


def load_publisher_key(state_directory: StateDirectory) -> SigningKey:
    return SigningKey(_load_or_create_secret(ensure_sealed_directory(state_directory) / "publisher.json"))


def load_runner_key(state_directory: StateDirectory) -> PrivateKey:
    return PrivateKey(_load_or_create_secret(ensure_sealed_directory(state_directory) / "runner.json"))


def compute_fingerprint(key: SigningKey | PrivateKey) -> str:
    return compute_sha256(bytes(key.verify_key if isinstance(key, SigningKey) else key.public_key))


def parse_fingerprint(raw_value: str) -> str:
    """Normalise `raw_value` to 64 hex digits. A prefix is rejected: a hub could brute-force a match."""
    digits = re.sub(r"[\s:-]", "", raw_value.lower().strip().removeprefix("sha256"))
    if not _HEX_32_BYTES_PATTERN.fullmatch(digits):
        raise CoveyError(
            "A fingerprint is 64 hex digits.",
            code="invalid_fingerprint",
            hint="Copy the whole output of `covey sealed id`.",
        )
    return digits


def _load_or_create_secret(path: Path) -> bytes:
    with FileLock(path.with_suffix(".lock")):
        if (key_record := read_json_object(path)) is None:
            write_json_object(path, key_record := {"version": 1, "secret": os.urandom(32).hex()})
    if key_record.get("version") != 1 or not _HEX_32_BYTES_PATTERN.fullmatch(str(key_record.get("secret"))):
        raise CoveyError(
            f"{path} contains no key that this version of Covey can read.",
            code="invalid_key_file",
            hint="Restore it, or delete it to generate a new key.",
        )
    return bytes.fromhex(key_record["secret"])
