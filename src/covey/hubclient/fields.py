"""Constrained field types shared by the request structs."""

from typing import Annotated, Any

from msgspec import Meta, Struct

MAX_CREDITS = 10**9
MAX_RESULT_BYTES = 8 * 2**20

Json = Any
Id = Annotated[str, Meta(min_length=1, max_length=128)]
Name = Annotated[str, Meta(max_length=200)]
Title = Annotated[str, Meta(pattern=r"\S", max_length=500)]
Note = Annotated[str, Meta(max_length=4000)]
Description = Annotated[str, Meta(max_length=200_000)]
Names = Annotated[list[Name], Meta(max_length=100)]
Keywords = Note | Annotated[list[Note], Meta(max_length=200)]
"""A list, or one comma-separated string."""
Credits = Annotated[float, Meta(ge=0, le=MAX_CREDITS)]
Score = Annotated[float, Meta(ge=0, le=100)]
Tier = Annotated[int, Meta(ge=0, le=5)]
Limit = Annotated[int, Meta(ge=1, le=500)]
Position = Annotated[int, Meta(ge=0, le=2**53)]
Lifetime = Annotated[int, Meta(ge=1000, le=365 * 86_400_000)]


def with_example(value: Json) -> Meta:
    """Return metadata that adds `value` to the OpenAPI and error examples of a field."""
    return Meta(examples=[value])


class Nothing(Struct):
    pass


class Page(Struct, kw_only=True):
    limit: Limit = 50


class Status(Struct):
    status: str


class Correction(Struct, omit_defaults=True):
    problem: str
    fix: str
    example: dict[str, Json] | None = None
    """A request of the right shape: its body or, for a GET, its query."""
    doc: str | None = None
    """Where the hub describes the route."""


class ErrorBody(Struct):
    error: str
    correction: Correction
