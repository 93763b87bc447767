"""Steering and the Google Doc: three agent tools, followed by the operations of CLI commands."""

from typing import Any, Literal

from covey.operations.base import Operation
from covey.operations.results import Arrival, Result
from covey.operations.table import Text


class Published(Result, kw_only=True):
    section: str
    url: str


class SteeringReport(Result, kw_only=True):
    text: str = ""
    author: str = ""
    value: Any = None
    arrivals: dict[str, Arrival] = {}
    """After a change: by address, when each worker receives it."""


class DocReport(Result, kw_only=True):
    linked: bool
    document_id: str | None
    url: str | None
    polling: bool
    last_poll_at: str | None = None
    last_poll_ok: bool | None = None
    last_poll_error: str | None = None
    last_human_hash: str | None = None
    account: str = ""


class DocPublish(Operation[Published], kw_only=True):
    """Write in the Google Doc that people watch. status and plan are replaced; agent_log is added to."""

    operation_name = "doc_publish"
    redacted_fields = ("content",)

    section: Literal["status", "plan", "agent_log"]
    content: Text


class DocReadSteering(Operation[SteeringReport], kw_only=True):
    """What people want from the team, and who set it. refresh: read the Google Doc first."""

    operation_name = "doc_read_steering"

    repeatable = True
    refresh: bool = False


class DocStatus(Operation[DocReport], kw_only=True):
    """The Google Doc's address, and whether reading it works."""

    operation_name = "doc_status"

    repeatable = True


TOOLS: tuple[type[Operation[Any]], ...] = (DocPublish, DocReadSteering, DocStatus)


class SetSteering(Operation[SteeringReport], kw_only=True):
    """Set the steering as a human. If `text` is None, only report it."""

    operation_name = "steer"

    text: str | None = None


class CreateDoc(Operation[DocReport], kw_only=True):
    """Make a document, share it and link it."""

    operation_name = "create_doc"

    title: str
    share: tuple[str, ...] = ()
    with_anyone: bool = False
    key_path: str = ""


class LinkDoc(Operation[DocReport], kw_only=True):
    """Link an existing document, adding the headings that it lacks."""

    operation_name = "link_doc"

    document: str
    key_path: str = ""


class UnlinkDoc(Operation[DocReport], kw_only=True):
    """Stop using the document, which is left as it is."""

    operation_name = "unlink_doc"


class ShowDoc(Operation[DocReport], kw_only=True):
    """Report on the link, whether or not it works."""

    operation_name = "show_doc"
