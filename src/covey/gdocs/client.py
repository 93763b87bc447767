"""The client for Google Docs and Drive: service account authentication, four API calls and retries."""

import asyncio
import itertools
import os
import random
import time
from collections.abc import Awaitable, Callable
from typing import Any

import httpx2
import msgspec
from google.auth import crypt, jwt

from covey.concurrency.backoff import compute_backoff
from covey.config.config_file import read_json_object
from covey.errors import CoveyError
from covey.gdocs.document import GoogleDocument, ParsedDocument
from covey.gdocs.requests import Request

_SCOPES = "https://www.googleapis.com/auth/documents https://www.googleapis.com/auth/drive.file"
_TOKEN_TTL_SECONDS = 3600
_KEY_HINT = "Download a service account's JSON key and run `covey config set google_sa_json PATH`."

RETRY_TIMEOUT_SECONDS = 40
"""Some MCP clients time out a tool call after 60 s."""
INITIAL_BACKOFF_SECONDS = 0.5
_MAX_BACKOFF_SECONDS = 64
_REQUEST_TIMEOUT_SECONDS = 15


class _KeyFile(msgspec.Struct):
    client_email: str
    private_key: str
    private_key_id: str | None = None
    token_uri: str = "https://oauth2.googleapis.com/token"


class ServiceAccount:
    """A Google service account, loaded from the JSON key file at `key_path`."""

    def __init__(self, key_path: str) -> None:
        if not key_path:
            raise CoveyError("No Google key is set.", code="google_key_missing", hint=_KEY_HINT)
        # Do not echo the value, since it is probably the key itself.
        if "{" in key_path:
            raise CoveyError(
                "google_sa_json must be the path of the key file, not its content.", code="invalid_google_key"
            )
        self.path = path = os.path.expanduser(key_path)
        if not os.path.isabs(path):
            raise CoveyError(
                "google_sa_json must be a full path, because the node has another working directory.",
                code="invalid_google_key",
                hint=_KEY_HINT,
            )
        try:
            content = read_json_object(path) if os.path.isfile(path) else None
            if content is None:
                raise CoveyError(
                    f"There is no key file at {path}.", code="google_key_missing", hint=_KEY_HINT
                )
            key = msgspec.convert(content, _KeyFile)
            self._signer = crypt.RSASigner.from_string(key.private_key, key.private_key_id)  # type: ignore[no-untyped-call]
        except OSError as error:
            raise CoveyError(f"{path} cannot be read: {error.strerror}.", code="invalid_google_key") from None
        except msgspec.ValidationError, ValueError, TypeError:
            raise CoveyError(
                f"{path} is not a service account's key.", code="invalid_google_key", hint=_KEY_HINT
            ) from None
        self.email, self.token_url = key.client_email, key.token_uri

    def build_token_request(self) -> dict[str, str]:
        now = int(time.time())
        claims = {"iss": self.email, "aud": self.token_url, "scope": _SCOPES, "iat": now}
        assertion = jwt.encode(self._signer, claims | {"exp": now + _TOKEN_TTL_SECONDS})  # type: ignore[no-untyped-call]
        return {"grant_type": "urn:ietf:params:oauth:grant-type:jwt-bearer", "assertion": assertion.decode()}


class GoogleUnavailableError(CoveyError):
    """Google is rate limiting, failing or unreachable. A write may still have been applied."""

    code = "google_unavailable"

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(f"Google is not available: {reason}.")
        self._retry_after = retry_after

    def compute_retry_delay(self, failure_count: int, initial_seconds: float) -> float:
        """Return the backoff after `failure_count` failures, with jitter, and at least `Retry-After`."""
        max_seconds = max(initial_seconds, _MAX_BACKOFF_SECONDS)
        return max(
            self._retry_after, compute_backoff(failure_count, initial_seconds, max_seconds, random.Random())
        )


class GoogleApiError(CoveyError):
    """Google rejected the request with the HTTP `status`."""

    code = "google_api_error"

    def __init__(self, status: int, message: str) -> None:
        super().__init__(f"Google answered {status}: {message.rstrip('.')}.")
        self.status = status


class _Token(msgspec.Struct):
    access_token: str
    expires_in: float = 3600


class _CreatedDocument(msgspec.Struct, rename="camel"):
    document_id: str


