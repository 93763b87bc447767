"""Text similarity, and the weight profiles used to rank candidates."""

import functools
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence

from msgspec import Struct
from msgspec.structs import astuple

from covey.hub.core import embeddings

_WORD_PATTERN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_]{2,40}[+#]*|[^\W_][+#]+")
_SEARCH_WORD_PATTERN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]{1,40}[+#]*")
MIN_PREFIX_LENGTH = 3
_PREFIX_SCORE = 0.8
_MAX_QUERY_WORDS = 12
# Signals can reach 800,000 characters, and lru_cache bounds only the number of entries.
_MAX_CACHED_LENGTH = 2000
_STOP_WORDS = frozenset(
    [
        "an",
        "and",
        "are",
        "as",
        "at",
        "be",
        "by",
        "for",
        "from",
        "how",
        "in",
        "is",
        "it",
        "of",
        "on",
        "or",
        "that",
        "the",
        "this",
        "to",
        "we",
        "what",
        "with",
    ]
)
_LIST_ITEM_PATTERN = re.compile(r"^[ \t]*(?:[-*•]|\d+[.)])\s", re.MULTILINE)


class Factors(Struct, frozen=True):
    """A candidate's scores, each from 0 to 1, or the weight of each score in a ranking."""

    match: float = 0
    reputation: float = 0
    reliability: float = 0
    availability: float = 0
    assets: float = 0
    synergy: float = 0
    diversity: float = 0


INITIAL_SYNERGY = 0.5
"""The synergy of two nodes that have never worked together."""

WORKER_WEIGHTS = Factors(match=0.30, reputation=0.25, reliability=0.20, availability=0.15, assets=0.10)
TEAM_WEIGHTS = Factors(match=0.4, reputation=0.3, synergy=0.2, diversity=0.1)
PANEL_WEIGHTS = Factors(match=0.45, reputation=0.45, diversity=0.1)
ORCHESTRATOR_WEIGHTS = Factors(match=0.5, reputation=0.5)
DIRECTORY_WEIGHTS = Factors(match=0.5, reputation=0.3, availability=0.2)


def compute_score(weights: Factors, candidate: Factors) -> float:
    return math.sumprod(astuple(weights), astuple(candidate))


def extract_terms(text: str) -> frozenset[str]:
    return _tokenize_cached(text) if len(text) <= _MAX_CACHED_LENGTH else _tokenize_text(text)


def _tokenize_text(text: str) -> frozenset[str]:
    return frozenset(_WORD_PATTERN.findall(text.casefold())) - _STOP_WORDS


_tokenize_cached = functools.lru_cache(maxsize=4096)(_tokenize_text)


def list_words(text: str) -> list[str]:
    """Return the distinct words of `text` in order. Unlike terms, they include single letters."""
    return list(dict.fromkeys(_SEARCH_WORD_PATTERN.findall(text.casefold())))


def list_query_words(query: str) -> list[str]:
    """Return the words of a search. Stop words count only if it has no others."""
    words = list_words(query)
    return ([word for word in words if word not in _STOP_WORDS and word != "a"] or words)[:_MAX_QUERY_WORDS]


def score_word_matches(query: str, candidates: Sequence[str]) -> list[float]:
    """Score `candidates` from 0 to 1, by how many words of `query` they have, whole or as a prefix."""
    query_words = list_query_words(query)

    def score_candidate(text: str) -> float:
        folded = text.casefold()
        is_plausible = any(word in folded for word in query_words)
        return score_words(query_words, list_words(text)) if is_plausible else 0

    return list(map(score_candidate, candidates))


def score_words(query_words: Sequence[str], words: Collection[str]) -> float:
    """Return the mean score of `query_words`: 1 for each in `words`, and less for a prefix of one."""
    prefixes = [word for word in query_words if word not in words and len(word) >= MIN_PREFIX_LENGTH]
    prefix_count = sum(any(word.startswith(prefix) for word in words) for prefix in prefixes)
    return (sum(word in words for word in query_words) + _PREFIX_SCORE * prefix_count) / len(query_words)


def get_match_method() -> str:
    return "embeddings" if embeddings.active_embedder else "keywords"


def score_matches(query: str, candidates: Sequence[str]) -> list[float]:
    """Score `candidates` against `query`, from 0 to 1: the higher of keyword and semantic similarity."""
    keyword_scores = score_keyword_matches(query, candidates)
    semantic_scores = score_semantic_matches(query, candidates)
    return list(map(max, keyword_scores, semantic_scores, strict=True)) if semantic_scores else keyword_scores


def score_semantic_matches(query: str, candidates: Sequence[str]) -> list[float] | None:
    """Return None if no embedding model is loaded, or while these texts are still being embedded."""
    return (
        embeddings.active_embedder.compute_similarities(query, candidates)
        if embeddings.active_embedder
        else None
    )


def score_keyword_matches(query: str, candidates: Sequence[str]) -> list[float]:
    """Return the cosine similarity, from 0 to 1, of the keywords of `query` with those of each candidate."""
    query_terms = extract_terms(query)
    return [
        _compute_cosine(len(query_terms & candidate_terms), len(query_terms), len(candidate_terms))
        for candidate_terms in map(extract_terms, candidates)
    ]


def _compute_cosine(shared_count: int, query_count: int, candidate_count: int) -> float:
    return shared_count / math.sqrt(query_count * candidate_count or 1)


class TextIndex:
    """An inverted index of named texts, so that keyword scoring reads only those that share a term."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._term_counts: dict[str, int] = {}
        self._postings: dict[str, set[str]] = {}

    def has_changed(self, name: str, text: str) -> bool:
        return self._texts.get(name) != text

    def set_text(self, name: str, text: str) -> None:
        if self.has_changed(name, text):
            self.remove_text(name)
            self._texts[name], self._term_counts[name] = text, len(extract_terms(text))
            for term in extract_terms(text):
                self._postings.setdefault(term, set()).add(name)

    def remove_text(self, name: str) -> None:
        self._term_counts.pop(name, None)
        for term in extract_terms(self._texts.pop(name, "")):
            self._postings[term].remove(name)
            if not self._postings[term]:
                del self._postings[term]

    def score_matches(self, query: str) -> dict[str, float]:
        """Return the score of each text against `query`, by name. Texts that score 0 may be omitted."""
        query_terms, term_counts = extract_terms(query), self._term_counts
        shared_counts = Counter(
            itertools.chain.from_iterable(self._postings.get(term, ()) for term in query_terms)
        )
        # There are few distinct (count, size) pairs.
        cosine = functools.cache(lambda count, size: _compute_cosine(count, len(query_terms), size))
        keyword_scores = dict(
            zip(
                shared_counts,
                map(cosine, shared_counts.values(), map(term_counts.__getitem__, shared_counts), strict=True),
                strict=True,
            )
        )
        semantic_scores = embeddings.active_embedder and embeddings.active_embedder.compute_similarities(
            query, list(self._texts.values())
        )
        if not semantic_scores:
            return keyword_scores
        scores = dict(zip(self._texts, semantic_scores, strict=True))
        return scores | {
            name: keyword_score
            for name, keyword_score in keyword_scores.items()
            if keyword_score > scores[name]
        }


def estimate_complexity(text: str, signals: Sequence[str]) -> float:
    """From 0 to 1: 0.4 for 2,000 characters, 0.4 for 6 listed parts and 0.2 for 8 signals."""
    parts = len(_LIST_ITEM_PATTERN.findall(text))
    return round(0.4 * min(len(text) / 2000, 1) + 0.4 * min(parts / 6, 1) + 0.2 * min(len(signals) / 8, 1), 3)
