"""Creates the checkout's .venv, and brings it up to date when the dependencies change."""

import hashlib
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV_DIRECTORY = ROOT / ".venv"
SCRIPTS = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")


def ensure_venv(extras: str = "") -> None:
    """Install Covey with the comma-separated `extras` into .venv, unless it is up to date."""
    if sys.version_info < (3, 14):  # noqa: UP036 - this runs before pip can check
        sys.exit(f"Covey needs Python 3.14 or later; this is {sys.version.split()[0]}.")
    inputs = (ROOT / "pyproject.toml").read_bytes() + (ROOT / "constraints.txt").read_bytes()
    expected_digest = hashlib.sha256(inputs + bytes(ROOT)).hexdigest()
    stamp_file = VENV_DIRECTORY / f"installed{extras and '-' + extras}"
    if stamp_file.exists() and stamp_file.read_text() == expected_digest:
        return
    # Progress goes to stderr: stdout may be an MCP client's pipe.
    print(f"Installing Covey into {VENV_DIRECTORY} ...", file=sys.stderr)
    if not (VENV_DIRECTORY / "pyvenv.cfg").exists():
        venv.create(VENV_DIRECTORY, with_pip=True, symlinks=os.name != "nt")
    pip = [SCRIPTS / "python", "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    target = f".[{extras}]" if extras else "."
    install = [*pip, "--constraint", "constraints.txt", "--editable", target]
    if subprocess.run(install, cwd=ROOT, stdin=subprocess.DEVNULL, stdout=sys.stderr).returncode:
        sys.exit("The install failed; pip's output is above.")
    stamp_file.write_text(expected_digest)
    (VENV_DIRECTORY / "installed").write_text(expected_digest)
