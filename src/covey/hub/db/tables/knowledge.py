"""Tables for what one run leaves for the next: memories, outcomes and reusable plans."""

from msgspec import Struct

from covey.hub.db.repository import Repository
from covey.hubclient.pipelines import DEFAULT_RECIPE_STRATEGY, RecipeGene
from covey.hubclient.runs import PlanPart


class Memory(Struct):
    """A lesson, entity or result that later runs can recall."""

    id: str
    # An `org_id`, or the id of the only user whose runs may recall it.
    scope: str
    kind: str
    name: str
    text: str
    topics: str
    source_id: str
    created_at: int


class MemoryTerm(Struct):
    """An entry of the memory search index."""

    scope: str
    term: str
    memory_id: str
    created_at: int


class Link(Struct):
    """An edge of the knowledge graph."""

    source: str
    relation: str
    target: str
    asserted_by: str


class Subscription(Struct):
    """A node's subscription to a topic."""

    node_id: str
    topic: str


class Synergy(Struct):
    """The collaboration score of two nodes."""

    node_id: str
    partner_id: str
    value: float


class RunOutcome(Struct):
    """The quality and duration of a finished run, used to select strategies."""

    id: str
    org_id: str
    strategy: str
    subject: str
    complexity: float
    nodes: int
    quality: float
    duration_ms: int
    created_at: int


class Template(Struct):
    """A reusable pipeline plan."""

    id: str
    org_id: str
    name: str
    description: str
    plan: list[PlanPart]
    created_at: int


class Recipe(Struct):
    """A reusable plan, with its ratings. It has either `genes` or `steps`."""

    id: str
    org_id: str
    title: str
    genes: list[RecipeGene]
    created_at: int
    runs: int = 0
    ratings: dict[str, int] = {}
    user_id: str | None = None
    """Its author, which the previous release did not record."""
    steps: list[PlanPart] = []
    strategy: str = DEFAULT_RECIPE_STRATEGY
    is_private: bool = False


memories = Repository("memories", Memory, indexes=["scope kind created_at", "source_id"])
memory_terms = Repository("memory_terms", MemoryTerm, "memory_id term", ["scope term created_at"])
links = Repository("links", Link, "source relation target", ["target", "asserted_by"])
subscriptions = Repository("subscriptions", Subscription, "node_id topic", ["topic"])
synergies = Repository("synergies", Synergy, "node_id partner_id")
outcomes = Repository("outcomes", RunOutcome, indexes=["org_id created_at"])
templates = Repository("templates", Template, indexes=["org_id created_at"])
recipes = Repository("recipes", Recipe, indexes=["org_id runs"])
