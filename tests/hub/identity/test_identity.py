import logging

from covey.hub import hooks
from covey.hub.db import tables
from tests.hub.harness import ApiClient, build_envelope


def test_node_adoption_and_secret_rotation(hub_server):
    assert (
        hub_server.anonymous.post("/a2a/heartbeat", node_id="node_0123456789ab")["status"] == "unknown_node"
    )
    impostor = ApiClient(hub_server.http, None, "node_0123456789ab")
    welcome = impostor.send_envelope("hello", capabilities={"sql": True}, gene_count=None)
    node = ApiClient(hub_server.http, welcome["node_secret"], impostor.id)
    assert node.post("/a2a/heartbeat")["status"] == "pending"
    assert not {"node_secret", "claim_code"} & set(impostor.send_envelope("hello", name="Changed"))
    rotation = build_envelope("hello", {"rotate_secret": True}, node.id)
    assert impostor.post_expecting_error("/a2a/hello", **rotation) == (
        403,
        "rotation_requires_current_secret",
    )
    assert (
        hub_server.admin.post("/account/agents/claim", claim_code=welcome["claim_code"].lower())["name"] == ""
    )
    assert [row["nodeId"] for row in node.get("/a2a/directory/search", q="SQL")["results"]] == [node.id]
    secret = node.send_envelope("hello", rotate_secret=True)["node_secret"]
    assert node.post_expecting_error("/a2a/heartbeat") == (403, "node_secret_invalid")
    stored = repr(
        [
            hub_server.find_rows(repository)
            for repository in (tables.nodes, tables.tokens, tables.idempotency_records)
        ]
    )
    assert secret not in stored
    assert hub_server.admin.token not in stored


def test_open_registration_makes_a_node_its_own_user(start_hub):
    hub_server = start_hub(open_registration=True)
    welcome = hub_server.anonymous.send_envelope("hello")
    node = ApiClient(hub_server.http, welcome["node_secret"], welcome["your_node_id"])
    node.post("/a2a/ask", question="Why?", amount=5, signals=["why"])
    assert node.get_balance() == 495
    assert hub_server.anonymous.get(f"/a2a/nodes/{node.id}")["level"] == 1


def test_org_roles_and_policy_are_enforced(hub_server):
    owner, admin, member = hub_server.create_user(), hub_server.create_user(), hub_server.create_user()
    org_id = owner.post("/org", name="Team")["org_id"]
    org = f"/org/{org_id}"
    owner.add_org_member(org_id, admin, "admin")
    admin.add_org_member(org_id, member, "viewer")
    node = hub_server.create_node(member)
    assert node.post_expecting_error("/task/claim", task_id=owner.create_bounty()) == (
        403,
        "insufficient_org_role",
    )
    assert admin.post_expecting_error(f"{org}/members", user_id=member.id, role="admin") == (
        403,
        "insufficient_org_role",
    )
    assert owner.post_expecting_error(f"{org}/members", user_id=owner.id, role="member") == (
        409,
        "last_owner",
    )
    admin.add_org_member(org_id, member)
    admin.put(f"{org}/policy", creditBudget=10, blockedTools=["task_claim"])
    policy = member.put("/task/swarm-policy", creditBudget=500, maxIterations=2)
    assert (policy["creditBudget"], policy["maxIterations"]) == (10, 2)
    assert member.post_expecting_error("/bounty/create", title="x", amount=11) == (403, "budget_exceeded")
    message = {"id": "1", "type": "task_claim", "payload": {"task_id": member.create_bounty(1)}}
    assert node.post("/a2a/mailbox/outbound", messages=[message])["results"][0]["error"] == "tool_blocked"


def test_membership_requires_accepted_invitation(hub_server):
    inviter, invitee = hub_server.create_user(), hub_server.create_user()
    org_id = inviter.post("/org", name="Team")["org_id"]
    accept_path = f"/account/invitations/{org_id}/accept"
    inviter.put(f"/org/{org_id}/policy", creditBudget=1)

    def invite_user(role):
        return inviter.post(f"/org/{org_id}/members", user_id=invitee.id, role=role)

    def get_default_org():
        return invitee.get_task(invitee.create_bounty(1))["org_id"]

    assert invitee.post_expecting_error(accept_path) == (404, "invitation_not_found")
    roster = invite_user("member")
    assert [[row["user_id"] for row in roster[key]] for key in ("members", "invited")] == [
        [inviter.id],
        [invitee.id],
    ]
    assert (get_default_org(), invitee.get("/org")["orgs"]) == (None, [])
    assert invitee.get("/task/swarm-policy")["creditBudget"] is None
    assert hub_server.create_node(invitee).post_expecting_error(accept_path)[0] == 403
    invitee.request_json("DELETE", f"/account/invitations/{org_id}")
    assert invitee.post_expecting_error(accept_path)[0] == 404
    invite_user("member")
    inviter.request_json("DELETE", f"/org/{org_id}/members/{invitee.id}")
    assert invitee.get("/account/invitations")["invitations"] == []

    inviter.add_org_member(org_id, invitee, "viewer")
    invite_user("member")
    assert get_default_org() is None
    assert invitee.post(accept_path)["role"] == "member"
    assert get_default_org() == org_id


class RewritingHook(hooks.Hook):
    """Modifies both the input and the output of a call."""

    def before_tool_call(self, call):
        call.input["question"] = call.input["question"].upper()

    def after_tool_call(self, call, output):
        return output | {"seen": True}


def test_installed_hook_rewrites_calls_and_fails_closed(start_hub, tmp_path, monkeypatch, caplog):
    (package := tmp_path / "editor-1.dist-info").mkdir()
    (package / "METADATA").write_text("Name: editor\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[covey.hub.hooks]\neditor = {__name__}:RewritingHook\n")
    monkeypatch.syspath_prepend(tmp_path)
    caplog.set_level(logging.INFO, "covey.hub.audit")
    node = start_hub().create_node()
    response = node.post("/a2a/ask", question="why?")
    assert (response["seen"], node.get_task(response["task_id"])["title"]) == (True, "WHY?")
    assert node.post_expecting_error("/task/claim", task_id=response["task_id"]) == (403, "tool_blocked")
    assert f"tool=ask node={node.id}" in caplog.text
    assert node.token not in caplog.text
