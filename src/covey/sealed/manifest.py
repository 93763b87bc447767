"""Binds keys, ciphertexts and results to one job, so that any change by the hub is detected.

The publisher signs the manifest, and encrypts the signature to the runner together with the keys. Each
encrypted result contains the manifest's hash and its own position.
"""

from collections.abc import Container
from typing import Literal

import msgspec
from msgspec import Struct
from nacl.exceptions import CryptoError
from nacl.public import PrivateKey, PublicKey, SealedBox
from nacl.signing import SigningKey, VerifyKey

from covey.hubclient.sealed import OBJECTION_MESSAGES, Consignment, Manifest, Objection, compute_sha256
from covey.sealed.cipher import IntegrityError, JobKeys, decrypt_bytes, encrypt_bytes
from covey.sealed.sandbox import RunReport

_SIGNATURE_PREFIX = b"covey sealed manifest\n"


class UntrustedJobError(IntegrityError):
    """The job failed verification, so none of its blobs can run."""

    def __init__(self, objection: Objection) -> None:
        super().__init__(
            OBJECTION_MESSAGES[objection], code="untrusted_job", details={"objection": objection}
        )
        self.objection = objection


class _KeyGrant(Struct, frozen=True):
    keys: JobKeys
    blob_keys: dict[str, bytes]
    publisher: bytes
    signature: bytes
    version: Literal[1] = 1


class _ResultHeader(Struct, frozen=True):
    manifest_hash: str
    position: int
    error: str
    log: str
    version: Literal[1] = 1


def seal_keys(
    publisher_key: SigningKey,
    runner_key: bytes,
    manifest_bytes: bytes,
    keys: JobKeys,
    blob_keys: dict[str, bytes],
) -> bytes:
    """Sign `manifest_bytes`, and encrypt the signature and the keys to `runner_key`.

    `blob_keys` maps the hash of each blob that does not use the data key to its own key.
    """
    signature = publisher_key.sign(_SIGNATURE_PREFIX + manifest_bytes).signature
    grant = _KeyGrant(keys, blob_keys, bytes(publisher_key.verify_key), signature)
    return SealedBox(PublicKey(runner_key)).encrypt(msgspec.json.encode(grant))


class VerifiedJob:
    """A job whose keys, manifest and tool the runner has verified. Raises `UntrustedJobError`."""

    def __init__(
        self,
        runner_key: PrivateKey,
        allowed_publishers: Container[str],
        task_id: str,
        job_inputs: Consignment,
    ) -> None:
        try:
            grant = msgspec.json.decode(
                SealedBox(runner_key).decrypt(job_inputs.sealed_keys_base64), type=_KeyGrant
            )
        except CryptoError, ValueError, RecursionError:
            raise UntrustedJobError("wrong_key") from None
        if compute_sha256(grant.publisher) not in allowed_publishers:
            raise UntrustedJobError("unknown_publisher")
        try:
            VerifyKey(grant.publisher).verify(_SIGNATURE_PREFIX + job_inputs.manifest_base64, grant.signature)
            manifest = msgspec.json.decode(job_inputs.manifest_base64, type=Manifest)
        except CryptoError, ValueError:
            raise UntrustedJobError("bad_manifest") from None
        if manifest.task_id != task_id:
            raise UntrustedJobError("bad_manifest")
        if compute_sha256(job_inputs.logic_base64) != manifest.tool_hash:
            raise UntrustedJobError("bad_tool")
        try:
            self.tool = decrypt_bytes(grant.keys.logic, job_inputs.logic_base64)
        except IntegrityError:
            raise UntrustedJobError("wrong_key") from None
        self._grant, self._blob_hashes = grant, manifest.blob_hashes
        self._manifest_hash = compute_sha256(job_inputs.manifest_base64)

    def decrypt_blob(self, position: int, ciphertext: bytes) -> bytes:
        """Decrypt `ciphertext` after checking that the manifest lists it at `position`."""
        digest = compute_sha256(ciphertext)
        if not (0 <= position < len(self._blob_hashes) and self._blob_hashes[position] == digest):
            raise IntegrityError("Its hash differs from the manifest's: it was changed or swapped.")
        return decrypt_bytes(self._grant.blob_keys.get(digest, self._grant.keys.data), ciphertext)

    def encrypt_result(self, position: int, report: RunReport) -> bytes:
        header = _ResultHeader(self._manifest_hash, position, report.error, report.log)
        return encrypt_bytes(self._grant.keys.result, msgspec.json.encode(header) + b"\n" + report.result)


def decrypt_result(keys: JobKeys, manifest_hash: str, position: int, ciphertext: bytes) -> RunReport:
    """Decrypt `ciphertext`, and check that it is the result for `manifest_hash` and `position`."""
    header_line, _, result = decrypt_bytes(keys.result, ciphertext).partition(b"\n")
    header = msgspec.json.decode(header_line, type=_ResultHeader)
    if (header.manifest_hash, header.position) != (manifest_hash, position):
        raise IntegrityError("It is the result of another file or job.")
    return RunReport(result, header.error, header.log)
