"""JSON-RPC 2.0 messages and errors."""

from typing import Any, Literal

import msgspec

PARSE_ERROR = -32700
INVALID_REQUEST = -32600
METHOD_NOT_FOUND = -32601
INVALID_PARAMS = -32602
INTERNAL_ERROR = -32603

RequestId = int | str


class RpcMessage(msgspec.Struct):
    """A request, a notification, which has no `id`, or a response, which has no `method`."""

    jsonrpc: Literal["2.0"]
    method: str = ""
    id: RequestId | None = None
    params: dict[str, Any] | None = None
    result: Any = None


class RpcError(Exception):
    """Raised by a request's handler to send an error response."""

    def __init__(self, code: int, message: str, data: object = None) -> None:
        super().__init__(message)
        self.code = code
        self.data = data

    def to_json(self) -> dict[str, object]:
        return {"code": self.code, "message": str(self)} | ({} if self.data is None else {"data": self.data})


def parse_params[Params](request: RpcMessage, params_type: type[Params]) -> Params:
    """Return the parameters of `request` as `params_type`, or raise RpcError."""
    try:
        return msgspec.convert(request.params or {}, params_type)
    except (ValueError, msgspec.ValidationError) as error:
        raise RpcError(INVALID_PARAMS, f"Invalid request parameters: {error}") from None
