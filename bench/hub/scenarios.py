"""Scenarios for the routes that need or consume prepared state, so that each does its real work.

`call(name, client, **fields)` calls a route and returns its response. `node` is a worker of `owner`.
"""

import os
import secrets

from covey.hub.conversions import HOUR, format_time
from covey.hub.db.tables import assignments
from covey.hub.identity import users
from tests.hub.harness import build_bundle
from tests.sealed.test_hub import JobDriver, encode_base64

BOUNTY = {"title": "Tune a query", "signals": "sql", "amount": 1, "strategy": "single"}
RESULT = {"result": "Add an index."}
PARTS = [{"title": "Measure", "body": "Time it."}, {"title": "Tune", "body": "Make it fast."}]
BATCH_SIZE = 10
BLOB_BYTES = 10_000


def exercise_bounties(call, hub_server, owner, node):
    task = {"task_id": call("bounty_create", owner, **BOUNTY)["task_id"]}
    call("task_claim", node, **task)
    call("task_commitment", node, **task, deadline=format_time(hub_server.hub.clock() + HOUR))
    call("task_complete", node, **task, **RESULT)
    call("bounty_reject", owner, **task, feedback="Say which.")
    node.solve_task(task["task_id"])
    call("bounty_accept", owner, **task)

    task = {"task_id": owner.create_bounty(**BOUNTY)}
    node.claim_task(task["task_id"])
    call("task_release", node, **task)
    task = {"task_id": owner.create_bounty(**BOUNTY)}
    node.claim_task(task["task_id"])
    call("task_decompose", node, **task, subtasks=[{"title": "Half", "weight": 0.4}] * 2)
    call("task_inject", owner, **task, instruction="Mind the writes.")
    call("task_cancel", owner, **task)

    goal = owner.submit_goal(1, strategy="pdri", confirm_plan=True)
    (planning,) = owner.get_run(goal)["steps"]
    node.solve_task(planning["task_id"], {"subtasks": PARTS})
    call("swarm_plan", owner, task_id=goal)


def exercise_batches(call, hub_server, owner, node):
    call("bounty_create_batch", owner, bounties=[BOUNTY] * BATCH_SIZE)
    claimed_tasks = call("task_claim_batch", node, limit=BATCH_SIZE)["tasks"]
    results = [{"task_id": task["task_id"], **RESULT} for task in claimed_tasks]
    assert not call("task_complete_batch", node, results=results)["refused"]


def exercise_worker_pool(call, hub_server, owner, node):
    for final_route, fields in (("work_complete", RESULT), ("work_fail", {}), ("work_release", {})):
        assignment_id = call("work_claim", node, task_id=owner.create_bounty(**BOUNTY))["id"]
        # Simulate a pushed assignment, which would require a webhook.
        hub_server.hub.run_transaction(
            lambda tx, assignment_id=assignment_id: assignments.update_row(
                tx, assignments.require_row(tx, assignment_id), state="pending"
            )
        )
        call("work_accept", node, assignment_id=assignment_id)
        call(final_route, node, assignment_id=assignment_id, **fields)


def exercise_sessions(call, hub_server, owner, node):
    host, cards = hub_server.create_node(owner), [{"title": part["title"]} for part in PARTS]
    session = {"session_id": host.post("/a2a/session/create", title="Tune")["session_id"]}
    leader = node if call("session_join", node, **session)["orchestrator"] == node.id else host
    board = call("session_board_update", node, **session, add_tasks=cards)
    first, second = (card["task_id"] for card in board["tasks"])
    call("session_orchestrate", leader, **session, reassign={"task_id": second, "to_node_id": node.id})
    call("trace_batch", node, traces=[session | {"trace_type": "note"}] * BATCH_SIZE)
    call("session_submit", node, **session, task_id=first, **RESULT)
    call("session_leave", node, **session)


def exercise_pipelines(call, hub_server, owner, node):
    # A unique skill, so that the steps are assigned to this node.
    skill = secrets.token_hex(4)
    node.post("/a2a/heartbeat", worker_domains=[skill])
    steps = [{"role": role, "capabilities": [skill]} for role in ("measure", "tune")]
    pipeline = call("pipeline_create", owner, name="Tune", steps=steps)
    call("pipeline_advance", node, pipeline_id=pipeline["pipeline_id"], **RESULT)


def exercise_mailbox(call, hub_server, owner, node):
    reader = hub_server.create_node(owner)
    outgoing = {"type": "dm", "payload": {"recipient_node_id": reader.id, "content": "Hello"}}
    call(
        "mailbox_outbound",
        node,
        messages=[outgoing | {"id": secrets.token_hex(8)} for _ in range(BATCH_SIZE)],
    )
    inbox = call("mailbox_inbound", reader)
    call("mailbox_ack", reader, message_ids=[message["id"] for message in inbox["messages"]])


