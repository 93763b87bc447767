"""Reads, validates and writes `covey.toml`."""

import difflib
import re
import string
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from covey.errors import CoveyError

CONFIG_FILE = "covey.toml"
DEFAULT_SETUP_INPUTS = (
    *("pyproject.toml", "setup.py", "setup.cfg", "requirements*.txt", "uv.lock", "poetry.lock"),
    *("package.json", "package-lock.json", "pnpm-lock.yaml", "yarn.lock", "Cargo.lock", "go.mod", "go.sum"),
)
DEFAULT_PROTECTED_PATHS = (
    *(f"/{CONFIG_FILE}", "/.worktreeinclude", "/.github/workflows", "/.github/actions", "/.gitlab-ci.yml"),
    *(
        "/.circleci",
        "/.buildkite",
        "/.ci",
        "/.travis.yml",
        "/azure-pipelines.yml",
        "/bitbucket-pipelines.yml",
    ),
    "/Jenkinsfile",
)

_MESSAGE_FIELDS = ("summary", "title", "task_id")
_EXPECTED_VALUES = {
    "setup": "one shell command, in quotes",
    "setup_inputs": "a list of path patterns",
    "copy": "a list of path patterns",
    "check": "one shell command, in quotes",
    "check_timeout_seconds": "a number above 0",
    "target": "the name of a branch, in quotes",
    "commit_message": "a template, in quotes",
    "protected": "a list of path patterns",
}

Command = Annotated[str, Meta(pattern=r"^[^\0]*$")]
Patterns = tuple[Annotated[str, Meta(pattern=r"^[^\0\n]+$")], ...]


class ProjectConfig(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The keys of `covey.toml`. Patterns have the syntax of `.gitignore`."""

    setup: Command = ""
    setup_inputs: Patterns = DEFAULT_SETUP_INPUTS
    copy: Patterns = ("/.env", "/.env.*")
    check: Command = ""
    check_timeout_seconds: Annotated[float, Meta(gt=0, le=1e9)] = 1800
    target: Command = ""
    commit_message: Annotated[str, Meta(pattern=r"\S")] = "{summary}"
    protected: Patterns = DEFAULT_PROTECTED_PATHS


def read_config(path: Path) -> ProjectConfig:
    """Parse the file at `path`. Raise CoveyError, naming the key, if a value is invalid."""
    try:
        document = tomllib.loads(_read_text(path))
    except UnicodeDecodeError:
        raise _build_error(path, "is not UTF-8 text", "Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        line = "".join(error.doc.splitlines()[error.lineno - 1 : error.lineno]).strip()
        raise _build_error(path, f"is not valid TOML at line {error.lineno}, `{line}`: {error.msg}") from None
    field_types = {field.name: field.type for field in msgspec.structs.fields(ProjectConfig)}
    values: dict[str, Any] = {}
    for raw_key, value in document.items():
        key = _normalize_key(raw_key)
        if key not in field_types:
            suggestions = difflib.get_close_matches(key, field_types, n=1)
            hint = (
                f"Did you mean `{suggestions[0]}`?"
                if suggestions
                else f"The keys are {', '.join(field_types)}."
            )
            raise _build_error(path, f"has an unknown key, `{raw_key}`", hint)
        if key in values:
            raise _build_error(path, f"sets `{key}` twice")
        is_single_pattern = isinstance(value, str) and field_types[key] == Patterns
        try:
            values[key] = msgspec.convert(
                [value] if is_single_pattern else value, field_types[key], strict=False
            )
        except msgspec.ValidationError:
            raise _build_error(path, f"needs `{key}` to be {_EXPECTED_VALUES[key]}, not {value!r}") from None
    config = ProjectConfig(**values)
    _validate_config(path, config)
    return config


def write_config(path: Path, changes: Mapping[str, object]) -> None:
    """Set the keys in `changes`, and keep the other keys and the comments of an existing file."""
    import tomlkit

    document = tomlkit.parse(_read_text(path) if path.exists() else "")
    spellings = {_normalize_key(key): key for key in document}
    for key, value in changes.items():
        document[spellings.get(key, key)] = list(value) if isinstance(value, tuple) else value
    path.write_text(tomlkit.dumps(document), "utf-8")


def build_pathspecs(patterns: tuple[str, ...]) -> list[str]:
    """Return the git pathspecs that match what `patterns` would match in a `.gitignore` file."""
    paths = (re.sub(r"^\./", "/", pattern.replace("\\", "/")) for pattern in patterns)
    globs = [path.strip("/") if "/" in path.rstrip("/") else f"**/{path.strip('/')}" for path in paths]
    return [f":(top,glob,icase){glob}{suffix}" for glob in globs for suffix in ("", "/**")]


def _read_text(path: Path) -> str:
    # A command that was pasted from a web page may have no-break spaces.
    return path.read_text("utf-8-sig").replace("\N{NO-BREAK SPACE}", " ")


def _normalize_key(key: str) -> str:
    return key.lower().replace("-", "_")


def _validate_config(path: Path, config: ProjectConfig) -> None:
    try:
        parts = [part[1:] for part in string.Formatter().parse(config.commit_message) if part[1] is not None]
    except ValueError as error:
        raise _build_error(path, f"has an invalid `commit_message`: {error}") from None
    for field, format_spec, conversion in parts:
        if field not in _MESSAGE_FIELDS or format_spec or conversion:
            hint = "It can use {summary}, {title} and {task_id}."
            raise _build_error(path, f"has an unknown field in `commit_message`: {{{field}}}", hint)
    for key in ("setup_inputs", "copy", "protected"):
        for pattern in getattr(config, key):
            if ".." in pattern.replace("\\", "/").split("/") or not pattern.strip("/. "):
                raise _build_error(
                    path, f"needs `{key}` to name paths inside the repository, not {pattern!r}"
                )
            if pattern.startswith("!") and key != "copy":
                raise _build_error(path, f"cannot have a negated pattern in `{key}`: {pattern!r}")


def _build_error(path: Path, problem: str, hint: str = "") -> CoveyError:
    return CoveyError(f"{path} {problem}.", code="invalid_project_config", hint=hint)
