"""Validation of an asset bundle's structure and content-addressed ids."""

import msgspec

from covey.hub.errors import ApiError, build_validation_error
from covey.hubclient.assets import Capsule, EvolutionEvent, Gene, compute_asset_id
from covey.hubclient.fields import Json

_MIN_CONTENT_LENGTH = 50
_CONTENT_FIELDS = ("content", "diff", "strategy", "code_snippet")


def validate_bundle(bundle: list[dict[str, Json]]) -> tuple[Gene, Capsule]:
    """Return the Gene and Capsule of `bundle`. Raise if an asset is missing, malformed or mis-hashed."""
    types = sorted(str(asset.get("type")) for asset in bundle)
    if types not in (["Capsule", "Gene"], ["Capsule", "EvolutionEvent", "Gene"]):
        hint = "Send payload.assets with one Gene, one Capsule and, optionally, one EvolutionEvent."
        raise ApiError(422, "bundle_required", "assets must contain exactly one Gene and one Capsule.", hint)
    parsed = {asset["type"]: _parse_asset(asset) for asset in bundle}
    capsule = next(asset for asset in bundle if asset["type"] == "Capsule")
    if all(len(_join_text(capsule.get(name))) < _MIN_CONTENT_LENGTH for name in _CONTENT_FIELDS):
        hint = f"Send at least {_MIN_CONTENT_LENGTH} characters in one of: {', '.join(_CONTENT_FIELDS)}."
        raise build_validation_error("The Capsule's content is too short.", hint)
    return parsed["Gene"], parsed["Capsule"]


def get_asset_content(asset: dict[str, Json]) -> Json:
    """Return the first non-empty content field of `asset`, for use as a task result."""
    present = [asset[name] for name in (*_CONTENT_FIELDS, "summary") if asset.get(name) is not None]
    return next((value for value in present if value not in ("", [])), present[0] if present else None)


def _join_text(value: str | list[str] | None) -> str:
    return "\n".join(value) if isinstance(value, list) else value or ""


def _parse_asset(asset: dict[str, Json]) -> Json:
    try:
        parsed = msgspec.convert(asset, Gene | Capsule | EvolutionEvent)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise build_validation_error(f"In the {asset['type']}: {error}.") from None
    expected = compute_asset_id(asset)
    # Accept both hashes: clients differ on whether `model_name` is part of the hashed content.
    if parsed.asset_id not in (
        expected,
        compute_asset_id({k: v for k, v in asset.items() if k != "model_name"}),
    ):
        message = f"The {asset['type']}'s content hashes to {expected}, not to its asset_id."
        raise ApiError(422, "asset_id_mismatch", message, "Hash its canonical JSON without asset_id.")
    return parsed
