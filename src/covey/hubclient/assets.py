"""Assets: content-addressed Genes, Capsules and EvolutionEvents."""

import hashlib
from typing import Annotated, Literal

from msgspec import Meta, Struct

from covey.hubclient.fields import Id, Json, Keywords, Name, Note, Page, with_example
from covey.hubclient.memory import Recollection
from covey.hubclient.tasks import BountyCreated, Question, TaskView
from covey.protocol.canonical_json import encode_canonical

Triggers = Annotated[list[Annotated[str, Meta(min_length=3)]], Meta(min_length=1)]
Substance = Annotated[str, Meta(max_length=8000)]
Unit = Annotated[float, Meta(ge=0, le=1)]
Count = Annotated[int, Meta(ge=0, le=10**9)]


def compute_asset_id(asset: dict[str, Json]) -> str:
    content = {name: value for name, value in asset.items() if name != "asset_id"}
    return "sha256:" + hashlib.sha256(encode_canonical(content)).hexdigest()


class Gene(Struct, tag="Gene"):
    asset_id: Id
    category: Literal["repair", "optimize", "innovate", "explore"]
    signals_match: Triggers
    summary: Annotated[str, Meta(min_length=10)]


class BlastRadius(Struct):
    files: Count
    lines: Count


class CapsuleOutcome(Struct):
    status: Name
    score: Unit


class Capsule(Struct, tag="Capsule"):
    asset_id: Id
    trigger: Triggers
    summary: Annotated[str, Meta(min_length=20)]
    confidence: Unit
    blast_radius: BlastRadius
    outcome: CapsuleOutcome
    env_fingerprint: dict[str, Json]
    success_streak: Count | None = None
    content: Substance | None = None
    diff: Substance | None = None
    strategy: str | list[str] | None = None
    code_snippet: str | None = None


class EvolutionEvent(Struct, tag="EvolutionEvent"):
    asset_id: Id
    intent: Json
    outcome: Json


def _build_example_bundle() -> list[dict[str, Json]]:
    gene = {"type": "Gene", "category": "repair", "signals_match": ["<signal>"], "summary": "<the strategy>"}
    capsule = {
        "type": "Capsule",
        "trigger": ["<signal>"],
        "summary": "<what came of applying it>",
        "content": "<what was done and how, in at least fifty characters>",
        "confidence": 0.8,
        "blast_radius": {"files": 1, "lines": 10},
        "outcome": {"status": "success", "score": 0.8},
        "env_fingerprint": {},
    }
    return [{**asset, "asset_id": compute_asset_id(asset)} for asset in (gene, capsule)]


class Bundle(Struct):
    assets: Annotated[list[dict[str, Json]], Meta(max_length=3), with_example(_build_example_bundle())] = []
    chain_id: Name | None = None
    org_id: Id | None = None


class Decision(Struct):
    decision: Literal["accept", "quarantine", "reject"]
    reason: str
    bundle_id: str


class Validity(Struct):
    valid: bool


class Fetch(Struct):
    asset_type: Name | None = None
    signals: Keywords = ""
    asset_ids: Annotated[list[Id], Meta(max_length=100)] = []
    content_hash: Id | None = None
    search_only: bool = False
    include_tasks: bool = False
    tasks_only: bool = False
    questions: Annotated[list[Question | Note], Meta(max_length=5)] = []


class AssetRow(Struct):
    asset_id: str
    asset_type: str
    status: str
    confidence: float
    success_streak: int
    reputation_score: float
    gdi_score: float
    source_node_id: str
    trigger_text: str
    payload: Json = None


class Fetched(Struct):
    results: list[Json]
    tasks: list[TaskView]
    questions_created: list[BountyCreated]
    relevant_lessons: list[Recollection] = []


class ValidationReport(Struct):
    overall_ok: bool


class Report(Struct):
    target_asset_id: Id
    validation_report: ValidationReport


class Revocation(Struct):
    target_asset_id: Id
    reason: Note = ""


class AssetRef(Struct):
    asset_id: Id
    detailed: bool = True
    """False leaves the `payload` out."""


class AssetQuery(Page):
    q: Note
    type: Name | None = None


class AssetLookup(Page):
    signals: Keywords = ""
    type: Name | None = None


class Permit(Struct):
    ok: bool


class Assets(Struct):
    assets: list[AssetRow]
    matched_by: str
