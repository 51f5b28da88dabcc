"""The HTTP process's side of the engine. Apart from its reader, it is used by the event loop alone."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from awq.engine.request import Load, Request, Update
from awq.serve.errors import ApiError
from awq.serve.messages import Abort, Submit

ENDED = "The engine's process has ended. See the server's log, and start it again."


class Ticket:
    """The updates of one order. They wait here however slowly the client reads, so it holds up no one."""

    def __init__(self, ids: range) -> None:
        self.ids = ids
        self._updates: list[Update] = []
        self._arrival = asyncio.Event()

    def put(self, update: Update) -> None:
        self._updates.append(update)
        self._arrival.set()

    async def take(self) -> list[Update]:
        await self._arrival.wait()
        self._arrival.clear()
        updates, self._updates = self._updates, []
        return updates


class EngineLink:
    """It holds at most `capacity` answers, from their submission until they have been sent."""

    def __init__(self, connection: Connection, capacity: int) -> None:
        self._connection, self._capacity = connection, capacity
        self._tickets: dict[int, Ticket] = {}  # of the answers that the engine has
        self._held = self._next_id = 0
        self.load = Load(0, 0)
        self.has_ended = False

    def listen(self, on_end: Callable[[], None]) -> None:
        threading.Thread(target=self._read, args=(asyncio.get_running_loop(), on_end), daemon=True).start()

    def check_room(self, count: int) -> None:
        if self.has_ended:
            raise ApiError(503, ENDED)
        if count > self._capacity:
            raise ApiError(400, f"The server holds {self._capacity} answers at once. Ask for fewer.", "n")
        if self._held + count > self._capacity:
            raise ApiError(429, "The server's queue is full. Try again shortly.", code="queue_full")

    def submit(self, requests: list[Request], grammar: str | None) -> Ticket:
        self.check_room(len(requests))
        ticket = Ticket(range(self._next_id, self._next_id + len(requests)))
        self._next_id, self._held = ticket.ids.stop, self._held + len(requests)
        self._tickets.update(dict.fromkeys(ticket.ids, ticket))
        self._send(Submit(ticket.ids, requests, grammar))
        return ticket

    def abort(self, *ids: int) -> None:
        if running := [id for id in ids if self._tickets.pop(id, None)]:
            self._send(Abort(running))

    def close(self, ticket: Ticket) -> None:
        self.abort(*ticket.ids)
        self._held -= len(ticket.ids)

    def _send(self, message: Submit | Abort) -> None:
        with suppress(OSError):  # the reader reports the end
            self._connection.send(message)

    def _read(self, loop: asyncio.AbstractEventLoop, on_end: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(self._deliver, *self._connection.recv())
            loop.call_soon_threadsafe(self._end, on_end)

    def _deliver(self, updates: list[Update], load: Load) -> None:
        self.load = load
        for update in updates:
            if ticket := (self._tickets.pop if update.finish else self._tickets.get)(update.id, None):
                ticket.put(update)

    def _end(self, on_end: Callable[[], None]) -> None:
        self.has_ended = True
        self._deliver([Update(id, [], "error", error=ENDED) for id in self._tickets], Load(0, 0))
        on_end()
