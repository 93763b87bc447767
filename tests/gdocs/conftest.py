import contextlib

import pytest

from covey.gdocs import client as gdocs_client
from covey.gdocs.client import ServiceAccount
from covey.gdocs.editor import DocumentEditor
from tests.gdocs.fake_google import DOCUMENT_ID, FakeGoogle


@pytest.fixture
def fake_google():
    with contextlib.closing(FakeGoogle()) as fake:
        yield fake


@pytest.fixture
async def editor(fake_google, tmp_path, monkeypatch):
    monkeypatch.setattr(gdocs_client, "INITIAL_BACKOFF_SECONDS", 0.001)
    client = gdocs_client.GoogleClient(
        ServiceAccount(fake_google.write_key(tmp_path / "key.json")), fake_google.url
    )
    yield DocumentEditor(client, DOCUMENT_ID)
    await client.close()


@pytest.fixture
async def fake_document(fake_google, editor):
    document = fake_google.add_document()
    await editor.ensure_layout()
    return document
