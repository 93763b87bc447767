"""Tables for what the nodes of one run share: a team, messages, files and traces."""

from typing import Any

from msgspec import Struct

from covey.hub.db.repository import Repository

STAGING_PREFIX = "staged:"
"""With a user's id, the `run_id` of an artifact that the user has uploaded for a later request."""


class Member(Struct):
    """A node in a run's team, or a participant of a session."""

    run_id: str
    node_id: str
    role: str
    joined_at: int
    active_at: int
    active: bool = True
    nudged: bool = False


class Message(Struct):
    """A message between the members of a run."""

    id: str
    run_id: str
    seq: int
    node_id: str
    to_node_id: str | None
    type: str
    content: Any
    reference_id: str | None
    round: int | None
    created_at: int
    blind: bool = False


class Artifact(Struct):
    """A file in a run's workspace. Its content is in the blob store. An empty `sha256` marks a deletion."""

    id: str
    run_id: str
    seq: int
    task_id: str
    node_id: str | None
    filename: str
    type: str
    size: int
    sha256: str
    created_at: int


class Trace(Struct):
    """A trace record of a run."""

    id: str
    run_id: str
    node_id: str | None
    type: str
    data: Any
    created_at: int


members = Repository("members", Member, "run_id node_id", ["node_id joined_at"])
messages = Repository("messages", Message, indexes=["run_id seq"])
artifacts = Repository("artifacts", Artifact, indexes=["run_id seq"])
traces = Repository("traces", Trace, indexes=["run_id created_at"])
