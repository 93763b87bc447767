"""A real hub on a loopback port, with an adjustable clock, and API clients for it."""

import asyncio
import contextlib
import secrets
import threading
from collections import Counter

import httpx2

from covey.config.hub_settings import HubSettings
from covey.config.state_directory import StateDirectory
from covey.hub.admin import retention
from covey.hub.core import jobs
from covey.hub.core.hub import get_time_ms
from covey.hub.db import tables
from covey.hub.identity import users
from covey.hub.server.assembly import create_hub
from covey.hub.server.main import HubServer
from covey.hubclient.assets import compute_asset_id

MINUTE = 60_000


def build_envelope(message_type, payload, sender=None):
    head = {
        "protocol": "gep-a2a",
        "protocol_version": "1.0.0",
        "message_type": message_type,
        "sender_id": sender,
    }
    return head | {
        "message_id": secrets.token_hex(8),
        "timestamp": "2026-01-01T00:00:00Z",
        "payload": payload,
    }


def build_bundle(topic="DiskFull", **capsule):
    assets = [
        {"type": "Gene", "category": "repair", "signals_match": [topic], "summary": f"A way to fix {topic}"},
        {
            "type": "Capsule",
            "trigger": [topic],
            "summary": f"Fixed {topic} by rotating the logs first",
            "confidence": 0.9,
            "blast_radius": {"files": 1, "lines": 10},
            "env_fingerprint": {},
            "outcome": {"status": "success", "score": 0.9},
            "content": "Rotate the logs. " * 5,
            **capsule,
        },
    ]
    return [asset | {"asset_id": compute_asset_id(asset)} for asset in assets]


class ApiClient:
    """Calls the hub as one user or node."""

    def __init__(self, http, token=None, id=None):  # noqa: A002
        self.http, self.token, self.id = http, token, id

    def request(self, method, path, headers=None, **options):
        bearer = {"authorization": f"Bearer {self.token}"} if self.token else {}
        return self.http.request(method, path, headers=bearer | (headers or {}), **options)

    def request_json(self, method, path, **options):
        response = self.request(method, path, **options)
        assert response.status_code == 200, response.text
        return response.json()

    def get(self, path, **query):
        return self.request_json("GET", path, params=query)

    def post(self, path, **body):
        return self.request_json("POST", path, json=body)

    def put(self, path, **body):
        return self.request_json("PUT", path, json=body)

    def send_envelope(self, kind, **payload):
        return self.post(f"/a2a/{kind}", **build_envelope(kind, payload, self.id))["payload"]

    def post_expecting_error(self, path, **body):
        response = self.request("POST", path, json=body)
        assert set(response.json()["correction"]) >= {"problem", "fix"}
        return response.status_code, response.json()["error"]

    def create_bounty(self, amount=100, title="Fix the build", **fields):
        return self.post("/bounty/create", title=title, amount=amount, **fields)["task_id"]

    def submit_goal(self, amount=100, title="Write the report", **fields):
        return self.post("/task/swarm-submit", title=title, amount=amount, **fields)["task_id"]

    def get_run(self, task, **query):
        return self.get(f"/task/{task}/run", **query)

    def list_open_tasks(self):
        return self.get("/a2a/task/list")["tasks"]

    def get_event_payloads(self, event_type):
        """Return the payloads of all this node's events of `event_type`."""
        events = self.post("/a2a/events/poll", timeout_ms=0, after=0, limit=500)["events"]
        return [event["payload"] for event in events if event["type"] == event_type]

    def claim_task(self, task):
        return self.post("/a2a/task/claim", task_id=task)

    def solve_task(self, task, result="done"):
        self.claim_task(task)
        return self.post("/a2a/task/complete", task_id=task, result=result)

    def split_task(self, task, *weights, **fields):
        self.claim_task(task)
        parts = [{"title": f"Part {number}", "weight": weight} for number, weight in enumerate(weights)]
        reply = self.post("/a2a/task/propose-decomposition", task_id=task, subtasks=parts, **fields)
        return [part["task_id"] for part in reply["subtasks"]]

    def get_task(self, task):
        return self.get(f"/a2a/task/{task}")

    def poll_event_types(self):
        return [event["type"] for event in self.post("/a2a/events/poll", timeout_ms=0)["events"]]

    def add_org_member(self, org_id, user, role="member"):
        """Invite `user` to `org_id`, and accept on their behalf."""
        self.post(f"/org/{org_id}/members", user_id=user.id, role=role)
        user.post(f"/account/invitations/{org_id}/accept")

    def get_earnings(self):
        return self.get(f"/account/agents/{self.id}/cost")["total_earned"]

    def get_balance(self):
        return self.get("/account")["credit_balance"]


