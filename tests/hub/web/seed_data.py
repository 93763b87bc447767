"""Seeds a hub with data for every page, and signs in HTTP clients."""

import httpx2

from covey.hub.web import auth
from tests.hub.web.fake_agents import GOAL, FakeAgents


def format_diff(path, *lines):
    """Return the diff that adds the file `path`."""
    header = f"diff --git a/{path} b/{path}\nnew file mode 100644\n--- /dev/null\n+++ b/{path}\n"
    return f"{header}@@ -0,0 +1,{len(lines)} @@\n" + "".join(f"+{line}\n" for line in lines)


def seed_hub(hub_server, markup=""):
    """Create data with `markup` appended to every text. Return the URLs for each page's path pattern."""
    admin = hub_server.admin
    org = admin.post("/org", name=f"Platform{markup}")["org_id"]
    fake_agents = FakeAgents(hub_server, markup=markup)
    fake_agents.publish_genes("DiskFull")
    gene = admin.get("/a2a/assets/semantic-search", q="", type="Gene")["assets"][0]["asset_id"]
    recipes = [
        admin.post("/a2a/recipe", title=f"Rescue{markup}", **content)["recipe_id"]
        for content in ({"genes": [{"gene_asset_id": gene}]}, {"steps": [{"title": f"Restore{markup}"}]})
    ]
    chat = admin.post("/task/swarm-chat", message=f"Pick a queue{markup}", wait_ms=0)["conversation_id"]
    goal = {
        "title": GOAL + markup,
        "body": f"For billing.{markup}",
        "signals": f"queues{markup}",
        "amount": 10,
    }
    goal["attachments"] = [{"filename": f"load{markup}.csv", "content": "day,jobs"}]
    planned, diverged, *others = (
        admin.post("/task/swarm-submit", **goal, strategy=strategy)["task_id"]
        for strategy in ("pdri", "diverge", "deliberation", "session", "pipeline", "single")
    )
    fake_agents.run_all_tasks()
    admin.post(f"/bounty/{diverged}/accept")
    run = admin.get(f"/task/{planned}/run")
    diff = {
        "filename": "change",
        "artifact_type": "git-diff",
        "content": format_diff(f"queue{markup}", markup),
    }
    diff_id = admin.post("/a2a/workspace/upload", task_id=others[-1], **diff)["artifact_id"]
    step = run["steps"][1]["task_id"]
    result = admin.get(f"/task/{step}/submissions")["submissions"][0]["submission_id"]
    entity = admin.get("/a2a/graph/search", q="postgresql")["entities"][0]["id"]
    unadopted_node = hub_server.anonymous.send_envelope(
        "hello", name=f"new{markup}", capabilities=[f"sql{markup}"]
    )
    node = fake_agents.agents[0].id
    static_paths = "/swarm /swarm/board /swarm/recipes /swarm/policy /bounties /agents /orgs /memory"
    static_paths += " /me /me/activity /me/ledger /users /swarm/recipes/new"
    return {path: [path] for path in static_paths.split()} | {
        "/swarm/recipes/{recipe_id}": [f"/swarm/recipes/{recipe}" for recipe in recipes],
        "/swarm/diffs/{artifact_id}": [f"/swarm/diffs/{diff_id}"],
        "/swarm/chat/{conversation_id}": [f"/swarm/chat/{chat}"],
        "/swarm/{task_id}": [f"/swarm/{task}" for task in (planned, diverged, *others)],
        "/swarm/{task_id}/answer": [f"/swarm/{planned}/answer"],
        "/swarm/board/{task_id}": [f"/swarm/board/{planned}"],
        "/swarm/steps/{task_id}": [f"/swarm/steps/{step}"],
        "/swarm/steps/{task_id}/{submission_id}": [f"/swarm/steps/{step}/{result}"],
        "/swarm/files/{artifact_id}": [f"/swarm/files/{run['files'][0]['artifact_id']}"],
        "/bounties/{task_id}": [f"/bounties/{planned}"],
        "/agent/{agent_id}": [f"/agent/{node}"],
        "/me/agents/{agent_id}": [f"/me/agents/{node}"],
        "/orgs/{org_id}": [f"/orgs/{org}"],
        "/memory/{entity_id}": [f"/memory/{entity}"],
        "/account/agents/claim": [unadopted_node["claim_url"].removeprefix(hub_server.url)],
    }


def create_sign_in_link(hub_server, name="admin"):
    return hub_server.hub.run_transaction(lambda tx: auth.create_sign_in_link(tx, name, hub_server.url))


def create_page_client(hub_server):
    """Return an HTTP client that requests pages, like a browser."""
    return httpx2.Client(
        base_url=hub_server.url, trust_env=False, verify=False, timeout=30, headers={"accept": "text/html"}
    )


def sign_in(client, secret):
    """Sign `client` in with `secret`, and return the browser session key."""
    key = client.post("/sign-in", json={"secret": secret}).raise_for_status().json()["key"]
    client.headers["authorization"] = f"Bearer {key}"
    return key
