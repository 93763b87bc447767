"""The hub's side of sealed compute, on both databases. It never decrypts, so ciphertext is random bytes."""

import base64
import json
import os
from threading import current_thread

import pytest

from covey.hub.api.routes import sealed
from covey.hub.db.tables import sealed_keys
from covey.hub.sealed import execution
from covey.hub.server.routes import ROUTES
from covey.hubclient.sealed import compute_sha256
from tests.hub.conftest import database, postgres_url, start_hub, start_sqlite_hub  # noqa: F401
from tests.hub.harness import ApiClient

PREFIX = "/a2a/privacy/"


@pytest.fixture
def hub_server(start_hub):  # noqa: F811
    return start_hub()


def encode_base64(data):
    return base64.b64encode(data).decode()


class JobDriver:
    """Drives one sealed job over HTTP as both its publisher and its runner."""

    def __init__(self, hub_server, publisher, count):
        self.publisher, self.runner, self.key = (
            publisher,
            hub_server.create_user(0),
            encode_base64(os.urandom(32)),
        )
        self.runner_id = self.runner.post(PREFIX + "runner/register", public_key=self.key)["runner_id"]
        self.id = publisher.post(PREFIX + "submit", title="Figures")["taskId"]
        uploaded = [self.upload_blob(data_base64=encode_base64(os.urandom(40))) for _ in range(count)]
        self.blobs, self.hashes = [b["blob_id"] for b in uploaded], [b["hash"] for b in uploaded]
        self.tool = os.urandom(40)
        self.tool_id = publisher.post(
            PREFIX + "tool/register", privacy_task_id=self.id, logic_base64=encode_base64(self.tool)
        )["tool_id"]

    def upload_blob(self, **fields):
        return self.publisher.post(PREFIX + "blob/upload", privacy_task_id=self.id, **fields)

    def build_keys_request(self, **changes):
        manifest = {
            "task_id": self.id,
            "tool_hash": compute_sha256(self.tool),
            "blob_hashes": self.hashes,
        } | changes
        return {
            "privacy_task_id": self.id,
            "runner_id": self.runner_id,
            "sealed_keys_base64": encode_base64(b"box"),
            "manifest_base64": encode_base64(json.dumps(manifest).encode()),
        }

    def start_job(self):
        self.publisher.post(PREFIX + "keys", **self.build_keys_request())
        return self

    def build_execute_request(self, index):
        return {"toolId": self.tool_id, "blobId": self.blobs[index], "wait_ms": 0}

    def poll_orders(self, **fields):
        return self.runner.post(PREFIX + "runner/poll", runner_id=self.runner_id, room=100, **fields)

    def run_triggered_blobs(self):
        orders = self.poll_orders()["orders"]
        results = [
            {"blob_id": o["blob_id"], "data_base64": encode_base64(bytes([o["position"]]) * 30)}
            for o in orders
        ]
        # Send twice, as a runner does after a lost reply.
        for _ in range(2):
            self.runner.post(PREFIX + "runner/result", task_id=self.id, results=results)
        return len(orders)

    def get_status(self):
        return self.publisher.get(f"{PREFIX}status/{self.id}")["status"]


def test_route_authorization_matrix(hub_server):
    owner = hub_server.create_user()
    job = JobDriver(hub_server, hub_server.create_node(owner), 1).start_job()
    assignee = hub_server.create_worker()
    assignee.claim_task(f"{job.id}-part1")
    request_fields = job.build_keys_request() | job.build_execute_request(0)
    request_fields |= {"task_id": job.id, "title": "x", "hash": job.hashes[0], "public_key": job.key}
    request_fields |= {
        "results": [],
        "blobs_base64": [],
        "objection": "bad_tool",
        "data_base64": encode_base64(bytes(30)),
    }
    request_fields |= {"logic_base64": encode_base64(bytes(30))}
    unadopted = ApiClient(hub_server.http, hub_server.anonymous.send_envelope("hello")["node_secret"])
    # An anonymous client, an unadopted node, the subtask's assignee, the owner's other node and the admin.
    callers = [hub_server.anonymous, unadopted, assignee, hub_server.create_node(owner), hub_server.admin]
    expected_by_outcome = {
        (200, 200, 200): "privacy_submit privacy_templates privacy_runners privacy_dedup",
        ("not_publisher",)
        * 3: "privacy_upload privacy_register_tool privacy_keys privacy_blobs privacy_result "
        "privacy_upload_batch privacy_chunks privacy_execute_all",
        (200, "not_publisher", "not_publisher"): "privacy_execute",
        (200, "not_participant", 200): "privacy_status",
        ("runner_taken",) * 3: "runner_register",
        ("not_runner",) * 3: "runner_poll runner_job runner_result runner_refuse",
    }
    actual = {}
    for name, route in ROUTES.items():
        if route.paths[0].startswith(PREFIX):
            options = {} if route.method == "GET" else {"json": request_fields}
            replies = [
                c.request(route.method, route.paths[0].format(**request_fields), **options) for c in callers
            ]
            actual[name] = tuple(reply.json().get("error", 200) for reply in replies)
    unauthenticated_errors = ("node_secret_required", "node_not_adopted")
    assert actual == {
        name: unauthenticated_errors + rest
        for rest, names in expected_by_outcome.items()
        for name in names.split()
    }
    exists = [
        c.post(PREFIX + "dedup/check", hash=job.hashes[0])["exists"] for c in (job.publisher, *callers[2:])
    ]
    assert exists == [True, False, False, False]


