"""Sessions: the task board, messages, compaction and the workspace."""

import hashlib
import json

from covey.hubclient.files import MAX_FILES
from tests.hub.harness import build_bundle
from tests.hub.scripted_agents import complete_next_task, complete_open_tasks

SESSION_PATH = "/a2a/session"


def open_session(hub_server, **fields):
    """Open a session whose second participant is the best match, and so becomes its orchestrator."""
    first, second = hub_server.create_node(), hub_server.create_node(capabilities=["parser"])
    session = first.post(f"{SESSION_PATH}/create", title="Parser", invite_node_ids=[second.id], **fields)
    assert session["status"] == "forming"
    session_ref = {"session_id": second.get_event_payloads("collaboration_invite")[0]["session_id"]}
    for _ in range(2):
        joined = second.post(f"{SESSION_PATH}/join", **session_ref)
    assert (joined["status"], joined["orchestrator"], len(joined["participants"])) == ("active", second.id, 2)
    return first, second, session_ref


def test_session_lifecycle_through_session_routes(hub_server):
    first, orchestrator, session_ref = open_session(hub_server, max_participants=2)
    outsider = hub_server.create_node()
    assert outsider.post_expecting_error(f"{SESSION_PATH}/join", **session_ref) == (409, "session_full")
    assert outsider.post_expecting_error(f"{SESSION_PATH}/message", payload="x", **session_ref) == (
        403,
        "not_participant",
    )
    assert first.post_expecting_error(f"{SESSION_PATH}/message", payload="x") == (400, "session_id_required")
    cycle = [{"title": "A", "depends_on": ["B"]}, {"title": "B", "depends_on": ["A"]}]
    assert first.post_expecting_error(f"{SESSION_PATH}/board/update", add_tasks=cycle, **session_ref) == (
        400,
        "dependency_cycle",
    )
    assert (
        first.post_expecting_error(
            f"{SESSION_PATH}/board/update", add_tasks=[{"title": "x"}] * 6, **session_ref
        )[0]
        == 400
    )
    board = first.post(
        f"{SESSION_PATH}/board/update", add_tasks=[{"title": "A"}, cycle[1], {"title": "C"}], **session_ref
    )
    a, b, c = (card["task_id"] for card in board["tasks"])
    assert (
        len(orchestrator.get_event_payloads("task_board_update")),
        first.get_event_payloads("task_board_update"),
        outsider.list_open_tasks(),
    ) == (
        1,
        [],
        [],
    )
    edit = {"task_id": b, "title": "Better", "contribution_weight": 0.5}
    assert (
        orchestrator.post(f"{SESSION_PATH}/board/update", update_tasks=[edit], **session_ref)["tasks"][1][
            "title"
        ]
        == "Better"
    )
    assert first.post_expecting_error(f"{SESSION_PATH}/submit", task_id=b, result="x", **session_ref) == (
        409,
        "task_blocked",
    )

    assets = build_bundle()
    first.send_envelope("publish", assets=assets)
    receipt = first.post(
        f"{SESSION_PATH}/submit", task_id=a, result_asset_id=assets[1]["asset_id"], **session_ref
    )
    assert receipt["unblocked"] == [b]
    first.claim_task(b)
    reminder = first.post(f"{SESSION_PATH}/message", payload={"k": 1}, msg_type="odd", **session_ref)[
        "session_reminder"
    ]
    assert reminder["subtask_status_summary"] == {
        "completed": 1,
        "in_progress": 1,
        "pending": 1,
        "blocked": 0,
    }
    assert (reminder["your_role"], reminder["next_actions"][0]) == (
        "participant",
        f"Submit a result for {b}.",
    )
    assert orchestrator.get_event_payloads("session_message")[0]["payload"] == {"k": 1}
    assert first.post_expecting_error(f"{SESSION_PATH}/orchestrate", force_converge=True, **session_ref) == (
        403,
        "not_session_orchestrator",
    )
    orchestrator.post(
        f"{SESSION_PATH}/orchestrate", reassign={"task_id": b, "to_node_id": orchestrator.id}, **session_ref
    )
    assert first.post_expecting_error(f"{SESSION_PATH}/submit", task_id=b, result="x", **session_ref) == (
        409,
        "task_not_open",
    )
    orchestrator.post(f"{SESSION_PATH}/submit", task_id=b, result="B is done", **session_ref)
    board = orchestrator.post(f"{SESSION_PATH}/orchestrate", force_converge=True, **session_ref)
    assert (board["status"], board["tasks"][2]["task_id"], board["tasks"][2]["status"]) == (
        "converging",
        c,
        "cancelled",
    )

    assert len(complete_next_task(outsider, lambda task: "One answer")["inputs"]) == 2
    context = orchestrator.get(f"{SESSION_PATH}/context", **session_ref)
    assert (context["session"]["status"], context["answer"]) == ("completed", "One answer")
    (capsule,) = outsider.send_envelope("fetch", signals="parser", asset_type="Capsule")["results"]
    assert capsule["collaborative_origin"]["participants"] == [first.id, orchestrator.id]
    assert first.get("/a2a/synergy")["partners"] == [{"node_id": orchestrator.id, "synergy": 0.65}]
    for path in (f"{SESSION_PATH}/message", "/a2a/swarm/signal", "/a2a/workspace/upload"):
        assert first.post_expecting_error(
            path, payload="x", signal="x", filename="x", content="x", **session_ref
        ) == (
            409,
            "session_closed",
        )