class GoogleClient:
    """Calls the Docs and Drive APIs as a service account, and refreshes its access token."""

    def __init__(self, account: ServiceAccount, api_url: str = "") -> None:
        self.account = account
        self._documents_url = f"{api_url.rstrip('/') or 'https://docs.googleapis.com'}/v1/documents"
        self._files_url = f"{api_url.rstrip('/') or 'https://www.googleapis.com'}/drive/v3/files"
        self._http = httpx2.AsyncClient(timeout=_REQUEST_TIMEOUT_SECONDS)
        self._token, self._token_expires_at = "", 0.0

    async def close(self) -> None:
        await self._http.aclose()

    async def create_document(self, title: str) -> str:
        return (
            await self._send_authenticated(
                "POST", self._documents_url, _CreatedDocument, json={"title": title}
            )
        ).document_id

    async def get_document(self, document_id: str) -> ParsedDocument:
        # Only this view gives the indexes that edits use.
        params = {"suggestionsViewMode": "SUGGESTIONS_INLINE"}
        return ParsedDocument(
            await self._send_authenticated(
                "GET", f"{self._documents_url}/{document_id}", GoogleDocument, params=params
            )
        )

    async def batch_update(
        self, document_id: str, requests: list[Request], write_control: dict[str, str]
    ) -> None:
        body = {"requests": requests, "writeControl": write_control}
        await self._send_authenticated(
            "POST", f"{self._documents_url}/{document_id}:batchUpdate", msgspec.Raw, json=body
        )

    async def share_document(self, document_id: str, email: str | None) -> None:
        """Grant edit access to `email`, or to anyone with the link if `email` is None."""
        grantee = (
            {"type": "user", "emailAddress": email}
            if email
            else {"type": "anyone", "allowFileDiscovery": False}
        )
        url = f"{self._files_url}/{document_id}/permissions"
        await self._send_authenticated("POST", url, msgspec.Raw, json={"role": "writer", **grantee})

    async def _send_authenticated[Reply](
        self, method: str, url: str, response_type: type[Reply], **content: Any
    ) -> Reply:
        has_cached_token = time.time() < self._token_expires_at
        if not has_cached_token:
            await self._refresh_token()
        try:
            return await self._send_request(
                method, url, response_type, headers={"Authorization": self._token}, **content
            )
        except GoogleApiError as error:
            if error.status != 401 or not has_cached_token:
                raise
        self._token_expires_at = 0
        return await self._send_authenticated(method, url, response_type, **content)

    async def _refresh_token(self) -> None:
        try:
            token = await self._send_request(
                "POST", self.account.token_url, _Token, data=self.account.build_token_request()
            )
        except GoogleApiError as error:
            raise CoveyError(
                f"{self.account.email} cannot sign in. {error}",
                code="google_sign_in_failed",
                hint="Check that its key has not been deleted, and that this machine's clock is correct.",
            ) from None
        self._token, self._token_expires_at = (
            f"Bearer {token.access_token}",
            time.time() + token.expires_in - 60,
        )

    async def _send_request[Reply](
        self, method: str, url: str, response_type: type[Reply], **content: Any
    ) -> Reply:
        try:
            response = await self._http.request(method, url, **content)
        except httpx2.InvalidURL, httpx2.UnsupportedProtocol:
            raise CoveyError(
                f"{url} is not an HTTP URL.",
                code="invalid_google_url",
                hint="Check google_api_url and the key file.",
            ) from None
        except httpx2.HTTPError as error:
            raise GoogleUnavailableError(str(error).rstrip(".") or type(error).__name__) from None
        status = response.status_code
        # Drive reports its rate limits as 403.
        if status == 429 or status >= 500 or (status == 403 and "ratelimitexceeded" in response.text.lower()):
            retry_after = response.headers.get("retry-after", "")
            raise GoogleUnavailableError(
                f"it answered {status}", min(int(retry_after), 3600) if retry_after.isdecimal() else 0
            )
        if not response.is_success:
            raise GoogleApiError(status, _extract_error_message(response))
        try:
            return msgspec.json.decode(response.content, type=response_type)
        except msgspec.DecodeError as error:
            raise GoogleUnavailableError(f"its answer cannot be read ({error})") from None


async def retry_with_backoff[Reply](attempt: Callable[[], Awaitable[Reply]]) -> Reply:
    """Call `attempt` with backoff while Google is unavailable, for up to `RETRY_TIMEOUT_SECONDS`."""
    try:
        async with asyncio.timeout(RETRY_TIMEOUT_SECONDS) as timeout:
            failure_counter = itertools.count(1)
            while True:
                try:
                    return await attempt()
                except GoogleUnavailableError as error:
                    delay_seconds = error.compute_retry_delay(next(failure_counter), INITIAL_BACKOFF_SECONDS)
                    if asyncio.get_running_loop().time() + delay_seconds >= (timeout.when() or 0):
                        raise
                await asyncio.sleep(delay_seconds)
    except TimeoutError:
        raise GoogleUnavailableError(f"it did not finish in {RETRY_TIMEOUT_SECONDS} s") from None


def _extract_error_message(response: httpx2.Response) -> str:
    try:
        body = response.json()
        return str(body.get("error_description") or body["error"]["message"])[:500]
    except ValueError, LookupError, TypeError, AttributeError:
        return response.reason_phrase
