"""Installs the npm packages through which Claude Code and Codex implement ACP."""

import os
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
from filelock import FileLock

from covey.errors import CoveyError
from covey.project.project import Log
from covey.system.files import remove_tree, replace_path
from covey.system.process_runner import ProcessRunner

_MIN_NODE_VERSION = "22"
_INSTALL_TIMEOUT_SECONDS = 600
_VERSION_TIMEOUT_SECONDS = 60
# The optional dependencies are copies of the vendors' CLIs, of 700 MB.
_NPM_OPTIONS = ("--omit=optional", "--ignore-scripts", "--no-audit", "--no-fund", "--loglevel=error")


class Adapter(msgspec.Struct, frozen=True):
    """`min_cli_version` is the oldest release of the vendor's CLI that this version supports."""

    name: str
    version: str
    min_cli_version: str

    @property
    def package(self) -> str:
        return f"@agentclientprotocol/{self.name}"


CLAUDE_ADAPTER = Adapter("claude-agent-acp", "0.119.2", min_cli_version="2.1.327")
CODEX_ADAPTER = Adapter("codex-acp", "2.18.0", min_cli_version="0.166.0")


def prepare_adapter(adapter: Adapter, parent: Path, runner: ProcessRunner, log: Log) -> list[str]:
    """Return the command that runs `adapter`, after installing it under `parent` if it is not there."""
    node_hint = f"Install Node.js {_MIN_NODE_VERSION} or later, with npm, from https://nodejs.org."
    if not (node := shutil.which("node")):
        message = f"Node.js was not found on PATH, and the adapter {adapter.name} needs it."
        raise CoveyError(message, code="missing_program", hint=node_hint)
    require_version([node], "Node.js", _MIN_NODE_VERSION, runner, hint=node_hint)
    directory = parent / f"{adapter.name}-{adapter.version}"
    script_path = directory / "node_modules" / adapter.package / "dist" / "index.js"
    if not script_path.is_file():
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(parent / "install.lock"):
            if not script_path.is_file():
                log(f"installing {adapter.package} {adapter.version} into {directory}")
                _install_adapter(adapter, directory, runner)
    return [os.path.abspath(node), str(script_path)]


def require_version(
    command: Sequence[str], title: str, min_version: str, runner: ProcessRunner, *, hint: str
) -> None:
    """Raise CoveyError if `command --version` prints a version before `min_version`."""
    result = runner.run_process(
        [*command, "--version"], Path.cwd(), os.environ, timeout_seconds=_VERSION_TIMEOUT_SECONDS
    )
    match = re.search(r"\d+(?:\.\d+)+", result.stdout.decode(errors="replace"))
    if match and _parse_version(match[0]) < _parse_version(min_version):
        message = f"{title} {match[0]} is too old: version {min_version} or later is required."
        raise CoveyError(message, code="unsupported_version", hint=hint)


def _install_adapter(adapter: Adapter, directory: Path, runner: ProcessRunner) -> None:
    requirement = f"{adapter.package}@{adapter.version}"
    hint = f'To install it yourself, run: npm install --omit=optional --prefix "{directory}" {requirement}'
    if not (npm := shutil.which("npm")):
        message = f"npm was not found on PATH, so {requirement} cannot be installed."
        raise CoveyError(message, code="missing_program", hint=f"Install npm. {hint}")
    with tempfile.TemporaryDirectory(
        dir=directory.parent, prefix=".npm-", ignore_cleanup_errors=True
    ) as name:
        command = [npm, "install", "--prefix", ".", *_NPM_OPTIONS, requirement]
        result = runner.run_process(command, name, os.environ, timeout_seconds=_INSTALL_TIMEOUT_SECONDS)
        if not result.succeeded:
            cause = " ".join(result.stderr.decode(errors="replace").strip().splitlines()[:3])
            cause = f"it took over {_INSTALL_TIMEOUT_SECONDS} s" if result.stop_reason else cause
            raise CoveyError(
                f"npm could not install {requirement}: {cause}", code="install_failed", hint=hint
            )
        remove_tree(directory)
        replace_path(name, directory)


def _parse_version(text: str) -> list[int]:
    return [int(part) for part in text.split(".")]
