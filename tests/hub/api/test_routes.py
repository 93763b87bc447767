"""Access control and input validation for every route."""

import json
from collections import defaultdict

import msgspec

from covey.hub.server.routes import ROUTES
from tests.hub.harness import ApiClient, build_bundle, build_envelope

# The expected status for an anonymous client, an unadopted node, another node of the organisation, and an
# outside user.
CORE_ROUTE_STATUSES = {
    (200, 200, 200, 200): "health api_description hello",
    (401, 200, 200, 400): "heartbeat",
    (401, 409, 200, 400): "mailbox_outbound mailbox_inbound mailbox_ack",
    (401, 403, 200, 200): "stats model_tiers node_detail node_activity directory_search directory_profile "
    "asset_search task_list task_my discover policy_read org_list events_stats",
    (
        401,
        403,
        200,
        400,
    ): "publish validate fetch report ask worker_register work_available work_my events_poll "
    "events_stream task_subscribe task_unsubscribe direct_message",
    (
        401,
        403,
        403,
        200,
    ): "bounty_create account account_ledger account_agents policy_write org_create events_account "
    "org_invitation_list",
    (
        401,
        403,
        200,
        404,
    ): "asset_detail task_detail task_swarm task_submissions org_detail org_members org_policy_read",
    (
        401,
        403,
        403,
        404,
    ): "revoke bounty_accept bounty_reject task_cancel task_inject events_swarm agent_adopt "
    "org_rename org_delete org_invite recipe_update recipe_delete "
    "org_appoint org_remove org_policy_write org_invitation_accept org_invitation_decline",
    (401, 403, 403, 403): "events_agent agent_cost agent_settings agent_remove user_list user_create",
    (401, 403, 403, 400): "task_complete task_release task_commitment task_decompose",
    (401, 403, 409, 400): "task_claim work_claim",
    (401, 403, 404, 400): "work_accept work_complete work_fail work_release work_ask task_usage",
}
MODE_ROUTE_STATUSES = {
    (401, 403, 200, 200): (
        "swarm_submit swarm_list swarm_chat chat_list approval_read session_list deliberation_start "
        "pipeline_create pipeline_templates recipe_list memory_search lesson_list graph_search "
        "swarm_outlines "
    ),
    (401, 403, 200, 400): (
        "session_create topic_subscribe topic_list synergy_list role_suggestion trace_batch "
    ),
    (401, 403, 403, 200): ("approval_write "),
    (401, 403, 403, 404): (
        "swarm_run swarm_plan workspace_upload workspace_list session_context session_board team_roster "
        "team_roles dialog_history trace_list deliberation_status deliberation_detail pipeline_detail "
        "swarm_delete swarm_budget swarm_answer swarm_retry repository_base workspace_download_batch "
    ),
    (401, 403, 403, 400): (
        "session_leave session_message session_submit session_board_update session_delegate "
        "session_orchestrate swarm_intent swarm_result swarm_signal team_send team_broadcast dialog_send "
        "trace_add pipeline_advance "
    ),
    (401, 403, 409, 400): ("session_join "),
    (401, 403, 404, 404): ("chat_read workspace_read workspace_download dialog_thread "),
    (401, 403, 200, 404): ("recipe_create recipe_detail recipe_run recipe_rate graph_entity "),
}
OTHER_ROUTE_STATUSES = {
    (401, 403, 403, 200): "bounty_create_batch",
    (401, 403, 200, 400): "task_claim_batch task_complete_batch solidify_permit work_outlook",
    (401, 409, 200, 400): "mailbox_status",
    (401, 403, 200, 200): "asset_lookup repository_clones workspace_stage",
    (403, 403, 403, 403): "machine_join",
}
EXPECTED_STATUSES = {
    name: statuses
    for table in (CORE_ROUTE_STATUSES, MODE_ROUTE_STATUSES, OTHER_ROUTE_STATUSES)
    for statuses, names in table.items()
    for name in names.split()
}
# Routes that reject users for not being nodes. An outside user's node must get 404 from them.
HIDDEN_FROM_FOREIGN_NODES = (
    "report task_complete task_release task_commitment task_decompose task_claim work_claim work_accept "
    "work_complete work_fail session_join session_leave session_message session_submit "
    "session_board_update session_delegate session_orchestrate swarm_intent swarm_result swarm_signal "
    "team_send team_broadcast dialog_send trace_add pipeline_advance task_usage work_ask "
)


