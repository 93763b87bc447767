import asyncio
import json
import logging
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace
from nacl.public import PrivateKey

from covey.errors import CoveyError
from covey.hubclient.client import HubClient
from covey.hubclient.sealed import SEALED_ROLE, Orders, Results, Runners
from covey.sealed import identity
from covey.sealed.cipher import IntegrityError, JobKeys
from covey.sealed.client import JobFailedError, JobObserver, Outcome, Publisher
from covey.sealed.sandbox import Limits
from tests.sealed.fakes import (
    CSV_STATS_TOOL,
    UPPERCASE_TOOL,
    TamperingClient,
    generate_sales_csv,
    list_encodings,
    run_recording_proxy,
)
from tests.support.programs import require_program

pytestmark = pytest.mark.anyio

THREE_INPUTS = {name: name.encode() for name in "abc"}
NODE_REFERENCE_SCRIPT = """
const [tool, inputs] = JSON.parse(require("fs").readFileSync(0, "utf8"));
console.log(JSON.stringify(inputs.map(new Function(`${tool}; return (input) => run(input)`)())));
"""


class OutcomeCollector(JobObserver):
    def __init__(self):
        self.outcomes = []

    def on_outcome(self, outcome, ciphertext):
        self.outcomes.append(outcome)


async def run_worker(url, node, subtask_count):
    """Claim, trigger and complete `subtask_count` sealed subtasks as `node`."""
    async with HubClient(url, node.token) as hub:
        while subtask_count:
            for task in [task for task in await hub.open_tasks() if task.role == SEALED_ROLE][:subtask_count]:
                assignment, subtask_count = await hub.claim(task.id), subtask_count - 1
                await hub.call("POST /a2a/privacy/subtask/execute", {"task_id": task.id}, dict)
                assert (await hub.complete(assignment.id, "Triggered.")).status == "completed"
            await hub.call("POST /a2a/events/poll", {"timeout_ms": 1000 if subtask_count else 0}, dict)


async def test_200_file_job_matches_node_and_leaks_no_plaintext_or_keys(
    hub_server, owner, state_directory, make_state_directory, start_command, caplog
):
    marker, worker, runner_directory = (
        "Qz7MarkerThatNoHubMayEverSee",
        hub_server.create_worker(),
        make_state_directory("runner"),
    )
    tool = f"{CSV_STATS_TOOL}const plain = run; run = (input) => ({{ ...plain(input), by: '{marker}' }});"
    inputs = [(f"{marker}-{n}.csv", generate_sales_csv(n, 20 + n % 30, marker)) for n in range(200)]
    caplog.set_level(logging.DEBUG, "covey")
    caplog.set_level(logging.DEBUG, "uvicorn")
    with run_recording_proxy(hub_server.url) as (url, traffic):
        publisher_fingerprint = identity.compute_fingerprint(identity.load_publisher_key(state_directory))
        runner = start_command(
            "runner",
            "--publisher",
            publisher_fingerprint,
            "--at-once",
            "2",
            config_directory=runner_directory,
            url=url,
            token=hub_server.create_user().token,
        )
        fingerprint = [runner.stdout.readline() for _ in range(2)][1].split()[-1]
        async with HubClient(url, owner.token) as hub:
            publisher, collector = Publisher(hub, state_directory, worker_timeout=60), OutcomeCollector()
            job = await publisher.submit(tool, inputs, fingerprint)
            await asyncio.gather(publisher.finish(job, collector), run_worker(url, worker, 20))
        runner.kill()
    worker.post("/a2a/worker/register", enabled=False)

    node_input = json.dumps([tool, [data.decode() for _, data in inputs]])
    expected_json = await asyncio.to_thread(
        subprocess.check_output,
        [require_program("node"), "-e", NODE_REFERENCE_SCRIPT],
        input=node_input.encode(),
    )
    assert collector.outcomes == [
        Outcome(name, r) for (name, _), r in zip(inputs, json.loads(expected_json), strict=True)
    ]
    assert collector.outcomes[0].result["by"] == collector.outcomes[0].result["columns"][3]["name"] == marker

    keys = JobKeys.from_master_key(job.master_key)
    secrets = [marker.encode(), job.master_key, keys.data, keys.logic, keys.result]
    private_keys = [
        bytes(identity.load_runner_key(runner_directory)),
        bytes(identity.load_publisher_key(state_directory)),
    ]
    hub_bytes = b"".join(
        [*read_all_files(hub_server.hub.state_directory.path), *traffic, caplog.text.encode()]
    )
    for observed_bytes in (
        hub_bytes,
        b"".join(read_all_files(runner_directory.path)) + runner.stderr.read().encode(),
    ):
        assert not [
            secret for secret in secrets for encoding in list_encodings(secret) if encoding in observed_bytes
        ]
    assert not [
        secret for secret in private_keys for encoding in list_encodings(secret) if encoding in hub_bytes
    ]
    # Positive control: the search finds what the hub should have, the title on disk and the manifest in
    # base64.
    assert b"Sealed job" in b"".join(read_all_files(hub_server.hub.state_directory.path))
    assert any(
        encoding in b"".join(traffic) for encoding in list_encodings(job.manifest.blob_hashes[7].encode())[2:]
    )

    assert owner.get_balance() == 800
    assert worker.get_earnings() == 140
    assert publisher.job_store.list_unfinished() == []


def read_all_files(directory):
    return [file.read_bytes() for file in Path(directory).rglob("*") if file.is_file()]


