"""The environment of a command in a worktree, in which nothing resolves to the user's checkout's code."""

import os
from collections.abc import Mapping
from pathlib import Path

from covey.system.virtual_environments import SCRIPTS_DIRECTORY

_SEARCH_PATH_VARIABLES = ("PATH", "PYTHONPATH", "NODE_PATH")


def build_worktree_environment(
    environment: Mapping[str, str], checkout_root: Path, worktree_root: Path
) -> dict[str, str]:
    """Return `environment` with its references to `checkout_root` redirected to `worktree_root`."""
    result = dict(environment)
    for name in _SEARCH_PATH_VARIABLES:
        if name in result:
            entries = result[name].split(os.pathsep)
            result[name] = os.pathsep.join(
                _redirect_entry(entry, checkout_root, worktree_root) for entry in entries
            )
    virtual_environments = (worktree_root / name for name in (".venv", "venv"))
    if own := next((path for path in virtual_environments if (path / "pyvenv.cfg").is_file()), None):
        result["VIRTUAL_ENV"] = str(own)
        _prepend_entry(result, "PATH", own / SCRIPTS_DIRECTORY)
    elif any((worktree_root / name).is_file() for name in ("pyproject.toml", "setup.py")):
        # An outside interpreter may have the user's checkout installed in editable mode.
        source_directory = worktree_root / "src"
        is_source_root = source_directory.is_dir() and not (source_directory / "__init__.py").exists()
        _prepend_entry(result, "PYTHONPATH", source_directory if is_source_root else worktree_root)
    return result


def remove_checkout_virtual_environment(environment: dict[str, str], checkout_root: Path) -> None:
    """Deactivate a virtual environment of `checkout_root`, so that set-up cannot install a worktree in it."""
    active = environment.get("VIRTUAL_ENV")
    if active and Path(active).resolve().is_relative_to(checkout_root):
        del environment["VIRTUAL_ENV"]
        entries = environment.get("PATH", "").split(os.pathsep)
        environment["PATH"] = os.pathsep.join(
            entry for entry in entries if Path(entry).parent != Path(active)
        )


def _redirect_entry(entry: str, checkout_root: Path, worktree_root: Path) -> str:
    path = Path(os.path.realpath(entry))
    if (
        not os.path.isabs(entry)
        or not path.is_relative_to(checkout_root)
        or path.is_relative_to(worktree_root)
    ):
        return entry
    counterpart = worktree_root / path.relative_to(checkout_root)
    return str(counterpart) if counterpart.exists() else entry


def _prepend_entry(environment: dict[str, str], name: str, entry: Path) -> None:
    environment[name] = os.pathsep.join(filter(None, [str(entry), environment.get(name)]))