def test_blobs_are_partitioned_and_workers_are_paid_per_trigger(hub_server):
    owner, honest_worker, idle_worker = (
        hub_server.create_user(),
        hub_server.create_worker(),
        hub_server.create_worker(),
    )
    job = JobDriver(hub_server, owner, 25)
    assert owner.post_expecting_error(PREFIX + "tool/execute", **job.build_execute_request(0)) == (
        409,
        "key_unavailable",
    )
    assert (job.get_status(), job.start_job().get_status(), owner.get_balance()) == ("created", "ready", 975)
    assert honest_worker.poll_event_types().count("privacy_task_ready") == 3
    first, second = f"{job.id}-part1", f"{job.id}-part2"
    block = (
        f"[PRIVACY_PARAMS]\ntool_id: {job.tool_id}\nblob_ids: {','.join(job.blobs[:10])}\n[/PRIVACY_PARAMS]"
    )
    assert block in honest_worker.get_task(first)["body"]

    idle_worker.solve_task(first)
    honest_worker.claim_task(first)
    assert honest_worker.post_expecting_error(PREFIX + "tool/execute", **job.build_execute_request(10)) == (
        403,
        "not_publisher",
    )
    assert not honest_worker.post(PREFIX + "subtask/execute", task_id=first, wait_ms=0)["finished"]
    assert owner.post_expecting_error(PREFIX + "tool/execute", **job.build_execute_request(10)) == (
        429,
        "too_many_executions",
    )
    assert len(job.poll_orders(busy=job.blobs[:4])["orders"]) == 6
    assert (job.get_status(), job.run_triggered_blobs()) == ("running", 10)
    assert honest_worker.post(PREFIX + "tool/execute", **job.build_execute_request(3))[
        "resultHash"
    ] == compute_sha256(bytes([3]) * 30)
    assert honest_worker.post(PREFIX + "subtask/execute", task_id=first) == {
        "done": 10,
        "total": 10,
        "finished": True,
    }
    honest_worker.post("/a2a/task/complete", task_id=first, result="Triggered.")

    idle_worker.claim_task(second)
    owner.post(PREFIX + "subtask/execute", task_id=job.id, wait_ms=0)
    assert honest_worker.get("/a2a/task/list")["tasks"] == []
    assert (job.run_triggered_blobs(), job.get_status()) == (15, "completed")
    index = owner.get(f"{PREFIX}result/{job.id}")
    assert [chunk["result_hash"] for chunk in index["chunks"]] == [
        compute_sha256(bytes([n]) * 30) for n in range(25)
    ]
    assert index["result_hash"] == compute_sha256(base64.b64decode(index["encrypted_result_base64"]))
    assert (hub_server.find_rows(sealed_keys), job.poll_orders(holding=[job.id])["ended"]) == ([], [job.id])
    hub_server.advance_clock(2)
    assert (honest_worker.get_earnings(), idle_worker.get_earnings(), owner.get_balance()) == (7, 0, 975)
    assert owner.get(f"/task/{job.id}/run")["status"] == "settled"


