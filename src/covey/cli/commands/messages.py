"""`covey say`, `covey ask` and `covey inbox`."""

import math

import click

from covey.cli.commands.agents import complete_agent
from covey.cli.context import pass_session, read_text_argument, strip_model_notes
from covey.cli.invocation import get_invocation, require_local_process
from covey.cli.output import print_data, print_json, print_line
from covey.client.mailbox import Mailbox
from covey.client.session import Session
from covey.errors import CoveyError
from covey.operations.arrivals import format_arrivals
from covey.operations.results import Event
from covey.operations.table import AskPeer, ReplyToPeer, SendPeerMessage


@click.command("say")
@click.argument("words", nargs=-1, required=True, metavar="TEXT")
@click.option("--to", metavar="AGENT", shell_complete=complete_agent, help="Send it only to this agent.")
@click.option(
    "--reply",
    "corr",
    metavar="CORR",
    help="Answer the question with this correlation id, which `covey inbox` shows.",
)
@pass_session
def send_message(
    session: Session, words: tuple[str, ...], to: str | None, corr: str | None, as_json: bool
) -> None:
    """Send a message to everyone, or to one agent. `-` reads it from stdin."""
    if to == "" or (corr and not to):
        raise click.UsageError("--to must name an agent." if to == "" else "--reply needs --to.")
    text = _read_message_text(words)
    reply = session.send_request(
        ReplyToPeer(to=to, corr=corr, answer=text)
        if to and corr
        else SendPeerMessage(message=text, node_id=to)
    )
    if as_json:
        print_json(strip_model_notes(reply.result))
    else:
        print_line(reply.text)


@click.command("ask")
@click.argument("agent", shell_complete=complete_agent)
@click.argument("words", nargs=-1, required=True, metavar="QUESTION")
@click.option(
    "--wait",
    type=click.IntRange(0),
    default=120,
    show_default=True,
    metavar="SECONDS",
    help="The timeout for the answer. With 0, read it later with `covey inbox`.",
)
@pass_session
def ask_question(session: Session, agent: str, words: tuple[str, ...], wait: int, as_json: bool) -> None:
    """Ask an agent a question, and print its answer. `-` reads the question from stdin."""
    sent = session.call(AskPeer(node_id=agent, question=_read_message_text(words)))
    hint = "`covey inbox` will have the answer."
    if not wait:
        if as_json:
            print_json(strip_model_notes(sent))
        else:
            print_line(
                f"{'Asked' if sent.delivered_now else 'Queued until they return'} ({sent.corr})."
                f"{format_arrivals(sent.arrivals)} {hint}"
            )
        return
    if not sent.delivered_now:
        click.echo("They are away, so the question waits for them.", err=True)
    elif {*sent.arrivals.values()} & {"next_prompt", "after_user_input", "next_task"}:
        click.echo(format_arrivals(sent.arrivals).strip(), err=True)
    reply = Mailbox(session).wait_for_reply(sent.corr, wait)
    if reply is None:
        raise CoveyError(f"No answer in {wait} s. The question stands ({sent.corr}), and {hint}")
    if as_json:
        print_json(reply)
    else:
        print_data(reply.text)


@click.command("inbox")
@click.option("--wait", type=click.IntRange(0), default=0, metavar="SECONDS", help="Wait this long for mail.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing mail. With --json, one message a line.")
@click.option("--peek", is_flag=True, help="Leave the mail unread.")
@pass_session
def show_inbox(session: Session, wait: int, follow: bool, peek: bool, as_json: bool) -> None:
    """Print unread messages, questions and notices."""
    if wait or follow:
        require_local_process()
    mailbox, printed_seqs = Mailbox(session), set[int]()
    while True:
        messages = mailbox.peek_unread(
            lambda event: event.seq not in printed_seqs, math.inf if follow else wait
        )
        if as_json and not follow:
            print_json(messages)
        elif not messages:
            print_line("No unread mail.")
        else:
            for event in messages:
                (print_json if as_json else _print_message)(event)
        if peek:
            printed_seqs.update(event.seq for event in messages)
        else:
            # Mark messages read only after they are printed.
            get_invocation().wait_until_printed()
            mailbox.mark_read(messages)
        if not follow:
            return


def _read_message_text(words: tuple[str, ...]) -> str:
    text = read_text_argument(" ".join(words))
    if not text.strip():
        raise click.UsageError("The message is empty.")
    return text


def _print_message(event: Event) -> None:
    if event.kind == "message":
        action = {"ask": "asks", "reply": f"answers {event.corr}"}.get(event.intent, "says")
    else:
        action = f"about {event.task_id}" if event.task_id else event.kind.replace("_", " ")
    print_line(
        " ".join(f"{event.at[:19].replace('T', ' ')} UTC {event.address or 'the node'} {action}:".split())
    )
    # The line prefix keeps a message body from imitating the header of another message.
    print_line("\n".join(f"  | {line}" for line in event.text.splitlines()))
    if event.intent == "ask":
        import shlex

        command = shlex.join(["covey", "say", "--to", event.address, "--reply", event.corr])
        print_line(f"  To answer: {' '.join(command.splitlines())} TEXT")
