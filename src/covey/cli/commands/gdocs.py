"""`covey doc`: manages the linked Google Doc."""

import os
import re

import click
import msgspec

from covey.cli.context import require_user
from covey.cli.output import print_fields, print_line, print_warning
from covey.client.rpc import RpcClient
from covey.config.state_directory import StateDirectory, get_env
from covey.errors import CoveyError
from covey.operations.base import Operation
from covey.operations.gdocs import CreateDoc, DocReport, LinkDoc, ShowDoc, UnlinkDoc
from covey.system.permissions import is_readable_by_others

_EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.[^@\s]+")

_key_option = click.option(
    "--key", metavar="FILE", help="A service account's JSON key. Its path is saved as google_sa_json."
)


@click.group("doc")
def doc_group() -> None:
    """Manage a Google Doc in which agents report and users steer."""


@doc_group.command("create")
@click.option("--title", default="Covey Mission", show_default=True)
@click.option("--share", metavar="EMAIL", multiple=True, help="Give this user edit access. Repeatable.")
@click.option(
    "--anyone", is_flag=True, help="Give edit access to anyone with the link, who can then steer your agents."
)
@_key_option
def create_document(title: str, share: tuple[str, ...], anyone: bool, key: str | None) -> None:
    """Create, share and link a document."""
    require_user("make the team's document")
    emails = tuple(
        dict.fromkeys(email for raw_value in share for email in re.findall(r"[^,;\s]+", raw_value))
    )
    if invalid_emails := [email for email in emails if not _EMAIL.fullmatch(email)]:
        raise CoveyError(f"{invalid_emails[0]!r} is not an email address. Use --share name@example.com.")
    if not (emails or anyone):
        raise CoveyError("Nobody could open the document. Add --share EMAIL for each user, or --anyone.")
    report = _call_node(
        CreateDoc(title=title, share=emails, with_anyone=anyone, key_path=_resolve_key_path(key))
    )
    print_line(f"Made and linked {report.url}")
    if emails:
        print_line(f"Shared it with {', '.join(emails)}.")
    if anyone:
        print_warning("Anyone who has the link can edit the document, and so steer your agents.")


@doc_group.command("link")
@click.argument("document", metavar="URL_OR_ID")
@_key_option
def link_document(document: str, key: str | None) -> None:
    """Link a document that is shared with the service account. Missing headings are added."""
    require_user("link the team's document")
    print_line(f"Linked {_call_node(LinkDoc(document=document, key_path=_resolve_key_path(key))).url}")


@doc_group.command("unlink")
def unlink_document() -> None:
    """Unlink the document. The document and the current steering text are unchanged."""
    require_user("unlink the team's document")
    report = _call_node(UnlinkDoc())
    print_line(f"Unlinked {report.url}" if report.linked else "No document is linked.")


@doc_group.command("status")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def show_status(as_json: bool) -> None:
    """Show the linked document, and whether reading it works."""
    report = _call_node(ShowDoc())
    if as_json:
        click.echo(msgspec.json.encode(report))
    elif report.linked or report.last_poll_error:
        fields = {
            "Document": report.url,
            "Account": report.account,
            "Last read": report.last_poll_at or "never",
            "State": report.last_poll_error or "working",
        }
        print_fields({name: value for name, value in fields.items() if value})
    else:
        print_line("No document is linked. Use `covey doc link URL` or `covey doc create`.")


def _call_node(operation: Operation[DocReport]) -> DocReport:
    with RpcClient(StateDirectory.from_environment()) as client:
        return client.call(operation)


def _resolve_key_path(option: str | None) -> str:
    """Return the key file's absolute path. A running node has neither this shell's environment nor its
    directory.
    """
    raw_value = option or get_env("GOOGLE_SA_JSON")
    if not raw_value:
        return ""
    path = os.path.abspath(os.path.expanduser(raw_value))
    if is_readable_by_others(path):
        print_warning(f"Other users of this machine can read {path}. Run `chmod 600` on it.")
    return path
