"""Installs the `hyperswarm` npm package into a state directory."""

import asyncio
import contextlib
import os
import shutil
import tempfile

from covey.config.state_directory import StateDirectory
from covey.errors import CoveyError
from covey.system.files import remove_tree, replace_path

VERSION = "4.17.2"
MANUAL_INSTALL_HINT = (
    f"Run `npm install --prefix DIR hyperswarm@{VERSION}` and set NODE_PATH to DIR/node_modules"
)

_INSTALL_TIMEOUT_SECONDS = 600
_NPM_FLAGS = ("--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier", "--loglevel=error")


def get_modules_directory(state_directory: StateDirectory) -> str:
    return state_directory.get_path(f"hyperswarm-{VERSION}", "node_modules")


async def install_package(state_directory: StateDirectory) -> None:
    """Install the package into `state_directory` atomically."""
    npm = shutil.which("npm")
    if npm is None:
        raise CoveyError(
            "npm is missing, so the hyperswarm package cannot be installed.",
            code="transport_unavailable",
            hint=f"{MANUAL_INSTALL_HINT}.",
        )
    target = os.path.dirname(get_modules_directory(state_directory))
    with tempfile.TemporaryDirectory(
        dir=state_directory.path, prefix=".npm-", ignore_cleanup_errors=True
    ) as staging_directory:
        process = await asyncio.create_subprocess_exec(
            *(npm, "install", "--prefix", ".", *_NPM_FLAGS, f"hyperswarm@{VERSION}"),
            cwd=staging_directory,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            _, stderr = await asyncio.wait_for(process.communicate(), _INSTALL_TIMEOUT_SECONDS)
        except TimeoutError:
            stderr = b"it took too long"
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        if process.returncode != 0:
            cause = stderr.decode(errors="replace").strip().partition("\n")[0]
            raise CoveyError(
                f"npm could not install hyperswarm ({cause}).",
                code="transport_unavailable",
                hint=f"{MANUAL_INSTALL_HINT}.",
            )
        await asyncio.to_thread(remove_tree, target)
        replace_path(staging_directory, target)
