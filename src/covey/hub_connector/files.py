"""Local copies of a run's files. Other agents chose the filenames, so every name is sanitised."""

import codecs
import functools
import hashlib
import itertools
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from msgspec.structs import replace

from covey.errors import CoveyError
from covey.hubclient.files import EXECUTABLE, MAX_FILE_BYTES, MAX_FILES, MAX_TOTAL_BYTES, Attachment
from covey.protocol.canonical_json import replace_surrogates
from covey.system.files import is_reserved_name

CONFLICT_MARKER = re.compile(rb"^(<{7} yours|>{7} another step's)\r?$", re.MULTILINE)
_UNSAFE_CHARACTERS = re.compile(
    "[\x00-\x1f\x7f-\x9f\u200b\u200e\u200f\u202a-\u202e\u2066-\u206f\ufeff\ud800-\udfff]"
)
"""Characters that control a terminal, or disguise a name."""
_WINDOWS_FORBIDDEN_CHARACTERS = re.compile('[<>:"|?*]')
# Git executes what a .git directory configures, and NTFS and HFS+ have several spellings of that name.
_GIT_DIRECTORY_NAME = re.compile(r"(\.git|git~\d)[. ]*([:\\].*)?", re.IGNORECASE)
_JOINERS = re.compile("[\u200c\u200d]")
_MAX_NAME_BYTES = 255


def write_file_safely(
    root: Path,
    filename: str,
    content: bytes,
    created_paths: set[Path] | None = None,
    *,
    artifact_type: str = "file",
) -> Path:
    """Write `content` under `root` without following symlinks, and return the path.

    If `filename` is taken by different content, a number is added. A new path is added to `created_paths`.
    """
    *directories, name = sanitise_path(filename)
    root.mkdir(parents=True, exist_ok=True)
    for directory in directories:
        root = next(
            candidate
            for candidate in _iter_numbered_paths(root / directory)
            if not (candidate.is_symlink() or _is_non_directory(candidate))
        )
        root.mkdir(exist_ok=True)
    for path in _iter_numbered_paths(root / name):
        if not os.path.lexists(path):
            # The user's umask is applied to this mode.
            mode = 0o777 if artifact_type == EXECUTABLE else 0o666
            with open(path, "xb", opener=functools.partial(os.open, mode=mode)) as file:
                file.write(content)
            if created_paths is not None:
                created_paths.add(path)
            break
        if path.is_file() and not path.is_symlink() and path.read_bytes() == content:
            break
    return path


def read_attachments(
    paths_by_name: Mapping[str, Path], unchanged: Mapping[str, str] = {}
) -> list[Attachment]:
    """Read `paths_by_name` as attachments, skipping files whose fingerprint is the same in `unchanged`."""
    attachments: list[Attachment] = []
    remaining_bytes = MAX_TOTAL_BYTES
    for name, path in paths_by_name.items():
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if unchanged.get(name) != compute_fingerprint(path, content):
            attachments.append(
                Attachment(
                    filename=replace_surrogates(name),
                    artifact_type=_get_artifact_type(path),
                    content_base64=content,
                )
            )
            remaining_bytes -= len(content)
            if remaining_bytes < 0 or len(content) > MAX_FILE_BYTES or len(attachments) > MAX_FILES:
                limit = f"{MAX_FILES:,} files, of {MAX_FILE_BYTES // 2**20} MiB each and "
                limit += f"{MAX_TOTAL_BYTES // 2**20} MiB in all,"
                raise CoveyError(
                    f"At most {limit} can be sent at once, and {name} goes past that.", code="limit_exceeded"
                )
    return attachments


def redact_attachment(attachment: Attachment, redact: Callable[[bytes], bytes]) -> Attachment:
    """Return `attachment` with `redact` applied. Raise CoveyError if that would corrupt a binary file."""
    if attachment.is_deleted:
        return attachment
    content, filename = attachment.content_base64 or b"", redact(attachment.filename.encode()).decode()
    is_binary = b"\0" in content and not content.startswith(codecs.BOM_UTF16_LE)
    if (redacted_content := redact(content)) != content and is_binary:
        raise CoveyError(
            f"The binary file {filename} contains the value of a secret environment variable.",
            code="secret_in_file",
            hint="Remove the value or the file.",
        )
    return replace(attachment, filename=filename, content_base64=redacted_content)


def compute_fingerprint(path: Path, content: bytes) -> str:
    """Return a string that changes with the file's `content` and its executable bit."""
    return format_fingerprint(_get_artifact_type(path), content)


def compute_attachment_fingerprint(attachment: Attachment) -> str:
    """Return the fingerprint of a file whose content and executable bit equal those of `attachment`."""
    return format_fingerprint(attachment.artifact_type, attachment.content_base64 or b"")


def format_fingerprint(artifact_type: str, content: bytes) -> str:
    return f"{artifact_type}:{hashlib.sha256(content).hexdigest()}"


def _get_artifact_type(path: Path) -> str:
    return EXECUTABLE if path.stat().st_mode & stat.S_IXUSR else "file"


def sanitise_path(filename: str) -> list[str]:
    """Return the components of a relative path for `filename`. A safe name that the system allows stays."""
    parts = re.split(r"[/\\]" if sys.platform == "win32" else "/", filename)
    return [name for name in map(_sanitise_name, parts) if name not in ("", ".", "..")] or ["file"]


def _sanitise_name(name: str) -> str:
    name = _UNSAFE_CHARACTERS.sub("_", name)
    name = _truncate_name(name, _MAX_NAME_BYTES)
    if sys.platform == "win32":
        name = _WINDOWS_FORBIDDEN_CHARACTERS.sub("_", name).rstrip(". ")
    is_reserved = is_reserved_name(name) or _GIT_DIRECTORY_NAME.fullmatch(_JOINERS.sub("", name))
    return _truncate_name(f"_{name}", _MAX_NAME_BYTES) if is_reserved else name


def _truncate_name(name: str, max_bytes: int) -> str:
    return name.encode()[:max_bytes].decode(errors="ignore")


def _iter_numbered_paths(path: Path) -> Iterator[Path]:
    yield path
    for number in itertools.count(2):
        ending = _truncate_name(f".{number}{path.suffix}", _MAX_NAME_BYTES // 2)
        yield path.with_name(_truncate_name(path.stem, _MAX_NAME_BYTES - len(ending.encode())) + ending)


def _is_non_directory(path: Path) -> bool:
    return path.exists() and not path.is_dir()
