"""Just enough of an HTTP client to read many streams of server-sent events on one thread.

It puts h11 straight on asyncio, since httpx takes longer over an event than a GPU over each token of a large batch.
It follows no redirect and uses no proxy, so a key goes only to the address that was named.
"""

import asyncio
import contextlib
import json
import ssl
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import urlsplit

import h11

from warploom.bench import Refusal, refusing

_READ_BYTES = 1 << 16


class BadReply(Exception):
    """The server refused a request, or did not answer it as OpenAI would."""


class Exchange:
    """One request, on a connection of its own."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer, self._http = reader, writer, h11.Connection(h11.CLIENT)

    def send(self, request: h11.Request, body: bytes) -> None:
        self._writer.write(self._http.send(request) + self._http.send(h11.Data(body)))

    async def _next(self) -> Any:
        while (event := self._http.next_event()) is h11.NEED_DATA or isinstance(event, h11.InformationalResponse):
            if event is h11.NEED_DATA:
                self._http.receive_data(await self._reader.read(_READ_BYTES))
        return event

    async def _rest(self) -> bytes:
        body = b""
        while isinstance(event := await self._next(), h11.Data):
            body += event.data
        return body

    async def _check_status(self) -> None:
        if (status := (await self._next()).status_code) != 200:
            raise BadReply(f"HTTP {status}: {' '.join((await self._rest()).decode(errors='replace').split()):.300}")

    async def json(self) -> Any:
        await self._check_status()
        return json.loads(await self._rest())

    async def events(self) -> AsyncIterator[Any]:
        await self._check_status()
        unfinished = b""
        while isinstance(event := await self._next(), h11.Data):
            *lines, unfinished = (unfinished + event.data).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (data := line.removeprefix(b"data:").strip()) != b"[DONE]":
                    yield json.loads(data.decode())


class Address:
    """url: the server's root, or the base URL that an OpenAI client takes."""

    def __init__(self, url: str, api_key: str | None) -> None:
        with refusing(ValueError, prefix="--url is not an address: "):
            parts = urlsplit(url)
            self._port = parts.port or (443 if parts.scheme == "https" else 80)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc or parts.query:
            raise Refusal("--url must look like http://HOST:PORT or https://HOST/v1, with no user or query")
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
            raise Refusal("the API key must be printable ASCII, with no space at either end")  # h11's error quotes it
        self._host, self._base = parts.hostname, parts.path.rstrip("/") or "/v1"
        self._tls = ssl.create_default_context() if parts.scheme == "https" else None
        self._headers = [("Host", parts.netloc), ("Content-Type", "application/json"), ("Connection", "close")]
        self._headers += [("Authorization", f"Bearer {api_key}")] if api_key else []

    @contextlib.asynccontextmanager
    async def request(self, route: str, fields: dict[str, Any] | None = None) -> AsyncIterator[Exchange]:
        """A POST of the fields, or else a GET. It has just been sent on entry, and leaving drops the connection."""
        body = json.dumps(fields).encode() if fields else b""
        headers = [*self._headers, ("Content-Length", str(len(body)))]
        request = h11.Request(method="POST" if fields else "GET", target=f"{self._base}/{route}", headers=headers)
        reader, writer = await asyncio.open_connection(self._host, self._port, ssl=self._tls)
        try:
            exchange = Exchange(reader, writer)
            exchange.send(request, body)
            yield exchange
        finally:
            writer.transport.abort()
