"""Substitutes one value at a time into an otherwise valid request, so that it reaches the handler."""

from bench.hub.scenarios import SCENARIOS
from covey.hub.server.routes import ROUTES
from tests.hub.api import test_routes


class RouteReached(Exception):
    """Stops a scenario at the target route."""


def send_request(name, client, /, **fields):
    route = ROUTES[name]
    return test_routes.call_route(client, route, route.paths[0], fields, **fields)


def create_clients(hub_server):
    owner, node, known_fields = test_routes.populate_org(hub_server)
    node.post("/a2a/worker/register", max_load=20)
    return owner, node, known_fields


def run_until_route(scenario, route_name, hub_server, owner, node):
    """Run `scenario` up to `route_name`, and return the client and fields with which it would call that
    route.
    """

    def call(name, client, /, **fields):
        if name == route_name:
            raise RouteReached(client, fields)
        return send_request(name, client, **fields).raise_for_status().json()

    try:
        return scenario(call, hub_server, owner, node)
    except RouteReached as reached:
        return reached.args


def replay_values(hub_server, values):
    """Send each of `values`, which maps route names to lists of (field, value)."""
    scenario_by_route = {}

    def record_route(name, client, /, **fields):
        scenario_by_route[name] = scenario
        return send_request(name, client, **fields).raise_for_status().json()

    for scenario in SCENARIOS:
        scenario(record_route, hub_server, *create_clients(hub_server)[:2])
    for name, pairs in values.items():
        route, (owner, node, known_fields) = ROUTES[name], create_clients(hub_server)
        if name not in scenario_by_route:
            rejects_node = not test_routes.call_route(node, route, route.paths[0], known_fields).is_success
            for field, value in pairs:
                test_routes.call_route(
                    owner if rejects_node else node, route, route.paths[0], known_fields, **{field: value}
                )
            continue
        valid_request = None
        for field, value in pairs:
            client, fields = valid_request = valid_request or run_until_route(
                scenario_by_route[name], name, hub_server, owner, hub_server.create_worker(owner, 20)
            )
            if send_request(name, client, **fields | {field: value}).is_success and route.writes:
                valid_request = None