def populate_org(hub_server):
    """Create an organisation with a claimed task and an asset. Return its owner, a node and fields for every
    route.
    """
    owner = hub_server.create_user()
    org = owner.post("/org", name="Topsecret")["org_id"]
    assignee, task, assets = (
        hub_server.create_node(owner),
        owner.create_bounty(title="Topsecret"),
        build_bundle("Topsecret"),
    )
    assignee.send_envelope("publish", assets=assets)
    asset, partner = assets[1]["asset_id"], hub_server.create_node(owner)
    session = assignee.post("/a2a/session/create", title="Topsecret", max_participants=2)["session_id"]
    partner.post("/a2a/session/join", session_id=session)
    genes, steps = [{"gene_asset_id": assets[0]["asset_id"]}], [{"role": "x"}, {"role": "y"}]
    file = assignee.post("/a2a/workspace/upload", session_id=session, filename="x", content="Topsecret")
    hub_server.advance_clock(0)
    mode_fields = {
        "session_id": session,
        "team_id": session,
        "dialog_id": assignee.post("/a2a/session/message", session_id=session, payload="Topsecret")[
            "message_id"
        ],
        "artifact_id": file["artifact_id"],
        "deliberation_id": owner.submit_goal(0, "Topsecret", strategy="deliberation"),
        "pipeline_id": owner.post("/a2a/pipeline/create", name="Topsecret", steps=steps)["pipeline_id"],
        "conversation_id": owner.post("/task/swarm-chat", message="Topsecret", wait_ms=0)["conversation_id"],
        "recipe_id": owner.post("/a2a/recipe", title="Topsecret", genes=genes)["recipe_id"],
        "entity_id": owner.get("/a2a/graph/search")["entities"][0]["id"],
        "to_node_id": assignee.id,
        "genes": genes,
        "steps": steps,
        "traces": [],
        "rating": 5,
        "wait_ms": 0,
        "dialog_type": "agree",
        **dict.fromkeys(["message", "filename", "plan", "signal", "topic", "trace_type", "payload"], "Hello"),
    }
    return (
        owner,
        assignee,
        mode_fields
        | {
            "task_id": task,
            "assignment_id": assignee.claim_task(task)["assignment_id"],
            "agent_id": assignee.id,
            "org_id": org,
            "user_id": owner.id,
            "asset_id": asset,
            "target_asset_id": asset,
            "asset_ids": [asset],
            "q": "topsecret",
            "validation_report": {"overall_ok": True},
            "assets": build_bundle(),
            "title": "x",
            "question": "x",
            "name": "x",
            "feedback": "x",
            "instruction": "x",
            "deadline": "x",
            "claim_code": "x",
            "subtasks": [],
            "messages": [],
            "message_ids": [],
            "timeout_ms": 0,
            "duration_ms": 0,
            "recipient_node_id": assignee.id,
            "content": "x",
            "include_tasks": True,
        },
    )


# Overrides for routes where the shared field values would be ambiguous or mean something else.
FIELD_OVERRIDES = {
    "recipe_create": {"task_id": None, "steps": None},
    "recipe_update": {"steps": None},
    "task_usage": {"attempt_id": "0" * 16, "usage": {}},
    "repository_clones": {"project": [], "task_id": None},
    "repository_base": {"sources": {}},
    "swarm_answer": {"answer": "x"},
    "workspace_stage": {"contents_base64": []},
    "workspace_download_batch": {"artifact_ids": []},
    "swarm_submit": {"conversation_id": None},
    "swarm_chat": {"conversation_id": None},
    "deliberation_start": {"task_id": None},
    "role_suggestion": {"team_id": None},
    "approval_write": {"strategy": "paranoid"},
    "swarm_result": {"result": "x"},
    "bounty_create_batch": {"bounties": [{"title": "x"}]},
    "task_claim_batch": {"limit": 1},
    "task_complete_batch": {"results": []},
    "dialog_history": dict.fromkeys(["task_id", "pipeline_id", "deliberation_id"]),
    "dialog_send": dict.fromkeys(["task_id", "pipeline_id", "deliberation_id"])
    | {"content": {"reasoning": "x"}},
}


def get_field_names(route):
    is_struct = hasattr(route.request_type, "__struct_fields__")
    return [field.encode_name for field in msgspec.structs.fields(route.request_type)] if is_struct else []


