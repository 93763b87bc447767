"""Runs the diagnostic checks, and prints their findings and fixes."""

import os
import shutil
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import click
import msgspec

from covey.cli.commands.doctor.clients import check_clients
from covey.cli.commands.doctor.models import Finding
from covey.cli.commands.doctor.node import check_files, check_kept_directories, check_node
from covey.cli.commands.doctor.notifications import check_notifications
from covey.cli.commands.doctor.peers import check_network
from covey.cli.commands.doctor.replicas import check_replicas
from covey.cli.output import sanitize_text
from covey.config.endpoint import SERVICES_DIRECTORY
from covey.config.node_settings import NodeSettings
from covey.config.peers import read_peers
from covey.config.settings import load_settings
from covey.config.state_directory import StateDirectory

_LEVEL_COLORS = {"ok": "green", "note": "cyan", "problem": "red"}
_LEVEL_WIDTH = len("problem  ")


@click.command("doctor")
@click.option("--json", "as_json", is_flag=True, help="Print the findings as JSON.")
@click.option(
    "--wait",
    type=click.FloatRange(0, 120),
    default=3,
    show_default=True,
    help="Seconds to wait for disconnected peers.",
)
def run_doctor(as_json: bool, wait: float) -> None:
    """Check the settings, the node, its peers and your clients. Exits 1 if there is a problem."""
    findings = []
    for finding in _run_checks(StateDirectory.from_environment(), wait):
        findings.append(finding)
        if not as_json:
            _print_finding(finding)
    problem_count = sum(finding.level == "problem" for finding in findings)
    if as_json:
        click.echo(msgspec.json.encode(findings))
    else:
        click.echo(f"\n{problem_count or 'No'} problem{'' if problem_count == 1 else 's'} found.")
    sys.exit(1 if problem_count else 0)


def _run_checks(state_directory: StateDirectory, wait: float) -> Iterator[Finding]:
    yield from (file_findings := list(check_files(state_directory)))
    are_readable = all(finding.level != "problem" for finding in file_findings)
    node_finding, status = check_node(state_directory, are_readable, wait)
    yield node_finding
    if status and are_readable:
        yield from check_network(
            status, load_settings(state_directory, NodeSettings), read_peers(state_directory)
        )
    if status and node_finding.level == "ok" and any(peer.runs == "Covey" for peer in status.peers):
        yield from check_replicas(state_directory)
    if status and status.open_tasks and node_finding.level == "ok":
        # Imported lazily, since it loads every operation.
        from covey.cli.commands.doctor.tasks import check_tasks

        yield from check_tasks(state_directory)
    if are_readable:
        yield from check_notifications(state_directory, load_settings(state_directory, NodeSettings))
    if os.path.isdir(state_directory.get_path(SERVICES_DIRECTORY)):
        from covey.cli.commands.doctor.services import check_services

        yield from check_services(state_directory)
    yield from check_kept_directories(state_directory)
    yield from check_clients(state_directory, Path.cwd())


def _print_finding(finding: Finding) -> None:
    first, *rest = [
        *_wrap_text(f"{finding.subject}: {finding.what}", ""),
        *(line for fix in finding.fixes for line in _wrap_text(f"- {fix}", "  ")),
    ]
    click.echo(click.style(finding.level.ljust(_LEVEL_WIDTH), fg=_LEVEL_COLORS[finding.level]) + first)
    for line in rest:
        click.echo(" " * _LEVEL_WIDTH + line)


def _wrap_text(text: str, indent: str) -> list[str]:
    """Wrap `text` without splitting paths or keys, so that they can be copied."""
    width = max(30, shutil.get_terminal_size().columns - _LEVEL_WIDTH) if sys.stdout.isatty() else sys.maxsize
    return textwrap.wrap(
        sanitize_text(text), width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
