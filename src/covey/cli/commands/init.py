"""`covey init`."""

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

import click

from covey.cli.context import require_user
from covey.cli.output import print_fields, print_line, print_warning
from covey.cli.progress import Interruption, log_progress
from covey.errors import CoveyError

if TYPE_CHECKING:
    from covey.project.config import ProjectConfig


@click.command("init")
@click.option("--check", metavar="CMD", help="The shell command that tests the project. Default: detected.")
@click.option(
    "--setup",
    metavar="CMD",
    help='The shell command that prepares a worktree; "" for none. Default: detected.',
)
@click.option("-y", "--yes", is_flag=True, help="Approve the commands without being asked.")
def initialize_project(check: str | None, setup: str | None, yes: bool) -> int:
    """Find out how to set up and test this repository, and write covey.toml.

    If the file exists, this shows its values for approval on this machine. Either way it runs set-up and the
    check once, in a fresh worktree.
    """
    import msgspec

    from covey.config.state_directory import StateDirectory
    from covey.git.command import OperationStopped
    from covey.git.repository import Repository
    from covey.project.baseline import run_baseline
    from covey.project.config import CONFIG_FILE, ProjectConfig, read_config, write_config
    from covey.project.project import Project, find_config_file
    from covey.system.process_runner import ProcessRunner

    require_user("approve a project's commands")
    state_directory = StateDirectory.from_environment()
    with contextlib.closing(ProcessRunner()) as runner:
        repository = Repository(os.getcwd(), runner)
        path = find_config_file(repository.root) or repository.root / CONFIG_FILE
        file_config = read_config(path) if path.exists() else ProjectConfig()
        changes = {} if file_config.check else _detect_commands(repository.root, has_check=check is not None)
        if file_config.setup:
            changes.pop("setup", None)
        changes |= {key: value for key, value in (("setup", setup), ("check", check)) if value is not None}
        target = file_config.target or repository.get_current_branch() or ""
        file_config = msgspec.structs.replace(
            file_config, **changes, **({} if path.exists() else {"target": target})
        )
        project = Project(
            repository, msgspec.structs.replace(file_config, target=target), state_directory, log_progress
        )
        project.require_target_branch()
        if not file_config.check.strip():
            hint = "Give the command that tests it with --check CMD."
            raise CoveyError(f"No check was found for {repository.root}.", code="missing_check", hint=hint)
        _request_approval(project.config, project.copied_files, yes=yes)
        interruption = Interruption()
        try:
            report = run_baseline(project, log_progress, interruption.has_occurred)
        except OperationStopped:
            return interruption.exit_status
        if changes:
            write_config(path, changes if path.exists() else {**changes, "target": target})
        project.approvals.approve_config(file_config, path, target)
    if report.passed:
        print_line(f"The check passes on {target}, in {report.seconds:.1f} s.")
    else:
        print_warning(
            f"The check fails on {target}, in a fresh worktree:\n{report.log}\n"
            "No task can pass until that is fixed. If it needs ignored files, add them to `setup` or `copy`."
        )
    print_line(f"{'Wrote and approved' if changes else 'Approved'} {path}. Next:")
    print_line(
        '  covey task add "TITLE"\n  covey work --agent claude --merge    # or codex, gemini, or -- COMMAND'
    )
    return 0


def _detect_commands(root: Path, *, has_check: bool) -> dict[str, str]:
    from covey.project.detection import detect_toolchains

    toolchains = detect_toolchains(root, require_tests=not has_check)
    if toolchains:
        print_line(f"Detected {' and '.join(toolchain.name for toolchain in toolchains)}.")
    commands = {
        "setup": " && ".join(toolchain.setup for toolchain in toolchains if toolchain.setup),
        "check": " && ".join(toolchain.check for toolchain in toolchains),
    }
    return {key: command for key, command in commands.items() if command}


def _request_approval(config: ProjectConfig, copied_files: list[str], *, yes: bool) -> None:
    from covey.project.config import DEFAULT_PROTECTED_PATHS

    is_default = config.protected == DEFAULT_PROTECTED_PATHS
    fields = {
        "setup": config.setup or "(none)",
        "check": config.check,
        "target": config.target,
        "copy": ", ".join(copied_files[:10]) + ", …" * (len(copied_files) > 10) or "(no files)",
        "protected": "covey.toml and CI configuration"
        if is_default
        else ", ".join(config.protected) or "(none)",
    }
    print_fields(fields)
    print_line(
        "These commands run agents' code with your permissions. Covey runs them only on the work of this "
        "node, of nodes that you have paired with, and of your own user or organisation on a hub that you "
        "work for.\n"
        "Tasks' commits, with the history under them, are exchanged with each paired node that has run "
        "`covey init` in this repository too."
    )
    try:
        is_approved = yes or click.confirm("Approve them on this machine?", default=False)
    except click.Abort:
        is_approved = False
    if not is_approved:
        raise CoveyError("Nothing was approved or changed.", hint="--yes approves without asking.")