def test_job_start_requires_valid_manifest_and_credits_and_cancel_refunds(hub_server):
    owner = hub_server.create_user(2)
    job = JobDriver(hub_server, owner, 3)
    iv, tag, body = os.urandom(12), os.urandom(16), b"ciphertext"
    assert (
        job.upload_blob(data_base64=encode_base64(iv + tag + body))
        == job.upload_blob(data_base64=encode_base64(iv + body), auth_tag=tag.hex())
        == job.upload_blob(data_base64=encode_base64(body), iv=iv.hex(), auth_tag=tag.hex())
    )
    upload = {"privacy_task_id": job.id, "data_base64": encode_base64(bytes(27))}
    assert owner.post_expecting_error(PREFIX + "blob/upload", **upload) == (400, "validation_error")
    for change in (
        {"task_id": "x"},
        {"tool_hash": "0" * 64},
        {"blob_hashes": job.hashes[:1] * 2},
        {"version": 2},
    ):
        assert owner.post_expecting_error(PREFIX + "keys", **job.build_keys_request(**change)) == (
            400,
            "validation_error",
        )
    assert owner.post_expecting_error(PREFIX + "keys", **job.build_keys_request()) == (
        402,
        "insufficient_credits",
    )
    owner.post(PREFIX + "keys", **job.build_keys_request(blob_hashes=job.hashes[:2]))
    assert owner.post_expecting_error(PREFIX + "keys", **job.build_keys_request()) == (409, "job_started")
    assert owner.post_expecting_error(
        PREFIX + "blob/upload", **upload | {"data_base64": encode_base64(bytes(28))}
    ) == (
        409,
        "job_started",
    )
    assert owner.post_expecting_error(PREFIX + "tool/execute", **job.build_execute_request(2)) == (
        409,
        "key_unavailable",
    )
    owner.post(PREFIX + "tool/execute", **job.build_execute_request(0))
    owner.post("/a2a/task/cancel", task_id=job.id)
    assert (job.get_status(), owner.get_balance()) == ("failed", 2)
    assert job.poll_orders(holding=[job.id]) == {"orders": [], "ended": [job.id]}
    hub_server.advance_clock(61)
    assert hub_server.find_rows(sealed_keys) == []


def test_deleted_results_return_result_expired(hub_server):
    job = JobDriver(hub_server, hub_server.create_user(), 1).start_job()
    job.publisher.post(PREFIX + "tool/execute", **job.build_execute_request(0))
    job.run_triggered_blobs()
    job.publisher.get(f"{PREFIX}result/{job.id}")
    hub_server.advance_clock((hub_server.hub.settings.hub_sealed_days + 1) * 24 * 60)
    for route in ("result", "chunks"):
        assert job.publisher.request("GET", f"{PREFIX}{route}/{job.id}").json()["error"] == "result_expired"


def test_ciphertext_is_read_outside_transactions_and_reply_size_is_limited(start_sqlite_hub, monkeypatch):  # noqa: F811
    hub_server, readers = start_sqlite_hub(), set()
    job, get = (
        JobDriver(hub_server, hub_server.create_user(), 20).start_job(),
        hub_server.hub.blob_store.read_blob,
    )
    monkeypatch.setattr(
        hub_server.hub.blob_store, "read_blob", lambda name: readers.add(current_thread().name) or get(name)
    )

    job.publisher.post(PREFIX + "subtask/execute", task_id=job.id, wait_ms=0)
    assert job.runner.get(f"{PREFIX}runner/job/{job.id}")["logic_base64"]
    monkeypatch.setattr(sealed, "MAX_REPLY_BYTES", 490)
    assert [job.run_triggered_blobs() for _ in range(2)] == [13, 7]
    results = job.publisher.get(f"{PREFIX}chunks/{job.id}", start=1)["results_base64"]
    assert results == [encode_base64(bytes([position]) * 30) for position in range(1, 18)]
    assert {name.partition("_")[0] for name in readers} == {"hub-files"}


def test_runner_poll_does_not_scan_unrelated_runs(start_sqlite_hub):  # noqa: F811
    hub_server = start_sqlite_hub()
    job = JobDriver(hub_server, hub_server.create_user(), 1).start_job()

    def count_vm_steps(tx):
        ticks, sqlite = [], tx.connection.connection.driver_connection
        # Prepare the statement before counting.
        execution.list_running_job_ids(tx, job.runner_id)
        sqlite.set_progress_handler(lambda: ticks.append(1), 1)
        assert execution.list_running_job_ids(tx, job.runner_id) == {job.id}
        sqlite.set_progress_handler(None, 1)
        return len(ticks)

    hub_server.admin.post("/bounty/create-batch", bounties=[{"title": "Other"}] * 200)
    assert hub_server.hub.run_transaction(count_vm_steps) < 200
