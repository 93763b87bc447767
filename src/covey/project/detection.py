"""Guesses a repository's set-up and check from the manifests and lock files at its root."""

import contextlib
import json
import re
import tomllib
from pathlib import Path
from typing import Any

import msgspec

from covey.system.virtual_environments import PYTHON_COMMAND, SCRIPTS_DIRECTORY

_TEST_GROUPS = ("test", "tests", "testing", "dev")
_REQUIREMENTS_FILES = (
    "requirements.txt",
    *(
        pattern.format(name)
        for name in _TEST_GROUPS
        for pattern in ("requirements-{}.txt", "{}-requirements.txt")
    ),
    *(
        pattern.format(name)
        for name in _TEST_GROUPS
        for pattern in ("requirements_{}.txt", "requirements/{}.txt")
    ),
)


class Toolchain(msgspec.Struct, frozen=True):
    """The commands of one language's tools."""

    name: str
    setup: str
    check: str


def detect_toolchains(root: Path, *, require_tests: bool) -> list[Toolchain]:
    """Return a toolchain for each language at `root`. A Makefile is the last resort."""
    detected = (
        _detect_python(root, require_tests),
        _detect_node(root, require_tests),
        _detect_cargo(root),
        _detect_go(root),
    )
    toolchains = [toolchain for toolchain in detected if toolchain]
    return toolchains or [toolchain for toolchain in [_detect_make(root)] if toolchain]


def _detect_python(root: Path, require_tests: bool) -> Toolchain | None:
    pyproject: dict[str, Any] = {}
    with contextlib.suppress(tomllib.TOMLDecodeError):
        pyproject = tomllib.loads(_read_text(root / "pyproject.toml"))
    requirements = [name for name in _REQUIREMENTS_FILES if (root / name).is_file()]
    is_package = bool({"project", "build-system"} & pyproject.keys()) or (root / "setup.py").is_file()
    test_patterns = ("test*.py", "*/test_*.py", "*/*_test.py", "test*/**/*.py", "src/**/test_*.py")
    has_tests = any(next(root.glob(pattern), None) for pattern in test_patterns)
    if (require_tests and not has_tests) or not (
        is_package or requirements or "pytest" in pyproject.get("tool", {})
    ):
        return None
    # A "dev" group often adds linters and documentation tools, so it is used only when there is no other.
    extras = [n for n in _TEST_GROUPS if n in pyproject.get("project", {}).get("optional-dependencies", {})][
        :1
    ]
    groups = [name for name in _TEST_GROUPS if name in pyproject.get("dependency-groups", {})][:1]
    if (root / "uv.lock").is_file():
        options = "".join(
            [*(f" --extra {name}" for name in extras), *(f" --group {name}" for name in groups)]
        )
        has_pytest = 'name = "pytest"' in _read_text(root / "uv.lock")
        test_module = "pytest" if has_pytest else "unittest"
        return Toolchain("uv", f"uv sync --locked{options}", f"uv run --no-sync python -m {test_module}")
    if (root / "poetry.lock").is_file():
        return Toolchain("Poetry", "poetry install", "poetry run pytest")
    arguments = [f'-e ".[{extras[0]}]"' if extras else "-e ."] * is_package
    arguments += [*(f"--group {name}" for name in groups), *(f"-r {name}" for name in requirements), "pytest"]
    install = f"{Path('.venv', SCRIPTS_DIRECTORY, 'python')} -m pip install -q {' '.join(arguments)}"
    return Toolchain("pip", f"{PYTHON_COMMAND} -m venv .venv && {install}", "python -m pytest")


def _detect_node(root: Path, require_tests: bool) -> Toolchain | None:
    try:
        package = dict(json.loads(_read_text(root / "package.json")))
        if require_tests and "no test specified" in package["scripts"]["test"]:
            return None
    except ValueError, KeyError, TypeError:
        return None
    package_manager = str(package.get("packageManager", "")).partition("@")[0]
    if (root / "pnpm-lock.yaml").is_file():
        return Toolchain("pnpm", "pnpm install --frozen-lockfile", "pnpm test")
    if package_manager == "pnpm":
        return Toolchain("pnpm", "pnpm install", "pnpm test")
    if (root / "yarn.lock").is_file():
        return Toolchain("Yarn", "yarn install", "yarn test")
    has_lock_file = (root / "package-lock.json").is_file() or (root / "npm-shrinkwrap.json").is_file()
    return Toolchain("npm", "npm ci" if has_lock_file else "npm install --no-package-lock", "npm test")


def _detect_cargo(root: Path) -> Toolchain | None:
    return Toolchain("Cargo", "", "cargo test --workspace") if (root / "Cargo.toml").is_file() else None


def _detect_go(root: Path) -> Toolchain | None:
    return Toolchain("Go", "", "go test ./...") if (root / "go.mod").is_file() else None


def _detect_make(root: Path) -> Toolchain | None:
    makefile = "\n".join(_read_text(root / name) for name in ("GNUmakefile", "Makefile", "makefile"))
    targets = [name for name in ("test", "check") if re.search(rf"^{name}\s*:(?!=)", makefile, re.MULTILINE)]
    return Toolchain("make", "", f"make {targets[0]}") if targets else None


def _read_text(path: Path) -> str:
    return path.read_text("utf-8-sig", "replace") if path.is_file() else ""
