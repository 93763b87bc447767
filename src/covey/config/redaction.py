"""Removes the values of secret-looking variables from text that leaves this machine."""

import binascii
import contextlib
import json
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

ENVIRONMENT_FILES = (".env", ".env.local")

_MIN_SECRET_LENGTH = 8
"""A shorter value, such as "true" or a port, would match ordinary text."""
_PLACEHOLDER_VALUES = frozenset(
    [
        "postgres",
        "postgresql",
        "password",
        "changeme",
        "changeit",
        "localhost",
        "placeholder",
        "development",
        "rabbitmq",
        "minioadmin",
    ]
)
"""Defaults of development services. Replacing these words would corrupt ordinary results and files."""
_MAX_FILE_BYTES = 256 * 1024
_MAX_OVERLAPPING_SECRETS = 16
_SECRET_NAME = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|APIKEY|AUTHORIZATION|NOTIFY_URL|"
    r"(TOKEN|(^|[_.-])(KEY|PASS|PAT|AUTH|COOKIE|DSN|WEBHOOK)|_PWD)([_.-]|$)",
    re.IGNORECASE,
)
_NON_SECRET_NAME = re.compile(
    r"^GIT_CONFIG_KEY_|_(FILE|PATH|DIR|SOCK|TYPE|MODE|METHOD|HEADER|ENABLED|LIMIT)$", re.IGNORECASE
)
_URL_RESERVED_BYTE = re.compile(rb"[^\w.~-]")
_URL_PASSWORD = re.compile(r"://[^/\s:@]*:([^/\s@]+)@")
# A key and its value in a .env, JSON, YAML, TOML, INI or .npmrc file.
_FILE_ASSIGNMENT = re.compile(
    r"""(?:^|[{,])[ \t-]*(?:export[ \t]+)?(?://\S*?:)?["']?([A-Za-z_][\w.-]*)["']?[ \t]*[=:][ \t]*"""
    r"""(?:"((?:[^"\\]|\\.)*)"|'([^']*)'|([^\s"'{\[](?:(?![ \t]#)[^\r\n])*))""",
    re.MULTILINE,
)
_RANDOM_LOOKING_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]{16,}")
_KEY_BLOCK = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----(.*?)-----END", re.DOTALL)


class Redactor:
    """Replaces each secret in `environment` and in the files at `paths` with `[redacted NAME]`.

    A value is a secret if its name indicates one, if it is the password of a URL, or if it is in one of the
    files and looks random. Its base64, JSON and URL encodings are replaced too.
    """

    def __init__(self, environment: Mapping[str, str], paths: Iterable[str | os.PathLike[str]] = ()) -> None:
        self._names: dict[str, str] = {}
        self._lock = threading.Lock()
        self._add_secrets(
            secret for name, value in environment.items() for secret in _iter_secrets(name, value)
        )
        self.add_files(paths)

    def add_files(self, paths: Iterable[str | os.PathLike[str]], *, by_name_only: bool = False) -> None:
        """Also redact the secrets that the files hold now. `by_name_only` skips random-looking values."""
        for path in paths:
            with contextlib.suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
                self._add_secrets(_iter_file_secrets(file.read(_MAX_FILE_BYTES), by_name_only))

    def _add_secrets(self, secrets: Iterable[tuple[str, str]]) -> None:
        names = {
            encoding: name
            for name, value in secrets
            if len(value) >= _MIN_SECRET_LENGTH and value.lower() not in _PLACEHOLDER_VALUES
            for encoding in _iter_encodings(value)
        }
        with self._lock:
            # The longest first, since one secret may contain another.
            self._names = dict(sorted((names | self._names).items(), key=lambda item: -len(item[0])))

    def get_secrets(self) -> Mapping[str, str]:
        """Return the name of each secret, by its value and by each encoding of that."""
        return self._names

    def redact_text(self, text: str) -> str:
        for value, name in self._names.items():
            text = text.replace(value, f"[redacted {name}]")
        return text

    def count_complete_characters(self, text: str) -> int:
        """Return how much of `text`, the start of a stream, can be redacted without knowing what follows."""
        values = list(self._names)
        length = min((_find_partial_match(text, value) for value in values), default=len(text))
        # A secret must not be split because it ends with the start of another.
        for _ in range(_MAX_OVERLAPPING_SECRETS if length < len(text) else 0):
            starts = (
                text.find(value, max(0, length - len(value) + 1), length + len(value) - 1) for value in values
            )
            if (start := min((each for each in starts if each >= 0), default=length)) == length:
                break
            length = start
        return length

    def redact_json(self, value: Any) -> Any:
        """Return a copy of the JSON `value` with every string redacted."""
        if isinstance(value, dict):
            return {self.redact_json(key): self.redact_json(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.redact_json(item) for item in value]
        return self.redact_text(value) if isinstance(value, str) else value


def _find_partial_match(text: str, value: str) -> int:
    """Return the start of the longest suffix of `text` that is a proper prefix of `value`, or len(text)."""
    index = max(0, len(text) - len(value) + 1)
    while (index := text.find(value[0], index)) >= 0:
        if value.startswith(text[index:]):
            return index
        index += 1
    return len(text)


def _iter_encodings(value: str) -> Iterator[str]:
    """Yield `value`, and the forms that it has in JSON, in a URL and within any base64 text."""
    data = value.encode(errors="surrogatepass")
    yield value
    yield json.dumps(value)[1:-1]
    yield json.dumps(value, ensure_ascii=False)[1:-1]
    yield _URL_RESERVED_BYTE.sub(lambda match: b"%%%02X" % match[0][0], data).decode()
    # Base64 encodes groups of 3 bytes. The characters at either end also depend on the adjacent bytes.
    for offset, start in enumerate((0, 2, 3)):
        encoded = binascii.b2a_base64(bytes(offset) + data).decode()
        yield encoded[start : (offset + len(data)) * 4 // 3]


def _iter_secrets(name: str, value: str) -> Iterator[tuple[str, str]]:
    if _SECRET_NAME.search(name) and not _NON_SECRET_NAME.search(name) and not os.path.exists(value):
        # A log may show only some of the lines of a key.
        yield from ((name, re.sub("^(Bearer|Basic) ", "", line.strip())) for line in value.splitlines())
    yield from ((name, password) for password in _URL_PASSWORD.findall(value))


def _iter_file_secrets(content: str, by_name_only: bool) -> Iterator[tuple[str, str]]:
    for name, *alternatives in _FILE_ASSIGNMENT.findall(content):
        value = "".join(alternatives).strip()
        yield from _iter_secrets(name, value)
        if not by_name_only and _RANDOM_LOOKING_VALUE.fullmatch(value):
            yield name, value
    for block in _KEY_BLOCK.findall(content):
        yield from (("private key", line) for line in block.split())