class HubHarness:
    """A running hub, with helpers that create clients and inspect its database."""

    def __init__(self, hub, url, http):
        self.hub, self.url, self.http = hub, url, http
        self.anonymous = ApiClient(http)
        self.admin = ApiClient(
            http, hub.run_transaction(lambda tx: users.issue_token(tx, users.get_user(tx, "admin"), "user"))
        )

    def create_user(self, amount=1000, *, is_admin=False):
        def insert_user(tx):
            user = users.create_user(tx, f"u{secrets.token_hex(4)}", is_admin=is_admin)
            users.grant_credits(tx, user, amount * 100)
            return ApiClient(self.http, users.issue_token(tx, user, "user"), user.id)

        return self.hub.run_transaction(insert_user)

    def create_node(self, owner=None, **hello):
        """Create a node adopted by `owner`, or else by a new user."""
        welcome = self.anonymous.send_envelope(
            "hello", join_token=(owner or self.create_user(0)).token, **hello
        )
        return ApiClient(self.http, welcome["node_secret"], welcome["your_node_id"])

    def create_worker(self, owner=None, max_load=1, domains=(), **hello):
        node = self.create_node(owner, **hello)
        node.post("/a2a/worker/register", max_load=max_load, domains=domains)
        return node

    def advance_clock(self, minutes):
        """Advance the clock by `minutes`, and run the timers that become due."""
        self.hub.clock.offset_ms += round(minutes * MINUTE)
        due = tables.jobs.c.due_at <= self.hub.clock()
        while self.hub.run_transaction(
            lambda tx: jobs.run_next_timer(tx) or tables.jobs.find_rows(tx, due, queue="timers")
        ):
            pass
        self.hub.notifier.publish_topics(dict.fromkeys(jobs.QUEUES, 0))

    def sweep_blobs(self):
        asyncio.run(retention.sweep_blobs(self.hub))

    def find_rows(self, repository, **filters):
        return self.hub.run_transaction(lambda tx: repository.find_rows(tx, **filters), write=False)

    def check_ledger(self):
        """Assert that balances match the transfers, none is overdrawn, and each escrow is paid out exactly
        once.
        """
        # The hub is still running, so the rows agree only if no transfer was made while they were read.
        transfers, previous_count = self.find_rows(tables.transfers), None
        while len(transfers) != previous_count:
            balances = {row.subject: row.value for row in self.find_rows(tables.counts, name="balance")}
            runs = self.find_rows(tables.runs)
            previous_count, transfers = len(transfers), self.find_rows(tables.transfers)
        replayed, paid_out, escrowed, refunded = Counter(), Counter(), Counter(), Counter()
        for transfer in transfers:
            replayed.update({transfer.source: -transfer.cents, transfer.target: transfer.cents})
            paid_out[transfer.source] += transfer.cents
            escrowed[transfer.target] += transfer.cents
            refunded[transfer.source] += transfer.cents * (transfer.reason == "refund")
        assert Counter(balances) == replayed
        assert sum(balances.values()) == 0
        assert all(cents >= 0 for account, cents in balances.items() if account != "mint")
        for run in runs:
            is_active = run.status in ("running", "awaiting_acceptance")
            # A retry puts the refund back into escrow.
            redeposited = escrowed[run.id] - run.bounty
            advanced = sum(advance.cents for advance in run.advances)
            assert (balances.get(run.id, 0), paid_out[run.id] - redeposited) == (
                (run.bounty - advanced, advanced) if is_active else (0, run.bounty)
            )
            assert redeposited <= refunded[run.id]
        assert not [
            job for job in self.find_rows(tables.jobs, queue="timers") if job.attempts and job.id != job.kind
        ]


class OffsetClock:
    """The wall clock plus an adjustable offset."""

    offset_ms = 0

    def __call__(self):
        return get_time_ms() + self.offset_ms


@contextlib.contextmanager
def run_hub(directory, database, **settings):
    hub = create_hub(
        StateDirectory(directory),
        HubSettings(hub_port=0, hub_database=database, **{"hub_embeddings": "off"} | settings),
        OffsetClock(),
    )
    with contextlib.closing(hub):
        server = HubServer(hub)
        thread = threading.Thread(target=server.run)
        thread.start()
        try:
            with httpx2.Client(base_url=server.url, verify=False, trust_env=False, timeout=30) as http:
                hub_server = HubHarness(hub, server.url, http)
                hub_server.anonymous.get("/health")
                yield hub_server
        finally:
            server.should_exit = True
            thread.join(20)
