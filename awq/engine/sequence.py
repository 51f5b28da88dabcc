"""A request on its way through the engine."""

import math
from array import array
from typing import NamedTuple, Protocol

from awq.engine.request import Finish, Logprobs, Request, Update
from awq.errors import InputError


class Constraint(Protocol):
    """A grammar's state. Its methods raise InputError if it can't go on."""

    def mask(self) -> bytes:
        """One bit for each token of the vocabulary, in whole words of 32, set if it may come next."""

    def advance(self, token: int) -> bool:
        """Returns whether the text is now complete."""


class TokenSequence:
    """A text, and how much of it the cache holds. The host may be one token behind the device."""

    def __init__(self, id: int, request: Request, context: int, constraint: Constraint | None = None) -> None:
        self.id, self.request, self.constraint = id, request, constraint
        self.tokens = list(request.prompt)
        self.prompt_length = len(request.prompt)
        self.limit = min(self.prompt_length + request.max_new_tokens, context)  # the length at which it ends
        self.unread: int | None = None  # the sampler's row that has its next token, until the host has read that
        self.is_done = False

        self.pages = array("i")
        self.page_keys: list[bytes] = []  # of its first pages, which are full and may be shared
        self.cached = 0  # the tokens whose keys are in the cache, once the steps that were launched have run
        self.span = 0  # the longest text that has the rotary frequencies of those keys
        self.reused: int | None = None
        self.prompt_logprobs: list[Logprobs] | None = [] if request.scores_prompt else None  # until they are sent

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.unread is not None)

    @property
    def reusable(self) -> float:
        """How many of its first tokens need no logits, and so can come from the cache."""
        return min(len(self.tokens) - 1, math.inf if self.prompt_logprobs is None else len(self.prompt_logprobs))

    def extend(self, tokens: list[int], logprobs: list[Logprobs] | None) -> Update:
        """Takes the tokens as far as the one that ends the answer."""
        finish, count = None, 0
        try:
            while count < len(tokens) and finish is None:
                finish, count = self._append(tokens[count]), count + 1
        except InputError as error:
            return self.failure(str(error))
        prompt_logprobs, self.prompt_logprobs = self.prompt_logprobs, None
        return Update(self.id, tokens[:count], finish, logprobs and logprobs[:count], prompt_logprobs, self.reused or 0)

    def failure(self, message: str) -> Update:
        return Update(self.id, [], "error", error=message)

    def _append(self, token: int) -> Finish | None:
        self.tokens.append(token)
        if token in self.request.stop_tokens or (self.constraint is not None and self.constraint.advance(token)):
            return "stop"
        return "length" if len(self.tokens) >= self.limit else None


class Piece(NamedTuple):
    """A sequence's part of a step. Prefill, decoding and the checking of drafts are all so many new tokens."""

    sequence: TokenSequence
    start: int  # the first one's position
    tokens: list[int]  # a negative one is ~row, and stands for what that row of the sampler last gave
    samples: int  # how many of the last ones a token is sampled after; all but the first of those are drafts
