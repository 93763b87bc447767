"""The error for a feature whose optional dependencies are not installed."""

import importlib.util
import shlex
import sys

from covey.errors import CoveyError


def make_missing_extra_error(feature: str, extra: str) -> CoveyError:
    """Return an error saying that `feature` needs `extra`, with the command that installs it.

    The command names this interpreter, because the `pip` on PATH may belong to another environment.
    """
    python = shlex.quote(sys.executable)
    # Environments created by uv have no pip.
    has_pip = importlib.util.find_spec("pip")
    install_command = f"{python} -m pip install" if has_pip else f"uv pip install --python {python}"
    return CoveyError(
        f"{feature} needs the {extra} extra.",
        code="extra_missing",
        hint=f'Run: {install_command} "covey[{extra}]"',
    )
