"""The identity of an imported task in the tool that planned it."""

from typing import Annotated

import msgspec
from msgspec import Meta

_Name = Annotated[str, Meta(max_length=200)]


class TaskOrigin(msgspec.Struct, frozen=True):
    """Lets a later import recognise a task, even after it is edited in Covey or renumbered in its file."""

    format: _Name
    scope: _Name
    """The feature, tag, project or repository within which `id` is unique."""
    id: _Name
    title: _Name
