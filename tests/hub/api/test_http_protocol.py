import pytest

UPGRADE_HEADERS = {
    "connection": "Upgrade, HTTP2-Settings",
    "upgrade": "h2c",
    "http2-settings": "AAMAAABkAARAAAAA",
}


@pytest.mark.parametrize("chunk_count", [1, 3])
def test_upgrade_request_keeps_body_and_connection(start_sqlite_hub, chunk_count):
    owner = start_sqlite_hub().create_user()
    for title in ("first", "second"):
        body = b'{"title": "%s", "body": "%s"}' % (title.encode(), b"x" * 9000)
        content = body if chunk_count == 1 else iter([body[:5], body[5:5000], body[5000:]])
        created = owner.request_json("POST", "/bounty/create", headers=UPGRADE_HEADERS, content=content)
        task = owner.request_json("GET", f"/a2a/task/{created['task_id']}", headers=UPGRADE_HEADERS)
        assert (task["title"], len(task["body"])) == (title, 9000)
