"""The routes."""

import time
from typing import Any

import prometheus_client
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from awq.serve.errors import ApiError
from awq.serve.exchange import Endpoint
from awq.serve.guard import OPEN_PATH, Guard
from awq.serve.link import ENDED, EngineLink
from awq.serve.metrics import ServerMetrics
from awq.serve.prepare import Preparer
from awq.serve.protocol import ChatBody, CompletionBody
from awq.serve.settings import HttpSettings


def make_app(preparer: Preparer, link: EngineLink, settings: HttpSettings) -> ASGIApp:
    metrics, facts = ServerMetrics(link), preparer.facts
    card = {"object": "model", "created": int(time.time()), "owned_by": "awq", "max_model_len": facts.context}
    cards = {name: {"id": name, **card} for name in facts.adapters}

    async def models(_: HttpRequest) -> Response:
        return JSONResponse({"object": "list", "data": list(cards.values())})

    async def model(request: HttpRequest) -> Response:
        if (found := cards.get(request.path_params["name"])) is None:
            return ApiError(404, "There is no such model here. See /v1/models.", "model", "model_not_found").response()
        return JSONResponse(found)

    async def health(_: HttpRequest) -> Response:
        return ApiError(503, ENDED).response() if link.has_ended else JSONResponse({"status": "ok"})

    async def report(_: HttpRequest) -> Response:
        return Response(
            prometheus_client.generate_latest(metrics.registry), media_type=prometheus_client.CONTENT_TYPE_LATEST
        )

    async def no_route(_: HttpRequest, error: Any) -> Response:
        posts = "POST to /v1/chat/completions or /v1/completions"
        return ApiError(
            error.status_code, f"{error.detail}. {posts}, or GET /v1/models, /health or /metrics."
        ).response()

    routes = [
        Route("/v1/chat/completions", Endpoint(ChatBody, preparer.chat, preparer, link, metrics), methods=["POST"]),
        Route(
            "/v1/completions", Endpoint(CompletionBody, preparer.completion, preparer, link, metrics), methods=["POST"]
        ),
        Route("/v1/models", models),
        Route("/v1/models/{name:path}", model),
        Route(OPEN_PATH, health),
        Route("/metrics", report),
    ]
    app = Guard(Starlette(routes=routes, exception_handlers={HTTPException: no_route}), settings)
    if not settings.allowed_origins:
        return app
    return CORSMiddleware(app, settings.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"])
