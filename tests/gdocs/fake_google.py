"""A fake of Google's OAuth, Docs and Drive APIs on loopback.

Paths, parameters, request bodies and response bodies are validated against the discovery documents in
Google's own client package.
"""

import contextlib
import functools
import json
import re
import secrets
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa
from googleapiclient.discovery_cache import get_static_doc

from tests.gdocs.fake_document import FakeDocument, InvalidRequestError

ACCOUNT_EMAIL = "covey@project.iam.example"
DOCUMENT_ID = "1AbCdEfGhIjKlMnOpQrStUvWxYz_-0123456789"

_TYPES = {
    "string": str,
    "integer": int,
    "number": (int, float),
    "boolean": bool,
    "object": dict,
    "array": list,
}


@functools.cache
def get_private_key():
    return rsa.generate_private_key(65537, 2048)


@functools.cache
def load_api_methods():
    docs, drive = (json.loads(get_static_doc(*api)) for api in (("docs", "v1"), ("drive", "v3")))
    return [
        (api, method, "/" + api["servicePath"] + re.sub(r"\{\w+\}", r"([\\w-]+)", method["path"]))
        for api, resource in ((docs, "documents"), (drive, "permissions"))
        for method in api["resources"][resource]["methods"].values()
    ]


def validate_schema(api, schema, value, location="body"):
    schema = api["schemas"][schema["$ref"]] if "$ref" in schema else schema
    assert isinstance(value, _TYPES[schema["type"]]), f"{location} is not of type {schema['type']}"
    assert value in schema.get("enum", [value]), f"{location} cannot be {value}"
    if isinstance(value, list):
        for item in value:
            validate_schema(api, schema["items"], item, f"{location}[]")
    elif isinstance(value, dict):
        for name, member in value.items():
            field_schema = schema.get("properties", {}).get(name) or schema.get("additionalProperties")
            assert field_schema, f"{location} has no field {name}"
            validate_schema(api, field_schema, member, f"{location}.{name}")
        if value.get("fields", "*") != "*":
            (style_schema,) = (
                field["$ref"] for name, field in schema["properties"].items() if name.endswith("Style")
            )
            assert set(value["fields"].split(",")) <= api["schemas"][style_schema]["properties"].keys()


class HttpError(Exception):
    """Raise it to make the fake respond with `status`."""

    def __init__(self, status, message="", **headers):
        self.status, self.message, self.headers = status, message, headers


class FakeGoogle:
    """The server and its documents. `close` fails if any request or response violated the schema."""

    def __init__(self):
        self.documents, self.titles, self.permissions = {}, {}, []
        self.calls, self.write_controls, self.violations = [], [], []
        self.before_call, self.after_call = {}, {}
        """Callbacks by API method name, which simulate user edits or outages."""
        self.tokens = {}
        self.may_edit = True
        self.lock = threading.RLock()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(_Handler, self))
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        assert not self.violations

    def write_key(self, path):
        pem = get_private_key().private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        )
        key = {"type": "service_account", "client_email": ACCOUNT_EMAIL, "private_key": pem.decode()}
        path.write_text(json.dumps(key | {"private_key_id": "1", "token_uri": f"{self.url}/token"}, indent=2))
        path.chmod(0o600)
        return str(path)

    def add_document(self, text="", document_id=DOCUMENT_ID, title="Mission"):
        self.documents[document_id], self.titles[document_id] = FakeDocument(text), title
        return self.documents[document_id]

    def handle_request(self, http_method, url, authorization, body):
        if url.path == "/token":
            return self._issue_token(dict(parse_qsl(body.decode())))
        ((api, method, path_match),) = [
            (api, method, path_match)
            for api, method, path in load_api_methods()
            if method["httpMethod"] == http_method and (path_match := re.fullmatch(path, url.path))
        ]
        if (scopes := self.tokens.get(authorization)) is None:
            raise HttpError(401, "Request had invalid authentication credentials.")
        assert scopes & set(method["scopes"])
        for name, value in parse_qsl(url.query):
            validate_schema(api, method["parameters"][name], value, name)
        if "request" in method:
            validate_schema(api, method["request"], body := json.loads(body))
        self.calls.append(name := method["id"].partition(".")[2])
        self.before_call.get(name, bool)()
        result = self._execute_method(name, *path_match.groups() or [secrets.token_urlsafe(33)], body)
        validate_schema(api, method["response"], result)
        self.after_call.get(name, bool)()
        return result

    def _issue_token(self, form):
        assert form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
        claims = jwt.decode(
            form["assertion"],
            jwt.Key.load(get_private_key().public_key(), "RS256"),
            ["RS256"],
            audience=f"{self.url}/token",
        )
        assert claims["iss"] == ACCOUNT_EMAIL
        assert claims["exp"] - claims["iat"] <= 3600
        token = secrets.token_hex()
        self.tokens[f"Bearer {token}"] = set(claims["scope"].split())
        return {"access_token": token, "expires_in": 3599, "token_type": "Bearer"}

    def _execute_method(self, name, document_id, body):
        if name == "documents.create":
            self.add_document("", document_id, body["title"])
        if (document := self.documents.get(document_id)) is None:
            raise HttpError(404, "Requested entity was not found.")
        if name == "permissions.create":
            self.permissions.append(body)
            return {"id": "1"}
        if name == "documents.batchUpdate":
            self.write_controls += body["writeControl"]
            try:
                document.batch_update(body["requests"], body["writeControl"])
            except InvalidRequestError as error:
                raise HttpError(400, str(error)) from None
            return {"documentId": document_id}
        revision = {"revisionId": document.revision} if self.may_edit else {}
        return {"documentId": document_id, "title": self.titles[document_id]} | revision | document.to_json()


class _Handler(BaseHTTPRequestHandler):
    def __init__(self, fake_google, *arguments):
        self._google = fake_google
        super().__init__(*arguments)

    def do_GET(self):
        body, status, headers = self.rfile.read(int(self.headers["content-length"] or 0)), 200, {}
        try:
            with self._google.lock:
                result = self._google.handle_request(
                    self.command, urlsplit(self.path), self.headers["authorization"], body
                )
        except HttpError as error:
            status, headers = error.status, error.headers
            result = {"error": {"code": status, "message": error.message}}
        except Exception as violation:
            self._google.violations.append(repr(violation))
            status, result = 418, {"error": {"code": 418, "message": repr(violation)}}
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(json.dumps(result).encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass
