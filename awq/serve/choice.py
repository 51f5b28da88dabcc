"""One answer, from the engine's updates to text: its stop strings, its parts and its logprobs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from awq.engine.request import Logprobs, Update
from awq.hf.text.stream import Detokenizer
from awq.serve.dialects import Cutter, Parts, ToolCall
from awq.serve.errors import ApiError
from awq.serve.prepare import Order
from awq.serve.protocol import CompletionBody


class Scored(NamedTuple):
    token: int
    offset: int  # of its text, in characters
    logprobs: Logprobs | None  # a prompt's first token has none


@dataclass
class Delta:
    """What an answer has gained since it was last sent."""

    content: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()
    scored: list[Scored] = field(default_factory=list)
    finish: str | None = None


class Choice:
    """The answer to the order's request of this index."""

    def __init__(self, order: Order, index: int, tokenizer: Any) -> None:
        body, self.request = order.body, order.requests[index]
        self.index, self.delta = index, Delta()
        self.tokens = self.reused = 0  # of the answer, and of the prompt
        self.is_finished = False
        self._is_wanted = body.max_tokens != 0
        self._parser = order.make_parser() if order.make_parser else None
        self._stops = Cutter(body.stop)
        self._detokenizer = Detokenizer(tokenizer, order.hidden, () if self._parser else self.request.prompt)
        self._length = 0  # of the text so far
        self._prompt_offsets: list[int] = []
        if isinstance(body, CompletionBody) and body.echo:
            self._echo(body.prompt[index // body.n], Detokenizer(tokenizer, order.hidden))

    def take(self, update: Update) -> None:
        if update.finish == "error":
            raise ApiError(500, update.error)
        self.reused = update.reused
        if update.prompt_logprobs is not None:
            self.delta.scored += map(Scored, self.request.prompt, self._prompt_offsets, [None, *update.prompt_logprobs])
        for place, token in enumerate(update.tokens if self._is_wanted else ()):
            self.tokens += 1
            is_stop = token in self.request.stop_tokens
            # A chat's logprobs are its content's. lm-eval counts on a completion's having the stop token too.
            if update.logprobs is not None and not (is_stop and self._parser):
                self.delta.scored.append(Scored(token, self._length, update.logprobs[place]))
            self._write("" if is_stop else self._detokenizer.add(token), None)
            if self.is_finished:
                return
        if update.finish:
            self._write(self._detokenizer.rest(), update.finish if self._is_wanted else "length")

    def _write(self, text: str, finish: str | None) -> None:
        self._length += len(text)
        text, stop = self._stops.feed(text, is_last=finish is not None)
        finish, delta = finish if stop is None else "stop", self.delta
        parts = self._parser.feed(text, is_last=finish is not None) if self._parser else Parts(content=text)
        delta.reasoning += parts.reasoning
        delta.content += parts.content
        delta.calls, delta.finish = parts.calls, "tool_calls" if parts.calls and finish == "stop" else finish
        self.is_finished = finish is not None

    def _echo(self, prompt: str | list[int], detokenizer: Detokenizer) -> None:
        pieces = []
        for token in self.request.prompt:
            self._prompt_offsets.append(self._length)
            pieces.append(detokenizer.add(token))
            self._length += len(pieces[-1])
        self.delta.content = prompt if isinstance(prompt, str) else "".join(pieces) + detokenizer.rest()
        self._length = len(self.delta.content)
