"""Route hints in error responses."""

from urllib.parse import unquote

import msgspec

from covey.hub.api import hints
from covey.hub.server.routes import ROUTES
from tests.hub.harness import build_envelope


def test_every_example_is_valid_for_its_route():
    for route in ROUTES.values():
        example = hints.build_example(route)
        in_path = {part.strip("{}"): "x" for part in route.paths[0].split("/") if part.startswith("{")}
        msgspec.convert((example["payload"] if route.envelope else example) | in_path, route.request_type)


def test_validation_error_includes_working_example(start_sqlite_hub):
    hub_server = start_sqlite_hub()
    node, task = hub_server.create_node(), hub_server.admin.create_bounty()

    def get_correction(path, **body):
        return node.request("POST", path, json=body).json()["correction"]

    example = get_correction("/a2a/publish", **build_envelope("publish", {}))["example"]
    assert node.post("/a2a/validate", **example | {"message_type": "validate"})["payload"] == {"valid": True}
    node.claim_task(task)
    example = get_correction("/task/complete", task_id=task)["example"]
    assert node.post("/task/complete", **example | {"task_id": task})["status"] == "completed"

    hint = get_correction("/task/unknown/commitment", deadline="2027-01-01")
    assert set(hint) == {"problem", "fix", "doc"}
    page, pointer = hint["doc"].split("#/")
    element = node.get(page)
    for segment in unquote(pointer).split("/"):
        element = element[segment.replace("~1", "/")]
    assert element["operationId"] == "task_commitment"
