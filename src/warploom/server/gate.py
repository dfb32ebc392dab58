"""What a request must pass before its body is parsed: the API key, and the limit on size."""

import hmac
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from warploom.server.errors import ApiError


@dataclass
class Gate:
    app: ASGIApp
    api_key: str | None
    max_body_bytes: int

    def _admits(self, headers: Headers) -> bool:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1")
        return not self.api_key or (scheme.lower() == "bearer" and hmac.compare_digest(given, self.api_key.encode()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self.app(scope, receive, send)
        headers, size = Headers(scope=scope), 0
        if not self._admits(headers):
            error = ApiError(401, "send the server's API key as `Authorization: Bearer KEY`", code="invalid_api_key")
            return await error.response()(scope, receive, send)

        def check(size: int) -> None:
            if size > self.max_body_bytes:
                raise ApiError(413, f"the body is larger than the limit of {self.max_body_bytes} bytes")

        async def receive_counting() -> Message:
            nonlocal size
            check(int(headers.get("content-length", 0)))  # which a chunked body lacks
            message = await receive()
            check(size := size + len(message.get("body", b"")))
            return message

        await self.app(scope, receive_counting, send)
