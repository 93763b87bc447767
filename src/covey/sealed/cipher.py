"""AES-256-GCM encryption, and key derivation from a master key."""

import hmac
import os

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Struct

from covey.errors import CoveyError
from covey.hubclient.sealed import CIPHER_OVERHEAD_BYTES, IV_BYTES, TAG_BYTES

KEY_BYTES = 32


class IntegrityError(CoveyError):
    """Data received through the hub was modified, or was encrypted with another key."""

    code = "integrity_error"


class JobKeys(Struct, frozen=True):
    """The keys for a job's input data, tool source and results."""

    data: bytes
    logic: bytes
    result: bytes

    @classmethod
    def from_master_key(cls, master_key: bytes) -> JobKeys:
        return cls(
            *(hmac.digest(master_key, purpose, "sha256") for purpose in (b"data", b"logic", b"result"))
        )

    def __repr__(self) -> str:
        return "JobKeys(...)"


def encrypt_bytes(key: bytes, plaintext: bytes) -> bytes:
    """Encrypt `plaintext` with `key`. Return the IV, the tag and the ciphertext, in that order."""
    iv = os.urandom(IV_BYTES)
    encrypted = AESGCM(key).encrypt(iv, plaintext, None)
    return iv + encrypted[-TAG_BYTES:] + encrypted[:-TAG_BYTES]


def decrypt_bytes(key: bytes, ciphertext: bytes) -> bytes:
    """Decrypt `ciphertext` in the layout of `encrypt_bytes` or of WebCrypto, which puts the tag last.

    At most one layout can authenticate. Raise `IntegrityError` if neither does.
    """
    if len(key) == KEY_BYTES and len(ciphertext) >= CIPHER_OVERHEAD_BYTES:
        cipher, iv = AESGCM(key), ciphertext[:IV_BYTES]
        for body in (
            ciphertext[CIPHER_OVERHEAD_BYTES:] + ciphertext[IV_BYTES:CIPHER_OVERHEAD_BYTES],
            ciphertext[IV_BYTES:],
        ):
            try:
                return cipher.decrypt(iv, body, None)
            except InvalidTag:
                continue
    raise IntegrityError("Decryption failed: the key is wrong, or the ciphertext was changed.")
