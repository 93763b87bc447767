"""The vector cache, with a fake model. llm/test_real_models.py uses a real one."""

import http.server
import threading
import types

import pytest

from covey.config.hub_settings import HubSettings
from covey.hub.core import embeddings
from tests.hub.services import HubProcess
from tests.support.waiting import wait_until

numpy = pytest.importorskip("numpy")
fastembed = pytest.importorskip("fastembed")


def test_cache_eviction_keeps_vectors_with_their_texts(monkeypatch, tmp_path):
    def embed(texts):
        return [numpy.array([text.count(character) for character in "abcdef"], float) for text in texts]

    monkeypatch.setattr(fastembed, "TextEmbedding", lambda *_, **__: types.SimpleNamespace(embed=embed))
    monkeypatch.setattr(embeddings, "_CACHE_SIZE", 8)
    embedder = embeddings.Embedder("stand-in", tmp_path)
    assert embedder.compute_similarities("a", ["aa", "b", "", "abbb"]) == pytest.approx(
        [1, 0, 0, 0.4325], abs=1e-3
    )
    for count in range(1, 9):
        assert embedder.compute_similarities("c" * count, ["d" * count]) == [0]
    assert embedder.compute_similarities("a", ["aa"]) == [1]
    assert embedder.compute_similarities(" ", ["aa"]) is None


def test_cancelled_texts_are_not_embedded(monkeypatch, tmp_path):
    embedded_texts, started, cancelled = [], threading.Event(), threading.Event()

    def embed(texts):
        embedded_texts.extend(texts)
        started.set()
        assert cancelled.wait(60)
        return [numpy.ones(2)]

    monkeypatch.setattr(fastembed, "TextEmbedding", lambda *_, **__: types.SimpleNamespace(embed=embed))
    embedder = embeddings.Embedder("stand-in", tmp_path)
    assert embedder.compute_similarities("a", [str(number) for number in range(100)]) is None
    assert started.wait(60)
    embedder.cancel_pending()
    cancelled.set()
    # The interpreter does the same at exit.
    embedder._executor.shutdown()
    assert len(embedded_texts) == 1


@pytest.mark.parametrize(
    ("network", "expects_download"), [("internet", True), ("lan", False), ("local", False)]
)
def test_model_is_downloaded_only_if_network_setting_allows(tmp_path, network, expects_download):
    requested_paths = []

    class ModelHost(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_error(404)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ModelHost) as model_host:
        threading.Thread(target=model_host.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{model_host.server_port}"
        # The proxy variables route any other host to the same server.
        variables = {
            "HF_ENDPOINT": url,
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_ETAG_TIMEOUT": "10",
            "HF_HUB_DOWNLOAD_TIMEOUT": "10",
            "https_proxy": url,
            "no_proxy": "127.0.0.1",
        }
        with HubProcess(
            tmp_path, variables, network=network, hub_embeddings=HubSettings().hub_embeddings
        ) as hub:
            wait_until(lambda: requested_paths or "did not load" in hub.log.read_text(), 60)
        model_host.shutdown()
    assert bool(requested_paths) == expects_download
