"""The swarm's shared memory: lessons, earlier results, the knowledge graph and subscriptions."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from covey.hubclient.fields import Id, Note, Page

MemoryKind = Literal["lesson", "result", "entity"]


class Entity(Struct, frozen=True):
    name: str
    description: str = ""


class Relation(Struct, frozen=True):
    source: str
    relation: str
    target: str


class Learnt(Struct, frozen=True):
    lessons: list[str] = []
    entities: list[Entity] = []
    relations: list[Relation] = []


class MemoryQuery(Page):
    q: Note = ""
    kind: MemoryKind | None = None


class Recollection(Struct):
    id: str
    kind: str
    name: str
    """An entity's name, or the title of the run that it came from."""
    text: str
    source_id: str
    """A task's or an asset's id."""
    created_at: str
    relevance: float


class Recollections(Struct):
    results: list[Recollection]
    matched_by: str


class Lessons(Struct):
    lessons: list[Recollection]


class Entities(Struct):
    entities: list[Recollection]


class EntityRef(Struct):
    entity_id: Id


class Edge(Struct):
    source_id: str
    source: str
    relation: str
    target_id: str
    target: str


class EntityView(Struct):
    entity: Recollection
    relations: list[Edge]


class Subscribe(Struct):
    topic: Annotated[str, Meta(pattern=r"\S", max_length=200)]
    action: Literal["subscribe", "unsubscribe"] = "subscribe"


class Topics(Struct):
    subscriptions: list[str]


class Partner(Struct):
    node_id: str
    synergy: float


class Partners(Struct):
    partners: list[Partner]
