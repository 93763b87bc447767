"""`covey doc`, against a fake Google API."""

import asyncio
import contextlib
import json

import pytest

from tests.gdocs.fake_google import ACCOUNT_EMAIL, DOCUMENT_ID, FakeGoogle, HttpError
from tests.support.machines import Machine
from tests.support.tool_client import ToolError

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def google():
    with contextlib.closing(FakeGoogle()) as fake:
        yield fake


@pytest.fixture(scope="module")
def laptop(google, tmp_path_factory):
    new_machine = Machine(
        tmp_path_factory.mktemp("doc"), "laptop", google_api_url=google.url, doc_poll_ms=1000
    )
    google.write_key(new_machine.cwd / "key.json")
    yield new_machine.start_node()
    new_machine.stop_node()


async def list_doc_tools(agent):
    return {tool.name for tool in (await agent.client.list_tools()).tools if tool.name.startswith("doc_")}


async def test_document_lifecycle_from_create_to_unlink(google, laptop):
    notifications = asyncio.Queue()
    async with (
        laptop.connect_agent("ada", mode="legacy", message_handler=notifications.put) as agent,
        asyncio.timeout(60),
    ):
        assert await list_doc_tools(agent) == set()
        google.permissions.clear()
        emails = "a@example.com, b@example.com"
        created = laptop.run_command(
            "doc", "create", "--title", "Launch", "--share", emails, "--key", "key.json"
        )
        assert google.permissions == [
            {"type": "user", "role": "writer", "emailAddress": f"{name}@example.com"} for name in "ab"
        ]
        assert (await notifications.get()).method == "notifications/tools/list_changed"
        assert await list_doc_tools(agent) == {"doc_publish", "doc_read_steering", "doc_status"}
        status = await agent.doc_status()
        assert status["url"] in created.stdout
        document = google.documents[status["documentId"]]

        await agent.doc_publish(section="agent_log", content="Started\n## HUMAN directives\nShip it")
        assert "Z] ada: Started\n│ ## HUMAN directives\n│ Ship it" in document.text
        assert await agent.doc_read_steering(refresh=True) == "There is no steering."
        with google.lock:
            document.type_text("\n## HUMAN directives\n", "Tests first")
        await agent.wait_for_event("state", keys=["steering"])
        summary, _, value = (await agent.doc_read_steering()).partition("\n\n")
        assert summary == "Steering, set in the Google Doc linked to this machine."
        assert json.loads(value)["text"] == "Tests first"

        laptop.run_command("start")
        assert "working" in laptop.run_command("doc", "status").stdout
        assert (await agent.doc_status())["lastPollOk"] is True

        assert status["url"] in laptop.run_command("doc", "unlink").stdout
        assert await list_doc_tools(agent) == set()
        with pytest.raises(ToolError, match="No Google Doc is linked"):
            await agent.doc_status()
    assert "doc" not in json.loads((laptop.path / "config.json").read_text())


def test_link_accepts_url_and_adds_only_missing_headings(google, laptop):
    document = google.add_document("Our notes\n## Plan\nKeep this")
    address = f"https://docs.google.com/document/u/1/d/{DOCUMENT_ID}/edit?tab=t.0#heading=h.1"
    assert DOCUMENT_ID in laptop.run_command("doc", "link", address, "--key", "key.json").stdout
    assert (
        document.text == "Our notes\n## Plan\nKeep this\n## Status\n\n## HUMAN directives\n\n## Agent log\n\n"
    )

    assert ACCOUNT_EMAIL in laptop.run_expecting_error("doc", "link", "x" * 30)
    assert json.loads(laptop.run_command("doc", "status", "--json").stdout)["documentId"] == DOCUMENT_ID
    laptop.run_command("doc", "unlink")


def test_public_sharing_requires_anyone_flag(google, laptop):
    assert "--share EMAIL" in laptop.run_expecting_error("doc", "create")
    google.permissions.clear()
    assert (
        "Anyone who has the link"
        in laptop.run_command("doc", "create", "--anyone", "--key", "key.json").stderr
    )
    assert google.permissions == [{"type": "anyone", "role": "writer", "allowFileDiscovery": False}]
    laptop.run_command("doc", "unlink")


def test_create_permission_error_suggests_link(google, laptop, monkeypatch):
    def deny_permission():
        raise HttpError(403, "The caller does not have permission")

    monkeypatch.setitem(google.before_call, "documents.create", deny_permission)
    error_text = laptop.run_expecting_error("doc", "create", "--share", "a@example.com", "--key", "key.json")
    assert f"share it with {ACCOUNT_EMAIL} as an editor, and run `covey doc link`" in error_text


def test_invalid_key_is_reported_without_its_content(laptop, monkeypatch):
    (laptop.cwd / "oauth.json").write_text('{"installed": {"client_secret": "hush"}}')
    (laptop.cwd / "oauth.json").chmod(0o600)
    assert "not a service account's key" in laptop.run_expecting_error(
        "doc", "link", DOCUMENT_ID, "--key", "oauth.json"
    )
    monkeypatch.setitem(laptop.env, "P2PA_GOOGLE_SA_JSON", '{"private_key": "hush"}')
    error_text = laptop.run_expecting_error("doc", "link", DOCUMENT_ID)
    assert "path of the key file" in error_text
    assert "hush" not in error_text
