"""The engine's process, once it has started: it takes messages between steps, and sends each step's updates."""

import queue
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

from awq.checkpoint.reader import Checkpoint
from awq.engine.generation import inference
from awq.engine.request import Request, Update
from awq.errors import is_out_of_memory
from awq.hf.text.tokenizer import load_tokenizer
from awq.serve.backend import Backend
from awq.serve.grammar import GrammarState, grammar_tokenizer
from awq.serve.messages import Abort, Submit
from awq.serve.settings import ModelSettings
from awq.support.messages import get_logger, summary

logger = get_logger(__name__)

MAX_FAILURES = 16  # of steps in a row; then the fault is the device's, and no request's


class Compiled(NamedTuple):
    id: int
    request: Request
    state: Future[GrammarState]


class EngineWorker:
    def __init__(self, settings: ModelSettings, connection: Connection) -> None:
        tokenizer = load_tokenizer(source := Checkpoint(settings.path, **settings.opening))
        self._backend, self._connection = Backend(source, tokenizer, settings), connection
        self._engine, facts = self._backend.engine, self._backend.facts
        self._byte_tokenizer = grammar_tokenizer(tokenizer, facts.vocabulary, facts.stop_tokens)
        self._inbox: queue.SimpleQueue[Submit | Abort | Compiled | None] = queue.SimpleQueue()
        self._compiler = ThreadPoolExecutor(1)  # so that a large grammar holds up no step
        self._compiling: set[int] = set()
        self._failures = 0

    def run(self) -> None:
        """Until the other process closes the connection."""
        self._connection.send(self._backend.facts)
        threading.Thread(target=self._read, daemon=True).start()
        with inference(self._backend.device):
            while (updates := self._take_messages()) is not None:
                updates += self._step() if self._engine.sequences else []
                self._connection.send((updates, self._engine.load))

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                self._inbox.put(self._connection.recv())
        self._inbox.put(None)

    def _take_messages(self) -> list[Update] | None:
        """Waits for one if the engine is idle. Returns the updates of the requests that failed, or None at the end."""
        failed, must_wait = [], not self._engine.sequences
        while must_wait or not self._inbox.empty():
            message, must_wait = self._inbox.get(), False
            if message is None:
                return None
            if isinstance(message, Submit):
                for id, request in zip(message.ids, message.requests, strict=True):
                    self._submit(id, request, message.grammar)
            elif isinstance(message, Abort):
                self._compiling.difference_update(message.ids)
                self._engine.abort(*message.ids)
            elif message.id in self._compiling:
                self._compiling.remove(message.id)
                if error := message.state.exception():
                    failed.append(Update(message.id, [], "error", error=str(error)))
                else:
                    self._engine.add(message.id, message.request, message.state.result())
        return failed

    def _submit(self, id: int, request: Request, grammar: str | None) -> None:
        if grammar is None or self._byte_tokenizer is None:
            self._engine.add(id, request)
        else:
            self._compiling.add(id)
            state = self._compiler.submit(GrammarState, self._byte_tokenizer, grammar, self._backend.facts.vocabulary)
            state.add_done_callback(lambda done: self._inbox.put(Compiled(id, request, done)))

    def _step(self) -> list[Update]:
        try:
            updates = self._engine.step()
        except Exception as error:
            self._failures += 1
            if self._failures > MAX_FAILURES:
                raise
            logger.error("A step failed, and one request with it: %s: %s.", type(error).__name__, summary(error))
            reason = "ran out of memory" if is_out_of_memory(error) else "failed"
        else:
            self._failures *= not updates
            return updates
        self._engine.abort(id := self._engine.suspect())
        self._engine.reset()
        return [Update(id, [], "error", error=f"The engine {reason} on this request. The server's log has more.")]
