"""Semantic matching. The model loads in the background, and keyword matching is used until it is ready."""

import importlib.util
import logging
import os
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

log = logging.getLogger("covey.hub")

_CACHE_SIZE = 40_000
# Longer than the model's input. It bounds memory, since each text is a cache key.
_MAX_TEXT_LENGTH = 4000
_MAX_INLINE_TEXTS = 16
# Unrelated texts score about 0.1 and a good match about 0.3 to 0.6, so that range is rescaled to 0 to 1.
_UNRELATED_COSINE, _SIMILAR_COSINE = 0.1, 0.6


class Embedder:
    """Computes text embeddings and caches them in a fixed-size matrix.

    Without `allow_download`, `model_name` must be a directory or already be in `cache_directory`.
    """

    def __init__(self, model_name: str, cache_directory: Path, *, allow_download: bool = True) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
        from fastembed import TextEmbedding
        from fastembed.common.model_description import ModelSource, PoolingType
        from loguru import logger

        logger.disable("fastembed")
        model_directory = model_name if Path(model_name).is_dir() else None
        if model_directory and all(
            model["model"] != model_name for model in TextEmbedding.list_supported_models()
        ):
            TextEmbedding.add_custom_model(
                model_name, PoolingType.MEAN, True, ModelSource(hf=model_name), dim=0
            )
        self._model = TextEmbedding(
            model_name,
            os.fspath(cache_directory),
            threads=1,
            specific_model_path=model_directory,
            local_files_only=not allow_download,
        )
        # Maps each text to its matrix row, oldest first.
        self._row_indexes: dict[str, int] = {}
        self._matrix: Any = None
        self._lock = threading.Lock()
        self._executor = ThreadPoolExecutor(1, "hub-embed")
        self._queued: set[str] = set()

    def compute_similarities(self, query: str, candidates: Sequence[str]) -> list[float] | None:
        """Return the similarity of `query` to each of `candidates`, from 0 to 1.

        Return None if too many texts are uncached to embed inline. They are then embedded in the background.
        """
        if not candidates or not query.strip():
            return None
        query, candidates = query[:_MAX_TEXT_LENGTH], [text[:_MAX_TEXT_LENGTH] for text in candidates]
        uncached = {query, *candidates}.difference(self._row_indexes)
        if len(uncached) > _MAX_INLINE_TEXTS:
            uncached -= self._queued
            self._queued |= uncached
            self._executor.submit(self._embed_texts, (text for text in uncached if text in self._queued))
            return None
        self._embed_texts(uncached)
        with self._lock:
            try:
                query_row, candidate_rows = (
                    self._row_indexes[query],
                    list(map(self._row_indexes.__getitem__, candidates)),
                )
            # A text was just evicted from the cache.
            except KeyError:
                return None
            vectors = self._matrix[: len(self._row_indexes)]
            # Indexing by a list copies the selected rows.
            use_full_matrix = 4 * len(candidate_rows) > len(vectors)
            cosines = (
                (vectors @ vectors[query_row])[candidate_rows]
                if use_full_matrix
                else vectors[candidate_rows] @ vectors[query_row]
            )
        scores: list[float] = (
            ((cosines - _UNRELATED_COSINE) / (_SIMILAR_COSINE - _UNRELATED_COSINE)).clip(0, 1).tolist()
        )
        return scores

    def cancel_pending(self) -> None:
        """Discard queued texts, which could otherwise delay process exit by minutes."""
        self._queued.clear()

    def _embed_texts(self, texts: Iterable[str]) -> None:
        import numpy

        for text in texts:
            (vector,) = self._model.embed([text])
            with self._lock:
                self._queued.discard(text)
                if self._matrix is None:
                    self._matrix = numpy.zeros((_CACHE_SIZE, len(vector)), numpy.float32)
                if text not in self._row_indexes:
                    is_full = len(self._row_indexes) == _CACHE_SIZE
                    row = (
                        self._row_indexes.pop(next(iter(self._row_indexes)))
                        if is_full
                        else len(self._row_indexes)
                    )
                    self._matrix[row] = vector / float(vector @ vector) ** 0.5 if text.strip() else 0
                    self._row_indexes[text] = row


active_embedder: Embedder | None = None


def load_in_background(model_name: str, cache_directory: Path, *, allow_download: bool) -> None:
    def load_model() -> None:
        global active_embedder
        try:
            active_embedder = Embedder(model_name, cache_directory, allow_download=allow_download)
        except Exception as error:
            note = "" if allow_download else " (the network setting forbids a download)"
            log.warning(
                "Matching by keywords, since the embedding model %s did not load%s: %s",
                model_name,
                note,
                error,
            )

    if model_name not in ("", "off") and importlib.util.find_spec("fastembed"):
        threading.Thread(target=load_model, name="hub-embeddings", daemon=True).start()
