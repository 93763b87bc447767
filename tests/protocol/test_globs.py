"""Compares glob operations with brute-force matching of every short path."""

import fnmatch
import functools
import itertools

import pytest

from covey.protocol.globs import get_literal_prefix, pattern_contains, patterns_overlap


def generate_sequences(alphabet, max_length):
    return [word for size in range(1, max_length + 1) for word in itertools.product(alphabet, repeat=size)]


@functools.cache
def matches_path(pattern, path):
    if not pattern:
        return not path
    if pattern[0] == "**":
        return any(matches_path(pattern[1:], path[skip:]) for skip in range(len(path) + 1))
    return bool(path) and fnmatch.fnmatchcase(path[0], pattern[0]) and matches_path(pattern[1:], path[1:])


def generate_single_segment_cases():
    patterns = [("".join(word),) for word in generate_sequences("ab*?", 3) if word != ("*", "*")]
    return patterns, [("".join(word),) for word in generate_sequences("abc", 5)]


def generate_multi_segment_cases():
    return generate_sequences(["a", "b", "*", "**"], 3), generate_sequences("abc", 5)


@pytest.mark.parametrize("generate_cases", [generate_single_segment_cases, generate_multi_segment_cases])
def test_overlap_and_containment_agree_with_brute_force(generate_cases):
    patterns, paths = generate_cases()
    paths_by_pattern = {
        "/".join(pattern): {path for path in paths if matches_path(pattern, path)} for pattern in patterns
    }
    for (first, first_paths), (second, second_paths) in itertools.product(paths_by_pattern.items(), repeat=2):
        assert patterns_overlap(first, second) == bool(first_paths & second_paths), (first, second)
        assert first_paths >= second_paths or not pattern_contains(first, second), (first, second)
        # The reservation index relies on this.
        if first_paths & second_paths:
            assert get_literal_prefix(first).startswith(get_literal_prefix(second)) or get_literal_prefix(
                second
            ).startswith(get_literal_prefix(first))


@pytest.mark.parametrize(
    ("outer", "inner", "expected"),
    [
        ("src/**", "src/a/*.py", True),
        ("src/*.py", "src/a?.py", True),
        ("**", "**", True),
        ("src/??.py", "src/*.py", False),
        ("*/*/**", "**", False),
    ],
)
def test_containment(outer, inner, expected):
    assert pattern_contains(outer, inner) == expected


def test_case_and_normalization_are_ignored_and_brackets_are_literal():
    assert patterns_overlap("Docs/Caf\u00e9.md", "docs/cafe\u0301.*")
    assert patterns_overlap("app/[id]/page.tsx", "app/[id]/*")
    assert not patterns_overlap("app/[id]/page.tsx", "app/i/page.tsx")
