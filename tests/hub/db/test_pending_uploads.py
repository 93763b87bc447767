"""Uploads to a remote store, simulated by a directory. admin/test_s3.py uses a real one."""

import threading
from concurrent.futures import ThreadPoolExecutor


def test_hung_upload_does_not_block_other_writes(hub_server, monkeypatch):
    store, uploaded, reached, released = hub_server.hub.blob_store, [], threading.Event(), threading.Event()
    original_write = store.write_blob

    def write_blocking(content):
        reached.set()
        assert released.wait(120)
        uploaded.append(content)
        return original_write(content)

    monkeypatch.setattr(store, "is_remote", True)
    monkeypatch.setattr(store, "write_blob", write_blocking)
    node, task = hub_server.create_node(), hub_server.admin.create_bounty()
    upload = {"task_id": task, "filename": "a.txt", "content": "é"}
    assert node.post_expecting_error("/a2a/workspace/upload", **upload) == (403, "not_participant")
    with ThreadPoolExecutor() as pool:
        uploading = pool.submit(hub_server.admin.post, "/a2a/workspace/upload", **upload)
        try:
            assert reached.wait(60)
            # This needs the lock on the same run as the upload.
            assert node.claim_task(task)["files"] == []
        finally:
            released.set()
    assert node.get(f"/a2a/workspace/artifact/{uploading.result()['artifact_id']}")["content"] == "é"
    assert (uploaded, len(node.get_task(task)["files"])) == (["é".encode()], 1)