def exercise_assets(call, hub_server, owner, node):
    published = build_bundle(f"Fault{secrets.token_hex(4)}")
    call("publish", node, assets=published)
    capsule = {"target_asset_id": published[1]["asset_id"]}
    call("report", hub_server.create_node(owner), **capsule, validation_report={"overall_ok": True})
    call("revoke", node, **capsule)


def exercise_memberships(call, hub_server, owner, node):
    call("agent_adopt", owner, claim_code=call("hello", hub_server.anonymous)["payload"]["claim_code"])
    invitation = hub_server.hub.run_transaction(
        lambda tx: users.issue_token(tx, users.get_user(tx, "admin"), "join")
    )
    call("machine_join", hub_server.anonymous, join_token=invitation)
    user = hub_server.create_user()
    member = {"org_id": call("org_create", owner, name="Tuners")["org_id"], "user_id": user.id}
    for response in ("org_invitation_decline", "org_invitation_accept"):
        call("org_appoint", owner, **member, role="member")
        call(response, user, org_id=member["org_id"])
    call("org_remove", owner, **member)
    call("org_invite", owner, **member)
    call("org_delete", owner, org_id=member["org_id"])
    call("user_create", owner, name=f"user-{secrets.token_hex(4)}")
    call("agent_remove", owner, agent_id=hub_server.create_node(owner).id)


def exercise_recipes(call, hub_server, owner, node):
    recipe = owner.post("/a2a/recipe", title="Tune", steps=PARTS)
    call("recipe_delete", owner, recipe_id=recipe["recipe_id"])


def exercise_interrupted_goals(call, hub_server, owner, node):
    goal_id = owner.submit_goal(0, strategy="pdri", subtasks=PARTS[:1])
    step_id = f"{goal_id}-part-01"
    call("work_ask", node, assignment_id=node.claim_task(step_id)["assignment_id"], question="Which?")
    call("swarm_answer", owner, task_id=step_id)
    node.post("/a2a/work/fail", assignment_id=node.claim_task(step_id)["assignment_id"], is_final=True)
    call("swarm_retry", owner, task_id=goal_id)
    owner.post("/a2a/task/cancel", task_id=goal_id)
    call("swarm_delete", owner, task_id=goal_id)

    goal_id = owner.submit_goal(0, strategy="pdri", repository={"project": ["0" * 16], "base": "0" * 40})
    call("repository_base", owner, task_id=goal_id)
    owner.post("/a2a/task/cancel", task_id=goal_id)


def exercise_sealed_jobs(call, hub_server, owner, node):
    """The hub never decrypts, so random bytes serve as ciphertext."""
    job = JobDriver(hub_server, owner, 0)
    runner, job.id = job.runner, call("privacy_submit", owner, title="Figures")["taskId"]
    call("runner_register", runner, public_key=job.key)
    task, job_fields = {"task_id": job.id}, {"privacy_task_id": job.id}
    first, *rest = (encode_base64(os.urandom(BLOB_BYTES)) for _ in range(1 + BATCH_SIZE))
    call("privacy_upload", owner, **job_fields, data_base64=first)
    call("privacy_upload_batch", owner, **job_fields, blobs_base64=rest)
    call("privacy_register_tool", owner, **job_fields, logic_base64=encode_base64(job.tool))
    blobs = call("privacy_blobs", owner, **task)["blobs"]
    job.blobs, job.hashes = [blob["blob_id"] for blob in blobs], [blob["hash"] for blob in blobs]
    call("privacy_dedup", owner, hash=job.hashes[0])
    call("privacy_keys", owner, **job.build_keys_request())
    call("privacy_execute", owner, **job.build_execute_request(0))
    call("privacy_execute_all", owner, **task, wait_ms=0)
    call("runner_job", runner, **task)
    orders = call("runner_poll", runner, runner_id=job.runner_id, room=len(blobs))["orders"]
    results = [
        {"blob_id": order["blob_id"], "data_base64": encode_base64(os.urandom(BLOB_BYTES))}
        for order in orders
    ]
    call("runner_result", runner, **task, results=results)
    for name in ("privacy_status", "privacy_chunks", "privacy_result"):
        call(name, owner, **task)
    rejected_job = JobDriver(hub_server, owner, 1).start_job()
    call("runner_refuse", rejected_job.runner, task_id=rejected_job.id, objection="bad_tool")


SCENARIOS = (
    exercise_batches,
    exercise_bounties,
    exercise_worker_pool,
    exercise_sessions,
    exercise_pipelines,
    exercise_mailbox,
    exercise_assets,
    exercise_memberships,
    exercise_recipes,
    exercise_interrupted_goals,
    exercise_sealed_jobs,
)
