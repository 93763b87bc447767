"""The environment in which a demo runs git and its agents."""

import os
import sys
from pathlib import Path


def build_demo_environment(root: Path) -> dict[str, str]:
    """Return variables that replace the user's git settings with a file that this writes in `root`."""
    (root / "gitconfig").write_text("[user]\nname = Covey demo\nemail = demo@example.invalid\n")
    return {name: value for name, value in os.environ.items() if not name.startswith("GIT_")} | {
        "PATH": os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")]),
        "GIT_CONFIG_GLOBAL": str(root / "gitconfig"),
        "GIT_CONFIG_NOSYSTEM": "1",
        "PYTHONUTF8": "1",
    }
