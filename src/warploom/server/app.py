"""The routes."""

import time
from typing import Any

import prometheus_client
from fastapi import FastAPI, Response

import warploom
from warploom.engine.api import Engine
from warploom.server.bodies import Chat, Completion, Detokenize, Object, Tokenize
from warploom.server.errors import HANDLERS, ApiError, ErrorReply, json_response
from warploom.server.gate import Gate
from warploom.server.reply import Reply
from warploom.server.service import Service, Settings

_ERRORS: dict[int | str, Any] = {"4XX": {"model": ErrorReply}, "5XX": {"model": ErrorReply}}
_STREAMS: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}


def _tokenize(service: Service, body: Tokenize) -> Response:
    if (body.prompt is None) == (not body.messages):
        raise ApiError(400, "give either prompt or messages")
    if body.add_special_tokens if body.messages else any(body.template().values()):
        raise ApiError(400, "add_special_tokens is for a prompt, and tools and the template's options are for messages")
    if body.prompt is None:
        tokens = service.engine._chat.encode("messages", body.turns(), **body.template())
    elif body.add_special_tokens is not False:
        tokens = service.codec.encode("prompt", body.prompt, service.context)
    else:
        tokens = service.codec.encode_pieces("prompt", [body.prompt], service.context)
    return json_response({"tokens": tokens, "count": len(tokens), "max_model_len": service.context})


def _detokenize(service: Service, body: Detokenize) -> Response:
    if (largest := max(body.tokens, default=0)) >= (size := service.engine._inputs.vocabulary):
        raise ApiError(400, f"tokens holds {largest}, but the vocabulary has {size} ids", "tokens")
    return json_response({"prompt": service.codec.spell(body.tokens)})


def create_app(engine: Engine, settings: Settings) -> FastAPI:
    service = Service(engine, settings)
    card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "warploom"}
    card["max_model_len"] = service.context
    app = FastAPI(
        title="warploom",
        version=warploom.__version__,
        docs_url=None,  # these pages would load scripts from the internet
        redoc_url=None,
        responses=_ERRORS,
        exception_handlers=HANDLERS,
        telemetry={"tracing": False, "metrics": False, "logs": False},  # it would run for every event of a stream
    )
    app.add_middleware(Gate, settings.api_key, settings.max_body_bytes)

    @app.post("/v1/chat/completions", responses=_STREAMS)
    async def chat(body: Chat) -> Response:
        return Reply(service, body)

    @app.post("/v1/completions", responses=_STREAMS)
    async def complete(body: Completion) -> Response:
        return Reply(service, body)

    @app.get("/v1/models")
    async def models() -> Object:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Object:
        service.check_model(name)
        return card

    @app.post("/tokenize")
    async def tokenize(body: Tokenize) -> Response:
        service.check_model(body.model)
        with service.holding(1):
            return await service.call(lambda: _tokenize(service, body))

    @app.post("/detokenize")
    async def detokenize(body: Detokenize) -> Response:
        service.check_model(body.model)
        with service.holding(1):
            return await service.call(lambda: _detokenize(service, body))

    @app.get("/health")
    async def health() -> Object:
        service.check_alive()
        return {"status": "ok"}

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    def metrics() -> Response:
        return Response(prometheus_client.generate_latest(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app
