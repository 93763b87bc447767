"""Generates the command reference from the commands: `python -m covey.cli.reference PAGE`."""

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from covey.cli.main import root_group

GENERATED_MARKER = (
    "<!-- From here on, written by: python -m covey.cli.reference docs/reference/commands.md -->"
)


def regenerate_reference(page: str) -> str:
    """Return `page` with everything after `GENERATED_MARKER` regenerated."""
    sections = _render_sections(root_group, click.Context(root_group, info_name="covey"))
    return (
        "\n\n".join([page.partition(GENERATED_MARKER)[0] + GENERATED_MARKER, *filter(None, sections)]) + "\n"
    )


def _render_sections(command: click.Command, context: click.Context) -> Iterator[str]:
    pieces = [piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]"]
    yield f"### `{' '.join([context.command_path, *pieces])}`"
    for paragraph in inspect.cleandoc((command.help or "").partition("\f")[0]).split("\n\n"):
        yield f"```\n{paragraph[2:]}\n```" if paragraph.startswith("\b\n") else _escape_markdown(paragraph)
    records = (
        option.get_help_record(context) for option in command.params if isinstance(option, click.Option)
    )
    rows = [[f"`{names}`", " ".join(_escape_markdown(text).split())] for names, text in filter(None, records)]
    if rows:
        lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in rows)
        yield "\n".join(["| Option | Meaning |", "|---|---|", *(f"| {line} |" for line in lines)])
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            if (subcommand := command.get_command(context, name)) and not subcommand.hidden:
                yield from _render_sections(subcommand, click.Context(subcommand, context, name))


def _escape_markdown(help_text: str) -> str:
    """Escape the markup characters in `help_text`, except inside code spans."""
    return re.sub(r"(`[^`]*`)|[<*$]", lambda match: match[1] or f"\\{match[0]}", help_text)


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(regenerate_reference(path.read_text("utf-8")), "utf-8", newline="\n")
