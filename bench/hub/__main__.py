"""Times every route and page on a small and a large hub: python -m bench.hub [--postgres] [--tasks N]"""

import argparse
import contextlib
import re
import secrets
import statistics
import types
from collections import defaultdict

from bench.hub.cluster import create_database, open_harness, run_cluster
from bench.hub.history import add_copies
from bench.hub.scenarios import SCENARIOS
from covey.hub.db import tables
from covey.hub.server.routes import ROUTES
from tests.hub.api import test_routes
from tests.hub.harness import ApiClient
from tests.hub.postgres import serve_postgres
from tests.hub.web import seed_data

SMALL_TASK_COUNT = 1000
FILTERED_PAGES = [
    "/bounties?show=active",
    "/bounties?show=mine",
    "/me/activity?kind=swarm",
    "/memory?q=query",
]


def add_history(hub_server, count):
    """Add `count` tasks, 90% settled and 10% open. The admin owns all, and one node completed the settled
    ones.
    """
    if hub_server.hub.run_transaction(lambda tx: tables.nodes.find_rows(tx, name="veteran")):
        return
    history_node, settled_task = (
        hub_server.create_node(hub_server.admin, name="veteran"),
        hub_server.admin.create_bounty(1, "Tune a query", signals="sql"),
    )
    history_node.solve_task(settled_task)
    hub_server.admin.post(f"/bounty/{settled_task}/accept")
    open_task = hub_server.admin.create_bounty(1, "Tune a query", signals="sql")
    add_copies(hub_server.hub, settled_task, count - count // 10)
    add_copies(hub_server.hub, open_task, count // 10)


def get_history_node(hub_server):
    (node,) = hub_server.find_rows(tables.nodes, name="veteran")
    secret = ApiClient(hub_server.http, hub_server.admin.token, node.id).send_envelope(
        "hello", rotate_secret=True
    )["node_secret"]
    history_node = ApiClient(hub_server.http, secret, node.id)
    history_node.post("/a2a/worker/register", max_load=20)
    return history_node


def create_route_fields(hub_server, history_node):
    """Build the route test's fixture with the user and the node that own the history."""
    nodes = iter([history_node, hub_server.create_node(hub_server.admin)])
    fake_harness = types.SimpleNamespace(
        create_user=lambda: hub_server.admin, create_node=lambda _: next(nodes), advance_clock=lambda _: None
    )
    return test_routes.populate_org(fake_harness)[2]


def time_routes(hub_server, history_node, pattern, times):
    """Time every route. One that no scenario calls gets the route test's request. All must succeed."""
    called_route_names = set()

    def record_time(route, reply):
        assert reply.is_success, (route.name, reply.text)
        called_route_names.add(route.name)
        times[f"`{route.method} {route.paths[0]}`"].append(reply.elapsed.total_seconds() * 1000)

    def call_timed(name, client, /, **fields):
        route = ROUTES[name]
        record_time(route, reply := test_routes.call_route(client, route, route.paths[0], fields, **fields))
        return reply.json()

    known_fields = create_route_fields(hub_server, history_node)
    for scenario in SCENARIOS:
        scenario(call_timed, hub_server, hub_server.admin, history_node)
    for route in ROUTES.values():
        if route.name not in called_route_names and re.search(pattern, route.paths[0]):
            reply = test_routes.call_route(history_node, route, route.paths[0], known_fields)
            if not reply.is_success:
                reply = test_routes.call_route(hub_server.admin, route, route.paths[0], known_fields)
            record_time(route, reply)


def time_pages(hub_server, pages, times):
    with seed_data.create_page_client(hub_server) as browser:
        seed_data.sign_in(browser, hub_server.admin.token)
        for name, addresses in pages.items():
            for address in addresses:
                times[f"page `{name}`"].append(
                    browser.get(address).raise_for_status().elapsed.total_seconds() * 1000
                )


def prepare_pages(hub_server, history_node):
    """Create the pages' data. The history's open tasks are hidden meanwhile, since the scripted agents claim
    any.
    """

    def change_state(source, target):
        columns = tables.tasks.c
        statement = tables.tasks.table.update().where(columns.state == source).values(state=target)
        hub_server.hub.run_transaction(lambda tx: tx.connection.execute(statement))

    def disable_nodes(tx):
        for node in tables.nodes.find_rows(tx):
            tables.nodes.update_row(tx, node, takes_work=False)

    hub_server.hub.run_transaction(disable_nodes)
    change_state("open", "aside")
    try:
        pages = seed_data.seed_hub(hub_server, f" {secrets.token_hex(3)}") | {
            path: [path] for path in FILTERED_PAGES
        }
    finally:
        change_state("aside", "open")
    history_node.post("/a2a/heartbeat", takes_work=True)
    return pages | {name: [name.format(agent_id=history_node.id)] for name in pages if "{agent_id}" in name}


def measure_medians(database, count, rounds, pattern):
    with run_cluster(database) as cluster, open_harness(cluster) as hub_server:
        add_history(hub_server, count)
        history_node, times = get_history_node(hub_server), defaultdict(list)
        pages = prepare_pages(hub_server, history_node) if re.search(pattern, "page") else {}
        for _ in range(rounds):
            time_pages(hub_server, pages, times)
            time_routes(hub_server, history_node, pattern, times)
        return {name: statistics.median(samples) for name, samples in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--databases", nargs=2, metavar="URL", help="keep the two histories for another run")
    parser.add_argument("--tasks", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", metavar="PATTERN", help="of routes' paths, or `page`")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        server = options.postgres and stack.enter_context(serve_postgres(durable=True))
        databases = options.databases or [create_database(server) if server else "" for _ in range(2)]
        small, large = (
            measure_medians(database, count, options.rounds, options.only)
            for database, count in zip(databases, (SMALL_TASK_COUNT, options.tasks), strict=True)
        )
    print(f"| Median ms | {SMALL_TASK_COUNT:,} tasks | {options.tasks:,} tasks |\n|---|---|---|")
    for name in sorted(large, key=large.get, reverse=True):
        if re.search(options.only, name):
            print(f"| {name} | {small[name]:.1f} | {large[name]:.1f} |")


if __name__ == "__main__":
    main()
