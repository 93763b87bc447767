import pytest

from covey.hub.api.openapi import build_document
from covey.hub.server.routes import ROUTES


@pytest.mark.parametrize("name", ["policy_write", "org_policy_write"])
def test_policy_request_schema_matches_response_keys(name):
    document = build_document([ROUTES[name]])
    operation = document["paths"][ROUTES[name].paths[0]]["put"]
    body = operation["requestBody"]["content"]["application/json"]["schema"]
    policy = document["components"]["schemas"]["Policy"]["properties"]
    assert (body["properties"].keys(), body["required"]) == (policy.keys(), [])
    assert body["properties"]["blockedTools"] == {"anyOf": [policy["blockedTools"], {"type": "null"}]}