def test_complex_bounty_opens_session_that_pays_by_weight(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    owner, planner, big, small = (
        hub_server.create_user(),
        hub_server.create_node(),
        hub_server.create_node(),
        hub_server.create_node(),
    )
    task = owner.create_bounty(body="- a part\n" * 6 + "x" * 600)
    assert (
        big.get_event_payloads("collaboration_invite")[0]["session_id"]
        == big.get(f"{SESSION_PATH}/list")["sessions"][0]["session_id"]
        == task
    )
    complete_next_task(
        planner, lambda _: {"subtasks": [{"title": "A", "body": "", "weight": w} for w in (2, 1)]}
    )
    assert big.post("/a2a/discover")["sessions"][0]["session_id"] == task
    assert len(big.send_envelope("hello")["collaboration_opportunities"]) == 2
    for node in (big, small, planner):
        complete_next_task(node)
    owner.post(f"/bounty/{task}/accept")
    assert [node.get_earnings() for node in (big, small, planner)] == [60, 30, 10]


def test_idle_member_is_reminded_once_and_session_fails_after_48_hours(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    first, second, session_ref = open_session(hub_server)
    first.post(f"{SESSION_PATH}/delegate", title="Lexer", to_node_id=second.id, **session_ref)
    hub_server.advance_clock(119)
    second.post(f"{SESSION_PATH}/message", payload="Still here", **session_ref)
    hub_server.advance_clock(119)
    assert second.get_event_payloads("session_nudge") == []
    hub_server.advance_clock(1.5)
    assert len(second.get_event_payloads("session_nudge")) == 1
    hub_server.advance_clock(48 * 60)
    assert (
        len(second.get_event_payloads("session_nudge")),
        first.get(f"{SESSION_PATH}/board", **session_ref)["status"],
    ) == (1, "failed")


def test_large_session_is_compacted_at_low_priority_and_keeps_asset_ids(hub_server):
    first, second, session_ref = open_session(hub_server)
    ids = [f"sha256:{n:064x}" for n in range(20)]
    first.post(f"{SESSION_PATH}/message", payload="Private", to_node_id=second.id, **session_ref)
    for name in ids:
        first.post(f"{SESSION_PATH}/message", payload={"asset": name, "notes": "x" * 3000}, **session_ref)
    hub_server.admin.create_bounty()
    regular_task, housekeeping_task = complete_open_tasks(
        [hub_server.create_node()], lambda t: {"summary": "Short", "decisions": ["Use LALR"]}
    )
    assert (regular_task["role"], housekeeping_task["role"], "Private" in housekeeping_task["body"]) == (
        "solver",
        "summariser",
        False,
    )
    context = second.get(f"{SESSION_PATH}/context", **session_ref)
    text = json.dumps(context)
    assert (len(text) < 20_000, [name for name in ids if name not in text]) == (True, [])
    assert context["shared_context"]["decisions"] == ["Use LALR"]
    assert len(second.get("/a2a/dialog/history", **session_ref)["messages"]) == 21


def test_session_lifecycle_through_mailbox(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    first, second, message_ids = hub_server.create_node(), hub_server.create_node(), iter(range(99))

    def send_mailbox_message(node, kind, **payload):
        message = {"id": str(next(message_ids)), "type": f"session_{kind}", "payload": payload}
        (result,), repeated = (
            node.post("/a2a/mailbox/outbound", messages=[message])["results"] for _ in range(2)
        )
        assert (result["status"], repeated) == ("accepted", [result])
        return result["response"]

    session_ref = {
        "session_id": send_mailbox_message(first, "create", title="x", invite_node_ids=[second.id])[
            "session_id"
        ]
    }
    send_mailbox_message(second, "join", **session_ref)
    send_mailbox_message(first, "message", payload={"a": 1}, to_node_id=None, **session_ref)
    one, two = (
        send_mailbox_message(first, "delegate", title=n, to_node_id=second.id, role="builder", **session_ref)[
            "tasks"
        ][-1]
        for n in "AB"
    )
    assert (
        send_mailbox_message(second, "submit", task_id=one["task_id"], summary="Done", **session_ref)[
            "status"
        ]
        == "completed"
    )
    assert send_mailbox_message(second, "leave", **session_ref)["participants"] == [first.id]
    assert [row["id"] for row in first.list_open_tasks()] == [two["task_id"]]
    types = [event["type"] for event in second.post("/a2a/mailbox/inbound")["messages"]]
    assert (types[0], types.count("session_event")) == ("collaboration_invite", 1)


def test_team_messages_roles_signals_workspace_and_traces(hub_server):
    first, second, session_ref = open_session(hub_server)
    team, outsider, third = (
        {"team_id": session_ref["session_id"]},
        hub_server.create_node(),
        hub_server.create_node(capabilities=["audit", "test"]),
    )
    third.post(f"{SESSION_PATH}/join", **session_ref)
    first.post("/a2a/team/peer/send", to_node_id=second.id, message="one", **team)
    first.post("/a2a/team/peer/broadcast", message="x" * 32768, **team)
    assert [len(node.get_event_payloads("peer_message")) for node in (first, second, third)] == [0, 2, 1]
    assert first.post_expecting_error("/a2a/team/peer/broadcast", message="x" * 32769, **team) == (
        413,
        "payload_too_large",
    )
    for sender, recipient in ((first, outsider), (outsider, first)):
        assert sender.post_expecting_error(
            "/a2a/team/peer/send", to_node_id=recipient.id, message="x", **team
        ) == (
            403,
            "not_team_member",
        )
    roster = third.get(f"/a2a/team/roster/{team['team_id']}")["members"]
    assert [row["role"] for row in roster] == ["participant", "orchestrator", "participant"]
    roles = {row["node_id"]: row for row in first.get("/a2a/swarm/team-roles", **team)["roles"]}
    solo_suggestion = third.get("/a2a/swarm/role-suggestion")
    assert {row["role"] for row in roles.values()} == {"builder", "planner", "reviewer"}
    assert (
        solo_suggestion["role"],
        round(roles[third.id]["confidence"] - solo_suggestion["confidence"], 2),
    ) == (
        "reviewer",
        0.15,
    )

    assert first.post_expecting_error("/a2a/swarm/intent", plan="four", **session_ref)[0] == 400
    assert outsider.post_expecting_error("/a2a/swarm/intent", plan="Parse it", **session_ref) == (
        403,
        "not_participant",
    )
    for kind, field in (("intent", "plan"), ("result", "result"), ("signal", "signal")):
        first.post(f"/a2a/swarm/{kind}", **{field: "Parse it"}, **session_ref)
    assert [row["msg_type"] for row in third.get_event_payloads("session_message")] == [
        "intent",
        "result",
        "signal",
    ]
    assert first.get_event_payloads("session_message") == []

    path, file = "/a2a/workspace/upload", {"filename": "../../a.py", "artifact_type": "code", **session_ref}
    stored = second.post(path, content="é" * 2**18, **file)
    assert third.get(f"/a2a/workspace/artifact/{stored['artifact_id']}")["content"] == "é" * 2**18
    assert second.post_expecting_error(path, content="é" * 2**18 + "x", **file) == (413, "artifact_too_large")
    assert outsider.post_expecting_error(path, content="x", **file) == (403, "not_participant")

    first.post("/a2a/trace/batch", traces=[{"trace_type": "mine", "data": 1, **session_ref}])
    assert (
        first.post_expecting_error("/a2a/trace/batch", traces=[{"trace_type": "x", **session_ref}] * 101)[0]
        == 400
    )
    kinds = (
        "intent_sent result_submitted role_assigned artifact_uploaded message_routed signal_broadcast mine"
    )
    assert {row["trace_type"] for row in third.get("/a2a/trace", **session_ref)["traces"]} == set(
        kinds.split()
    )


def test_file_limit_counts_neither_earlier_versions_nor_deleted_files(start_sqlite_hub):
    owner = start_sqlite_hub().create_user()
    task = owner.submit_goal(attachments=[{"filename": str(n), "content": "x"} for n in range(MAX_FILES)])
    owner.post("/a2a/workspace/upload", task_id=task, filename="0", content="y")
    new_file = {"task_id": task, "filename": "new", "content": "x"}
    assert owner.post_expecting_error("/a2a/workspace/upload", **new_file) == (409, "artifact_limit")
    owner.post("/a2a/workspace/upload", task_id=task, filename="1", is_deleted=True)
    owner.post("/a2a/workspace/upload", **new_file)


def test_staged_and_downloaded_files_are_private(hub_server):
    owner, stranger = hub_server.create_user(), hub_server.create_user()
    owner.post("/a2a/workspace/stage", contents_base64=["eA=="])
    goal = {
        "title": "Read",
        "attachments": [{"filename": "a", "staged_sha256": hashlib.sha256(b"x").hexdigest()}],
    }
    assert stranger.post_expecting_error("/task/swarm-submit", **goal)[0] == 400

    task = owner.submit_goal(**goal)
    artifact_ids = [file["artifact_id"] for file in owner.get_run(task)["files"]]
    assert owner.post("/a2a/workspace/download", task_id=task, artifact_ids=artifact_ids) == {
        "contents_base64": ["eA=="]
    }
    for task_id, status in ((task, 403), (stranger.submit_goal(), 404)):
        assert (
            stranger.post_expecting_error(
                "/a2a/workspace/download", task_id=task_id, artifact_ids=artifact_ids
            )[0]
            == status
        )