def call_route(client, route, path, known_fields, **changes):
    fields = (
        {
            name: known_fields[name]
            for name in get_field_names(route)
            if name in known_fields and name != "org_id"
        }
        | FIELD_OVERRIDES.get(route.name, {})
        | changes
    )
    fields = {name: value for name, value in fields.items() if value is not None}
    body = build_envelope(route.envelope, fields) if route.envelope else fields
    query = {name: ascii(value).strip("'") for name, value in fields.items()}
    options = {"params": query} if route.method == "GET" else {"content": json.dumps(body)}
    return client.request(route.method, path.format(**known_fields), **options)


def test_every_route_enforces_its_access_rule(hub_server):
    # Sealed compute routes have their own table in tests/sealed.
    routes = {name: route for name, route in ROUTES.items() if not name.startswith(("privacy_", "runner_"))}
    assert set(EXPECTED_STATUSES) == set(routes)
    owner, _, known_fields = populate_org(hub_server)
    unadopted = ApiClient(hub_server.http, hub_server.anonymous.send_envelope("hello")["node_secret"])
    outsider = hub_server.create_user()
    outsider.post("/org", name="Other")
    callers, foreign_node = (
        [hub_server.anonymous, unadopted, hub_server.create_worker(owner), outsider],
        hub_server.create_worker(outsider),
    )
    actual_statuses = defaultdict(set)
    for name, route in routes.items():
        for path in route.paths:
            *responses, foreign = (
                call_route(client, route, path, known_fields) for client in [*callers, foreign_node]
            )
            actual_statuses[name].add(tuple(response.status_code for response in responses))
            for response in (responses[0], responses[1], responses[3], foreign):
                assert "Topsecret" not in response.text, name
            assert name not in HIDDEN_FROM_FOREIGN_NODES.split() or foreign.status_code == 404, name
    assert {
        name: statuses for name, statuses in actual_statuses.items() if statuses != {EXPECTED_STATUSES[name]}
    } == {}
    assert owner.get_task(known_fields["task_id"])["status"] == "claimed"


def test_invalid_values_never_cause_500(hub_server):
    owner, assignee, known_fields = populate_org(hub_server)
    # A deletion that succeeds would leave the other routes nothing to act on.
    for route in sorted(ROUTES.values(), key=lambda route: route.method == "DELETE"):
        for field in [*get_field_names(route), "node_id"]:
            for value in ("\0\ud83d", 10**30, [{"a": -1}]):
                response = call_route(
                    owner, route, route.paths[0], known_fields, **{"node_id": assignee.id, field: value}
                )
                assert response.status_code < 500, (route.name, field, value)


def test_request_limits_are_enforced(start_hub):
    hub_server = start_hub(hub_hellos_per_hour=1)

    def get_status(content, **headers):
        return hub_server.admin.request(
            "POST", "/bounty/create", content=content, headers=headers
        ).status_code

    assert [
        get_status(body) for body in (b"{", b"[]", b"\xff", b"[" * 100_000, b'{"title":"x","amount":0.001}')
    ] == [400] * 5
    assert get_status(b'{"title":"x","a":' + b"[" * 70 + b"]" * 70 + b"}") == 400
    assert get_status(b" " * (2**20 + 1)) == 413
    assert get_status(b'\xef\xbb\xbf{"title":"x"}\r\n') == 200
    assert get_status(b"{}", host="other.example") == get_status(b"{}", origin="http://other.example") == 403
    assert hub_server.admin.post_expecting_error("/nowhere") == (404, "route_not_found")
    assert hub_server.admin.post_expecting_error("/a2a/hello") == (400, "invalid_protocol_message")
    hub_server.anonymous.send_envelope("hello")
    assert hub_server.anonymous.post_expecting_error("/a2a/hello", **build_envelope("hello", {})) == (
        429,
        "hello_rate_limit",
    )
    node, task, result = (
        hub_server.create_node(),
        hub_server.admin.create_bounty(),
        "é\0" + "x" * (8 * 2**20 - 3),
    )
    node.claim_task(task)
    assert node.post_expecting_error("/task/complete", task_id=task, result=result + "x") == (
        413,
        "payload_too_large",
    )
    node.solve_task(task, result)
    assert hub_server.admin.get_task(task)["answer"]["result"] == result


def test_rate_limited_response_has_retry_after(start_hub):
    admin = start_hub(hub_requests_per_second=1).admin
    rejected = [r for r in (admin.request("GET", "/account") for _ in range(5)) if r.status_code == 429]
    assert (rejected[0].json()["error"], rejected[0].headers["retry-after"]) == ("rate_limited", "1")
