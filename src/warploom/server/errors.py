"""Every error in OpenAI's shape."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

# In ASCII, since a message may quote a lone surrogate, and some clients end an event's line at U+2028.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_LONGEST_MESSAGE = 2000


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(BaseModel):
    error: Error


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(to_json(content), status, headers, "application/json")


class ApiError(HTTPException):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(status, message[:_LONGEST_MESSAGE], _HEADERS.get(status))
        kind = _TYPES.get(status, "invalid_request_error")
        self.body = {"error": {"message": self.detail, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        return json_response(self.body, self.status_code, self.headers)


def _invalid(error: RequestValidationError) -> ApiError:
    """Of the first field at fault. A union has an error for each member, and the deepest came nearest to fitting."""
    faults = error.errors()
    first, place = faults[0], faults[0]["loc"][1:2]
    if first["type"] == "json_invalid":
        return ApiError(400, f"the body is not valid JSON at character {place[0]}: {first['ctx']['error']}")
    if not place and first["type"] != "string_unicode":
        return ApiError(400, "the body must be a JSON object, sent with Content-Type: application/json")
    fault = max((each for each in faults if each["loc"][1:2] == place), key=lambda each: len(each["loc"]))
    name = ".".join(map(str, fault["loc"][1:] or ["the body"]))
    if fault["type"] == "extra_forbidden":
        return ApiError(400, f"{name} is not supported", name, "unsupported_parameter")
    return ApiError(400, f"{name}: {fault['msg']}", place[0] if place else None)


async def _respond(request: Request, error: Exception) -> Response:
    if isinstance(error, ApiError):
        return error.response()
    if isinstance(error, RequestValidationError):
        return _invalid(error).response()
    if isinstance(error, HTTPException):
        plain = ApiError(error.status_code, f"{request.method} {request.scope['path']}: {error.detail}")
        return json_response(plain.body, error.status_code, error.headers)
    return ApiError(500, "the server has a bug, which its log shows").response()


HANDLERS: dict[Any, Any] = dict.fromkeys((HTTPException, RequestValidationError, Exception), _respond)
