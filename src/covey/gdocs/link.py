"""Reads and writes the linked document's ID in config.json."""

import re

from covey.config.config_file import CONFIG_FILE, edit_config, read_config
from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError

_ID_PATTERN = re.compile(r"[A-Za-z0-9_-]{20,}")
_URL_PATTERN = re.compile(rf"/document/(?:u/\d+/)?d/({_ID_PATTERN.pattern})")


def parse_document_id(url_or_id: str) -> str:
    if url_match := _URL_PATTERN.search(url_or_id):
        return url_match[1]
    if _ID_PATTERN.fullmatch(url_or_id.strip()):
        return url_or_id.strip()
    raise CoveyError(
        f"{url_or_id[:100]!r} does not name a Google Doc. Paste the address that you edit it at, "
        "such as https://docs.google.com/document/d/ID/edit."
    )


def build_document_url(document_id: str) -> str:
    return f"https://docs.google.com/document/d/{document_id}/edit"


def read_link(state_directory: StateDirectory) -> str | None:
    match read_config(state_directory).get("doc"):
        case None:
            return None
        case {"documentId": str(document_id)} if _ID_PATTERN.fullmatch(document_id):
            return document_id
    raise CoveyError(
        f'"doc" in {state_directory.get_path(CONFIG_FILE)} names no document. Run `covey doc link` again.'
    )


def save_link(state_directory: StateDirectory, document_id: str | None) -> None:
    with edit_config(state_directory) as config:
        config.pop("doc", None)
        if document_id:
            config["doc"] = {"documentId": document_id, "url": build_document_url(document_id)}
