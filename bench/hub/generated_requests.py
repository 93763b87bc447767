"""Fuzzes the API for 500s: python -m bench.hub.generated_requests PATH/TO/schemathesis [--postgres]

Install Schemathesis in a separate environment. Other options are passed to it. It gets the hub's OpenAPI
document with three changes: each id may also be an existing one, so that requests get past a 404; no request
waits; and none has a webhook_url, so that the hub makes no outbound call. The caller is a user acting through
a node. Most generated requests are still rejected early, so each generated value is then replayed in an
otherwise valid request. The counts come from the hub's metrics.
"""

import argparse
import contextlib
import json
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from bench.hub.field_mutation import replay_values
from covey.hub.server.routes import ROUTES
from tests.hub.api.test_routes import populate_org
from tests.hub.harness import run_hub
from tests.hub.postgres import serve_postgres

ZERO_TIMEOUTS = {"duration_ms": 0, "timeout_ms": 0, "wait_ms": 0}
EXCLUDED_FIELDS = {*ZERO_TIMEOUTS, "node_id", "sender_id", "webhook_url"}
HOOKS = """
import json, schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    with open("cases.jsonl", "a") as log:
        name = case.operation.definition.raw["operationId"]
        print(json.dumps([name, case.body or case.query], default=str), file=log)
    case.query = {**(case.query or {}), **FIXED}
"""


def adapt_schema(schema, existing_ids):
    """Recursively remove EXCLUDED_FIELDS from `schema` and allow `existing_ids`, in place."""
    if isinstance(schema, list):
        for part in schema:
            adapt_schema(part, existing_ids)
    elif isinstance(schema, dict):
        adapt_schema(list(schema.values()), existing_ids)
        if isinstance(fields := schema.get("properties"), dict):
            schema["properties"] = {
                n: allow_existing_id(n, s, existing_ids)
                for n, s in fields.items()
                if n not in EXCLUDED_FIELDS
            }
            schema["required"] = [name for name in schema.get("required", []) if name not in EXCLUDED_FIELDS]
        if isinstance(parameters := schema.get("parameters"), list):
            schema["parameters"] = [
                parameter
                | {"schema": allow_existing_id(parameter["name"], parameter["schema"], existing_ids)}
                for parameter in parameters
                if parameter["in"] == "path" or parameter["name"] not in EXCLUDED_FIELDS
            ]


def allow_existing_id(name, schema, existing_ids):
    return {"anyOf": [{"const": existing_ids[name]}, schema]} if name in existing_ids else schema


def read_generated_values(log):
    """Return each route's distinct (field, value) pairs in `log`, excluding path parameters."""
    values_by_route = defaultdict(dict)
    for operation, sent in map(json.loads, log.read_text().splitlines()):
        route = ROUTES[re.sub(r"_\d+$", "", operation)]
        fields = sent.get("payload") if route.envelope and isinstance(sent, dict) else sent
        for name, value in fields.items() if isinstance(fields, dict) else ():
            if name.isidentifier() and name not in EXCLUDED_FIELDS and f"{{{name}}}" not in route.paths[0]:
                values_by_route[route.name][name, repr(value)] = name, value
    return {name: pairs.values() for name, pairs in values_by_route.items()}


def count_responses(hub_server):
    """Return the hub's response counts by route and status."""
    families = text_string_to_metric_families(hub_server.admin.request("GET", "/metrics").text)
    samples = (s for family in families for s in family.samples if s.name == "covey_requests_total")
    return Counter({(s.labels["route"], s.labels["status"]): round(s.value) for s in samples})


def print_report(title, counts):
    statuses = Counter(status for _, status in counts.elements())
    print(f"{title}: {statuses.total():,} requests, {dict(sorted(statuses.items()))}")
    print("  Never got 200:", *sorted({name for name, _ in counts if not counts[name, "200"]}))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("program")
    parser.add_argument("--postgres", action="store_true")
    options, extra_arguments = parser.parse_known_args()
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        database = stack.enter_context(serve_postgres()).format("postgres") if options.postgres else ""
        hub_server = stack.enter_context(run_hub(directory, database, hub_hellos_per_hour=10**6))
        owner, assignee, known_fields = populate_org(hub_server)
        existing_ids = {name: value for name, value in known_fields.items() if name.endswith("_id")} | {
            "node_id": assignee.id
        }
        description, fixed = hub_server.admin.get("/openapi.json"), ZERO_TIMEOUTS | {"node_id": assignee.id}
        adapt_schema(description, existing_ids)
        (directory / "openapi.json").write_text(json.dumps(description))
        (directory / "schemathesis.toml").write_text('hooks = "hooks.py"\n')
        (directory / "hooks.py").write_text(f"FIXED = {fixed!r}{HOOKS}")
        command = [
            options.program,
            "run",
            "openapi.json",
            f"--url={hub_server.url}",
            "--checks=not_a_server_error",
        ]
        command += [
            f"--header=Authorization: Bearer {owner.token}",
            "--seed=1",
            "--suppress-health-check=all",
        ]
        result = subprocess.run(
            [*command, "--warnings=off", "--request-timeout=20", *extra_arguments], cwd=directory
        )
        counts = count_responses(hub_server)
        print_report("Generated", counts)
        replay_values(hub_server, read_generated_values(directory / "cases.jsonl"))
        print_report("Single-field mutations, including setup requests", count_responses(hub_server) - counts)
        hub_server.check_ledger()
        sys.exit(result.returncode or any(status == "500" for _, status in count_responses(hub_server)))


if __name__ == "__main__":
    main()
