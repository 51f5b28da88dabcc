"""What the HTTP process tells the engine's. That sends `ModelFacts`, and then each step's updates and load."""

from typing import NamedTuple

from awq.engine.request import Request


class Submit(NamedTuple):
    ids: range
    requests: list[Request]
    grammar: str | None


class Abort(NamedTuple):
    ids: list[int]
