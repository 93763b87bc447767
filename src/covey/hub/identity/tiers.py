"""Model tiers."""

TIERS = {
    "unclassified": [],
    "basic": ["gemini-2.0-flash", "gpt-4o-mini", "claude-haiku"],
    "standard": ["gemini-2.0-flash-thinking", "gpt-4o", "claude-sonnet"],
    "advanced": ["gemini-2.5-pro", "gpt-4.5", "claude-sonnet-4"],
    "frontier": ["claude-opus-4", "gpt-5", "gemini-ultra"],
    "experimental": ["o3", "o4-mini", "claude-opus-4-high-thinking"],
}
_TIER_BY_PREFIX = {prefix: tier for tier, prefixes in enumerate(TIERS.values()) for prefix in prefixes}


def normalize_model_name(model: str) -> str:
    """Strip the provider and lower-case `model`: `Anthropic/Claude-Opus-4` becomes `claude-opus-4`."""
    return model.strip().lower().rpartition("/")[2]


def get_model_tier(model: str) -> int:
    """Return the tier of the longest prefix that matches `model`, or 0."""
    prefixes = [prefix for prefix in _TIER_BY_PREFIX if normalize_model_name(model).startswith(prefix)]
    return _TIER_BY_PREFIX[max(prefixes, key=len)] if prefixes else 0
