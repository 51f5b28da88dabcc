"""One request for text, from its body to the end of its reply."""

import asyncio
import time
import traceback
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from typing import Any

import pydantic_core
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from awq.serve import settings
from awq.serve.choice import Choice, Delta
from awq.serve.errors import ApiError
from awq.serve.link import EngineLink
from awq.serve.metrics import ServerMetrics
from awq.serve.prepare import Order, Preparer
from awq.serve.protocol import Body, read_body
from awq.serve.replies import Reply
from awq.support.messages import get_logger

logger = get_logger(__name__)

HUNG_UP = 499
STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Endpoint:
    """An ASGI app that reads bodies of one kind. It stops the engine's work as soon as the client hangs up."""

    def __init__(
        self,
        kind: type[Body],
        prepare: Callable[[Any], Order],
        preparer: Preparer,
        link: EngineLink,
        metrics: ServerMetrics,
    ) -> None:
        self._kind, self._prepare, self._preparer, self._link, self._metrics = kind, prepare, preparer, link, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrival, status = time.perf_counter(), HUNG_UP
        try:
            self._link.check_room(1)
            body = await _read(HttpRequest(scope, receive))
            answering = asyncio.create_task(self._answer(body, arrival, scope, receive, send))
            hanging_up = asyncio.ensure_future(receive())  # after the body, the only message is a disconnection
            try:
                await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
                status = answering.result() if answering.done() else HUNG_UP
            finally:
                answering.cancel()
                hanging_up.cancel()
        except ClientDisconnect:
            pass
        except Exception as error:
            refusal = _as_api_error(error)
            status = refusal.status
            await refusal.response()(scope, receive, send)
        self._metrics.requests.labels(status).inc()
        if status == 200:
            self._metrics.duration.observe(time.perf_counter() - arrival)

    async def _answer(self, body: bytes, arrival: float, scope: Scope, receive: Receive, send: Send) -> int:
        order, choices, reply = await asyncio.to_thread(self._open, body)
        async with aclosing(self._progress(order, choices, arrival)) as progress:
            if order.body.stream:
                return await _stream(progress, reply, choices if order.body.stream_options.include_usage else [], send)
            async for _ in progress:
                pass

            def whole() -> bytes:
                return pydantic_core.to_json(reply.of(choices) | reply.usage(choices))

            content = whole() if order.requests[0].logprobs is None else await asyncio.to_thread(whole)
            await Response(content, media_type="application/json")(scope, receive, send)
            return 200

    def _open(self, body: bytes) -> tuple[Order, list[Choice], Reply]:
        order = self._prepare(read_body(self._kind, body))
        choices = [Choice(order, index, self._preparer.tokenizer) for index in range(len(order.requests))]
        return order, choices, Reply(order, self._preparer)

    async def _progress(
        self, order: Order, choices: list[Choice], arrival: float
    ) -> AsyncGenerator[list[Choice], None]:
        """Yields the choices that have gained something, each time that some have."""
        link, metrics, left, is_first = self._link, self._metrics, len(choices), True
        ticket = link.submit(order.requests, order.grammar)
        try:
            while left:
                changed = {}
                for update in await ticket.take():
                    if not (choice := choices[update.id - ticket.ids.start]).is_finished:
                        choice.take(update)
                        changed[choice.index] = choice
                        if choice.is_finished:  # by a stop string, the engine doesn't know that
                            link.abort(update.id)
                            left -= 1
                if is_first:
                    metrics.first_token.observe(time.perf_counter() - arrival)
                yield [choice for choice in changed.values() if is_first or choice.delta != Delta()]
                is_first = False
        finally:
            link.close(ticket)
            answered = [choice for choice in choices[:: order.body.n] if choice.tokens or choice.is_finished]
            metrics.prompt_tokens.inc(sum(len(choice.request.prompt) for choice in answered))
            metrics.cached_tokens.inc(sum(choice.reused for choice in answered))
            metrics.answer_tokens.inc(sum(choice.tokens for choice in choices))


async def _read(request: HttpRequest) -> bytes:
    too_large = ApiError(413, f"A body may have {settings.MAX_BODY_BYTES} bytes. Send less.")
    if int(request.headers.get("content-length", 0)) > settings.MAX_BODY_BYTES:
        raise too_large

    async def whole() -> bytes:
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > settings.MAX_BODY_BYTES:
                raise too_large
        return bytes(body)

    try:
        return await asyncio.wait_for(whole(), settings.BODY_SECONDS)
    except asyncio.TimeoutError:
        raise ApiError(408, f"The body didn't arrive within {settings.BODY_SECONDS} seconds.") from None


async def _stream(progress: AsyncIterator[list[Choice]], reply: Reply, counted: list[Choice], send: Send) -> int:
    """Sends server-sent events, and returns the status. The headers wait for the first, in case it is an error."""

    async def event(data: bytes, is_last: bool = False) -> None:
        await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": not is_last})

    changed: list[Choice] | None = await anext(progress)
    await send({"type": "http.response.start", "status": 200, "headers": STREAM_HEADERS})
    try:
        while changed is not None:
            for choice in changed:
                await event(pydantic_core.to_json(reply.of([choice])))
            changed = await anext(progress, None)
    except Exception as error:
        refusal = _as_api_error(error)
        await event(pydantic_core.to_json(refusal.body()), is_last=True)
        return refusal.status
    if counted:
        await event(pydantic_core.to_json(reply.of([]) | reply.usage(counted)))
    await event(b"[DONE]", is_last=True)
    return 200


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    # Not the error's message, which may quote the prompt.
    logger.error(
        "A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return ApiError(500, "The server failed on this request. Its log says where.")