async def test_exceeded_limit_fails_only_the_affected_file(hub, state_directory):
    tool = """function run(input) {
      console.log("saw", input);
      if (input === "loop") for (;;);
      if (input === "oversized") return new ArrayBuffer(2 ** 30);
      if (input === "deep") return [run(input)];
      if (input === "broken") return input.x.y;
      return input;
    }"""
    inputs = {name: name.encode() for name in ("loop", "oversized", "deep", "broken", "fine")}
    loop, oversized, deep, broken, fine = await Publisher(
        hub, state_directory, Limits(timeout_seconds=2, max_concurrency=2)
    ).run(tool, inputs)
    assert loop.error == "The tool ran for more than 2 seconds."
    assert oversized.error == "The tool needed more than 512 MiB of memory."
    assert deep.error == "The tool recursed too deeply."
    assert (broken.error[:9], broken.log) == ("TypeError", "saw broken\n")
    assert fine == Outcome("fine", "fine", log="saw fine\n")


async def test_modified_and_swapped_blobs_are_rejected(hub_server, owner, state_directory):
    def modify_reply(route, reply):
        for order in reply.orders if isinstance(reply, Orders) else ():
            if order.position == 0:
                order.data_base64 = order.data_base64[:-1] + bytes([order.data_base64[-1] ^ 1])
            if order.position == 1:
                order.data_base64 = hub_server.hub.blob_store.read_blob(job.manifest.blob_hashes[2])

    async with TamperingClient(hub_server.url, owner.token, modify_reply) as hub:
        publisher, collector = Publisher(hub, state_directory), OutcomeCollector()
        await publisher.finish(
            job := await publisher.submit(UPPERCASE_TOOL, list(THREE_INPUTS.items())), collector
        )
    assert ["changed or swapped" in (outcome.error or "") for outcome in collector.outcomes] == [
        True,
        True,
        False,
    ]
    assert collector.outcomes[2].result == "C"


async def test_swapped_replayed_modified_or_dropped_results_are_detected(
    hub_server, owner, publisher, state_directory
):
    class Interrupted(JobObserver):
        def on_outcome(self, outcome, ciphertext):
            results.append(ciphertext)
            if outcome.file == "c":
                raise InterruptedError

    results = []
    for _ in range(2):
        with pytest.raises(InterruptedError):
            await publisher.finish(
                job := await publisher.submit(UPPERCASE_TOOL, list(THREE_INPUTS.items())), Interrupted()
            )
    earlier, (a, b, c) = results[:3], results[3:]
    for served_results in ([b, a, c], [a, a, c], earlier, [a, b, c[:-1] + bytes([c[-1] ^ 1])], [a, c], []):

        def modify_reply(route, reply, served_results=served_results):
            if isinstance(reply, Results):
                reply.results_base64 = served_results

        async with TamperingClient(hub_server.url, owner.token, modify_reply) as hub:
            with pytest.raises(IntegrityError):
                await Publisher(hub, state_directory).finish(job, JobObserver())
    await publisher.finish(job, collector := OutcomeCollector())
    assert [outcome.result for outcome in collector.outcomes] == ["A", "B", "C"]


async def test_substituted_runner_key_is_detected(hub_server, owner, state_directory):
    def modify_reply(route, reply):
        for runner in reply.runners if isinstance(reply, Runners) else ():
            runner.public_key = bytes(PrivateKey.generate().public_key)

    async with TamperingClient(hub_server.url, owner.token, modify_reply) as hub:
        key = {"public_key": bytes(PrivateKey.generate().public_key)}
        fingerprint = (await hub.call("POST /a2a/privacy/runner/register", key, dict))["fingerprint"]
        with pytest.raises(IntegrityError, match="another key"):
            await Publisher(hub, state_directory).run(UPPERCASE_TOOL, THREE_INPUTS, fingerprint)
        assert hub.routes[1:] == ["GET /a2a/privacy/runners"]


async def test_job_with_wrong_key_fails_and_is_refunded(owner, publisher):
    job = await publisher.submit(UPPERCASE_TOOL, list(THREE_INPUTS.items()))
    with pytest.raises(JobFailedError, match="could not open the keys"):
        await publisher.finish(replace(job, master_key=bytes(32)), JobObserver())
    assert (owner.get_balance(), publisher.job_store.list_unfinished()) == (1000, [])


async def test_interrupted_upload_resumes_without_source_files(hub_server, owner, state_directory, tmp_path):
    class Interrupted(JobObserver):
        def on_progress(self, stage, done, total):
            raise InterruptedError

    files = [tmp_path / f"{n}.txt" for n in range(4)]
    for file in files:
        file.write_text(file.stem * 2**20)
    async with TamperingClient(hub_server.url, owner.token, lambda *_: None) as hub:
        publisher, tool = Publisher(hub, state_directory), "const run = (input) => [input[0], input.length]"
        with pytest.raises(InterruptedError):
            await publisher.finish(await publisher.submit(tool, [(f.name, f) for f in files]), Interrupted())
        for file in files:
            file.unlink()
        hub.routes.clear()
        await publisher.finish(*publisher.job_store.list_unfinished(), collector := OutcomeCollector())
    assert [outcome.result for outcome in collector.outcomes] == [[str(n), 2**20] for n in range(4)]
    assert 0 < hub.routes.count("POST /a2a/privacy/blobs") < 4
    assert owner.get_balance() == 996


async def test_invalid_job_is_rejected_before_upload(publisher):
    for inputs, runner, error_pattern in [
        ({}, None, "from 1 to 10,000 files"),
        ({"big.csv": bytes(16 * 2**20 + 1)}, None, "big.csv is larger than 16 MiB"),
        (THREE_INPUTS, "0" * 64, "No runner 0+ is online"),
    ]:
        with pytest.raises(CoveyError, match=error_pattern):
            await publisher.run(UPPERCASE_TOOL, inputs, runner)
    assert publisher.job_store.list_unfinished() == []
