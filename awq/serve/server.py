"""Starting and stopping the two processes. Each imports torch only once both have been started."""

import asyncio
import logging
import multiprocessing
import signal
import socket
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from awq.errors import AWQError, InputError
from awq.serve.guard import is_loopback
from awq.serve.settings import DRAIN_SECONDS, HttpSettings, ModelFacts, ModelSettings
from awq.support.messages import get_logger, summary
from awq.support.startup import importing

logger = get_logger(__name__)

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
BACKLOG = 2048  # connections


def serve(model: ModelSettings, http: HttpSettings) -> None:
    """Serves until SIGTERM or Ctrl-C, and then lets the running requests end."""
    with _listen(http) as listener:
        context = multiprocessing.get_context("spawn")
        ours, theirs = context.Pipe()
        process = context.Process(target=_run_engine, args=(model, theirs), name="awq engine", daemon=True)
        process.start()
        theirs.close()
        try:
            _run_http(model, http, listener, ours)
        finally:
            process.kill()  # it has nothing to save
            process.join()


def _listen(http: HttpSettings) -> socket.socket:
    if http.api_key is None and not is_loopback(http.host.lower()):
        raise InputError(f"Other machines could reach {http.host}, so it needs a key. Set AWQ_API_KEY, or --api-key.")
    try:
        family = socket.AF_INET6 if ":" in http.host else socket.AF_INET
        listener = socket.create_server((http.host, http.port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise InputError(f"Can't listen on {http.host}, port {http.port}: {summary(error)}. Choose another.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a token would wait for the last one's receipt
    return listener


def _run_engine(settings: ModelSettings, connection: Connection) -> None:
    for number in STOP_SIGNALS:  # a terminal or a service manager signals both processes, and this one must drain too
        signal.signal(number, signal.SIG_IGN)
    logging.basicConfig(format="awq: %(message)s")
    logging.getLogger("awq").setLevel(logging.INFO)
    with importing():
        from awq.serve.worker import EngineWorker

    with suppress(BrokenPipeError, ConnectionResetError):
        try:
            worker = EngineWorker(settings, connection)
        except AWQError as error:
            connection.send(str(error))
        else:
            worker.run()


def _run_http(model: ModelSettings, http: HttpSettings, listener: socket.socket, connection: Any) -> None:
    with importing():
        import uvicorn

        from awq.checkpoint.reader import Checkpoint
        from awq.hf.text.tokenizer import load_tokenizer
        from awq.serve.app import make_app
        from awq.serve.link import EngineLink
        from awq.serve.prepare import Preparer

    tokenizer = load_tokenizer(Checkpoint(model.path, **model.opening))
    link = EngineLink(connection, model.max_sequences + http.max_queue)
    app = make_app(Preparer(tokenizer, _facts(connection)), link, http)
    # h11, unlike httptools, limits the size of the headers. An access log could hold what a client puts in a URL.
    options: dict[str, Any] = {"http": "h11", "ws": "none", "lifespan": "off", "access_log": False, "log_config": None}
    server = uvicorn.Server(uvicorn.Config(app, backlog=BACKLOG, timeout_graceful_shutdown=DRAIN_SECONDS, **options))

    def stop(*_: object) -> None:
        server.should_exit = True

    async def run() -> None:
        link.listen(on_end=stop)
        await server.serve([listener])

    for number in STOP_SIGNALS:  # uvicorn raises the signal again once it has drained
        signal.signal(number, stop)
    host, port = listener.getsockname()[:2]
    logger.info("Serving %s at http://%s:%d/v1", model.name, f"[{host}]" if ":" in host else host, port)
    asyncio.run(run())
    if link.has_ended:
        raise AWQError(
            "The engine's process has ended. If its error isn't above, the system may have run out of memory."
        )


def _facts(connection: Connection) -> ModelFacts:
    try:
        facts = connection.recv()
    except EOFError:
        raise AWQError(
            "The engine's process ended while loading. If its error isn't above, memory may have run out."
        ) from None
    if isinstance(facts, str):
        raise AWQError(facts)
    return facts
