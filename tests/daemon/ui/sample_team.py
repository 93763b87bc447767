"""An invented team at work on a repository, for the pages' audit and the screenshot in the docs."""

import contextlib
import datetime
import itertools
import time

from covey.operations import table
from covey.operations.delivery import RecordAttempt, RecordMerges, SuspendTask
from covey.operations.supervision import RequestPermission
from covey.operations.usage import RecordUsage
from covey.protocol.delivery import GitState, MergeRecord
from covey.protocol.usage import AttemptRecord, Usage
from tests.support.repositories import commit_files, create_repository, run_git

# Each task's id, title, dependencies, agent and fate.
TASKS = [
    ("cart-schema", "Store carts in their own table", "", "claude", "merged"),
    ("money-type", "Replace float prices with a Money type", "", "codex", "merged"),
    ("flaky-login", "Fix the flaky sign-in test", "", "gemini", "merged"),
    ("node-26", "Upgrade the build to Node.js 26", "", "codex", "merged"),
    ("cart-api", "Add, change and remove cart items", "cart-schema", "claude", "unmerged"),
    ("tax-rates", "Look up tax rates by region", "money-type", "codex", "unmerged"),
    ("ci-cache", "Cache dependencies in CI", "", "gemini", "protected"),
    ("coupons", "Apply coupon codes to a cart", "cart-api", "claude", "question"),
    ("old-orders", "Backfill totals of old orders", "money-type", "codex", "failed"),
    ("payments", "Take card payments at checkout", "cart-api tax-rates", "claude", "running"),
    ("addresses", "Validate shipping addresses", "cart-api", "codex", "running"),
    ("images", "Resize product images on upload", "", "gemini", "permission"),
    ("receipts", "Email a receipt after payment", "payments", "", "open"),
    ("refunds", "Refund an order from the admin page", "payments", "", "open"),
    ("checkout-e2e", "Test checkout from cart to receipt", "receipts coupons addresses", "", "open"),
    ("search-typos", "Tolerate typos in product search", "", "", "open"),
]
_QUESTION = "Can two coupons apply to one cart? The schema allows it, but the FAQ says one per order."
_PROGRESS = {"payments": "Handling declined cards", "addresses": "Writing tests for postcodes"}


@contextlib.contextmanager
def run_sample_team(machine, suffix=""):
    """Fill the node of `machine`, whose agents stay attached until the exit. Each text ends with `suffix`."""
    machine.cwd = create_repository(machine.cwd / "storefront", {"README.md": "A shop.\n"})
    machine.run_command("init", "--check", "true", "--yes")
    machine.start_node()
    with contextlib.ExitStack() as stack:
        user = stack.enter_context(machine.open_client("human", is_user=True))
        agents = {}
        for name in ("claude", "codex", "gemini"):
            agents[name] = stack.enter_context(machine.open_client(name, attach=True, is_worker=True))
            agents[name].call(table.AnnounceSelf(role="worker" + suffix))
        for index, (task_id, title, deps, agent_name, fate) in enumerate(TASKS):
            priority = 7 if "payments" in (task_id, deps) else 5
            user.call(
                table.CreateTask(task_id=task_id, title=title + suffix, deps=deps.split(), priority=priority)
            )
            if agent_name:
                agents[agent_name].call(table.ClaimTask(task_id=task_id))
                record = _build_attempt(index, agent_name, is_finished=fate in ("merged", "unmerged"))
                agents[agent_name].call(
                    RecordUsage(task_id=task_id, attempt_id=f"{index:016x}", record=record)
                )
                _apply_fate(machine, agents[agent_name], task_id, fate, suffix)
        yield


def _build_attempt(index, agent_name, is_finished):
    ages = itertools.islice(range(index % 4, 14), 0, None, 1 + index % 3) if is_finished else [0]
    days = {}
    for age in ages:
        cost_usd = round(0.12 + (7 * index + 5 * age) % 11 / (14 if is_finished else 6), 2)
        usage = Usage(round(cost_usd * 412_337), round(cost_usd * 9_871), cost_usd)
        days[str(datetime.date.today() - datetime.timedelta(age))] = usage
    return AttemptRecord(started_at=round(time.time() * 1000), agent=agent_name, days=days)


def _apply_fate(machine, agent, task_id, fate, suffix):
    if fate == "running":
        agent.call(table.UpdateTask(task_id=task_id, progress=_PROGRESS[task_id] + suffix))
    elif fate == "question":
        agent.call(SuspendTask(task_id=task_id, question=_QUESTION + suffix))
    elif fate == "permission":
        description = "run `npm install sharp`" + suffix
        agent.call(RequestPermission(task_id=task_id, digest="0" * 16, description=description))
    elif fate == "failed":
        reason = "orders.test.ts: expected 19.99, but got 19.98" + suffix
        agent.call(table.FailTask(task_id=task_id, reason=reason, requeue=False))
    else:
        base = run_git(machine.cwd, "rev-parse", "HEAD")
        commit = commit_files(machine.cwd, {f"{task_id}.ts": ""}, task_id)
        agent.call(table.CompleteTask(task_id=task_id, result="Done"))
        agent.call(RecordAttempt(task_id=task_id, git=GitState(commit, f"covey/{task_id}", base=base)))
        records = {
            "merged": MergeRecord("merged", commit, "main", commit),
            "protected": MergeRecord("needs_approval", commit, detail=".github/workflows/ci.yml"),
        }
        if fate in records:
            agent.call(RecordMerges(records={task_id: records[fate]}))
