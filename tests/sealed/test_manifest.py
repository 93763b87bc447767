import os

import msgspec
import pytest
from msgspec.structs import replace
from nacl.public import PrivateKey
from nacl.signing import SigningKey

from covey.errors import CoveyError
from covey.hubclient.sealed import Consignment, Manifest, compute_sha256
from covey.sealed.cipher import IntegrityError, JobKeys, decrypt_bytes, encrypt_bytes
from covey.sealed.identity import compute_fingerprint, parse_fingerprint
from covey.sealed.manifest import UntrustedJobError, VerifiedJob, decrypt_result, seal_keys
from covey.sealed.sandbox import RunReport

PUBLISHER, RUNNER, KEYS = (
    SigningKey.generate(),
    PrivateKey.generate(),
    JobKeys.from_master_key(os.urandom(32)),
)
TOOL, BLOBS = (
    encrypt_bytes(KEYS.logic, b"tool"),
    [encrypt_bytes(KEYS.data, b"first"), encrypt_bytes(KEYS.data, b"second")],
)


def encode_manifest(task_id="task_1", blobs=BLOBS):
    return msgspec.json.encode(
        Manifest(task_id, compute_sha256(TOOL), [compute_sha256(blob) for blob in blobs])
    )


def build_job_inputs(manifest_bytes=None, publisher=PUBLISHER, runner=RUNNER, keys=KEYS):
    manifest_bytes = manifest_bytes or encode_manifest()
    return Consignment(
        seal_keys(publisher, bytes(runner.public_key), manifest_bytes, keys, {}), manifest_bytes, TOOL
    )


def verify_job(job_inputs):
    return VerifiedJob(RUNNER, [compute_fingerprint(PUBLISHER)], "task_1", job_inputs)


def list_corruptions(data):
    return [data[:index] + bytes([data[index] ^ 1]) + data[index + 1 :] for index in range(len(data))] + [
        data[:-1],
        b"",
    ]


def test_decrypt_rejects_modified_ciphertext_and_wrong_key():
    assert decrypt_bytes(KEYS.data, BLOBS[0]) == b"first"
    for key, ciphertext in [
        (KEYS.logic, BLOBS[0]),
        (b"short", BLOBS[0]),
        *((KEYS.data, corrupted) for corrupted in list_corruptions(BLOBS[0])),
    ]:
        with pytest.raises(IntegrityError):
            decrypt_bytes(key, ciphertext)


def test_runner_rejects_modified_job():
    valid_inputs = build_job_inputs()
    assert verify_job(valid_inputs).tool == b"tool"
    invalid_cases = [
        ("wrong_key", build_job_inputs(runner=PrivateKey.generate())),
        ("wrong_key", build_job_inputs(keys=JobKeys.from_master_key(b"other"))),
        *(
            ("wrong_key", replace(valid_inputs, sealed_keys_base64=corrupted))
            for corrupted in list_corruptions(valid_inputs.sealed_keys_base64)
        ),
        ("unknown_publisher", build_job_inputs(publisher=SigningKey.generate())),
        ("bad_manifest", build_job_inputs(encode_manifest("task_2"))),
        ("bad_manifest", replace(valid_inputs, manifest_base64=encode_manifest(blobs=BLOBS[::-1]))),
        ("bad_manifest", replace(valid_inputs, manifest_base64=encode_manifest(blobs=BLOBS[:1]))),
        ("bad_tool", replace(valid_inputs, logic_base64=encrypt_bytes(KEYS.logic, b"tool"))),
    ]
    for objection, job_inputs in invalid_cases:
        with pytest.raises(UntrustedJobError) as exc_info:
            verify_job(job_inputs)
        assert exc_info.value.objection == objection


def test_blobs_and_results_are_bound_to_their_position():
    job = verify_job(build_job_inputs())
    assert job.decrypt_blob(1, BLOBS[1]) == b"second"
    for position, blob in [
        (0, BLOBS[1]),
        (-1, BLOBS[1]),
        (2, BLOBS[1]),
        (0, encrypt_bytes(KEYS.data, b"first")),
    ]:
        with pytest.raises(IntegrityError):
            job.decrypt_blob(position, blob)
    result = job.encrypt_result(1, report := RunReport(b"[1]", log="a\nb"))
    assert decrypt_result(KEYS, compute_sha256(encode_manifest()), 1, result) == report
    for manifest_bytes, position in [(encode_manifest(), 0), (encode_manifest("task_2"), 1)]:
        with pytest.raises(IntegrityError):
            decrypt_result(KEYS, compute_sha256(manifest_bytes), position, result)


def test_parse_fingerprint_accepts_common_formats():
    expected = compute_fingerprint(RUNNER)
    for raw_value in (expected.upper(), f" SHA256:{expected}\r\n", bytes.fromhex(expected).hex(":")):
        assert parse_fingerprint(raw_value) == expected
    for raw_value in (expected[:16], ""):
        with pytest.raises(CoveyError, match="64 hex digits"):
            parse_fingerprint(raw_value)
