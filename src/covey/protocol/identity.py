"""A node's key pair, and the identifiers derived from it."""

import base64
import hashlib
import re

from nacl import bindings, exceptions

PUBLIC_KEY_PATTERN = re.compile(r"[0-9a-f]{64}")
NODE_ID_PATTERN = re.compile(r"[0-9a-f]{16}")


def derive_node_id(public_key: str) -> str:
    return public_key[:16]


def get_fingerprint(key_or_node_id: str) -> str:
    return key_or_node_id[:8]


def derive_discovery_key(topic: str) -> bytes:
    return hashlib.sha256(topic.encode(errors="replace")).digest()


class Identity:
    """An Ed25519 key pair, which authenticates the transport and signs ops."""

    def __init__(self, seed: bytes) -> None:
        public, self._secret_key = bindings.crypto_sign_seed_keypair(seed)
        self.seed = seed
        self.public_key = public.hex()
        self.node_id = derive_node_id(self.public_key)

    def sign_message(self, message: bytes) -> str:
        signed = bindings.crypto_sign(message, self._secret_key)
        return base64.b64encode(signed[: bindings.crypto_sign_BYTES]).decode()


def verify_signature(public_key: str, message: bytes, signature: str) -> bool:
    try:
        signature_bytes = base64.b64decode(signature, validate=True)
        bindings.crypto_sign_open(signature_bytes + message, bytes.fromhex(public_key))
    except ValueError, exceptions.CryptoError:
        return False
    return len(signature_bytes) == bindings.crypto_sign_BYTES
