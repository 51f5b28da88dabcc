"""For a model that the engine doesn't cover: the engine's interface over transformers' loop, one request at a time."""

import queue
import threading
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from awq.engine.pages import pages_for
from awq.engine.request import Load, Logprobs, Request, Update
from awq.engine.runner import Texts
from awq.engine.sampler import SCORED_AT_ONCE, Scoring, choose
from awq.engine.sequence import Constraint, Piece, TokenSequence
from awq.engine.step import no_token_message
from awq.errors import InputError
from awq.ops.sampling.rows import NO_TOKEN


class LoopEngine:
    """transformers runs the model and its cache, in a thread. The tokens are chosen by awq's sampler all the same."""

    def __init__(self, model: Any, context: int) -> None:
        self._model, self.context = model, context
        model.generation_config = GenerationConfig()  # or its settings would apply twice
        self.sequences: dict[int, TokenSequence] = {}
        self._results: queue.SimpleQueue[Update | BaseException | None] | None = None  # of the running one, then None

    @property
    def load(self) -> Load:
        return Load(min(len(self.sequences), 1), max(len(self.sequences) - 1, 0))

    def add(self, id: int, request: Request, constraint: Constraint | None = None) -> None:
        self.sequences[id] = TokenSequence(id, request, self.context, constraint)

    def abort(self, *ids: int) -> None:
        for id in self.sequences.keys() & ids:
            self.sequences.pop(id).is_done = True

    def suspect(self) -> int:
        return next(iter(self.sequences))

    def reset(self) -> None:
        """Nothing outlasts a request."""

    def step(self) -> list[Update]:
        if self._results is None:
            self._results = queue.SimpleQueue()
            threading.Thread(
                target=self._run, args=(self.sequences[self.suspect()], self._results), daemon=True
            ).start()
        if (result := self._results.get()) is None:
            self._results = None
            return []
        if isinstance(result, BaseException):
            raise result
        if result.finish:
            self.abort(result.id)
        return [result]

    @torch.no_grad()
    def _run(self, sequence: TokenSequence, results: "queue.SimpleQueue[Update | BaseException | None]") -> None:
        def process(ids: Tensor, scores: Tensor) -> Tensor:
            results.put(update := self._choose(sequence, ids[0], scores))
            sequence.is_done |= update.finish is not None
            return torch.zeros_like(scores).index_fill_(1, ids.new_tensor(update.tokens), 1)

        try:
            self._select(sequence.request.adapter)
            ids = torch.tensor([sequence.tokens], device=self._model.device)
            if sequence.prompt_logprobs is not None:
                sequence.prompt_logprobs = self._score(ids, sequence.request.logprobs or 0)
            self._model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                max_new_tokens=sequence.limit - sequence.prompt_length,
                use_cache=True,
                pad_token_id=0,
                logits_processor=[process],
                stopping_criteria=[lambda ids, _: ids.new_full((1,), sequence.is_done, dtype=torch.bool)],
            )
        except Exception as error:
            if not sequence.is_done:
                results.put(error)
        finally:
            results.put(None)

    def _choose(self, sequence: TokenSequence, text: Tensor, scores: Tensor) -> Update:
        try:
            masks = {sequence: sequence.constraint.mask()} if sequence.constraint else {}
        except InputError as error:
            return sequence.failure(str(error))
        pages = torch.arange(pages_for(len(text)), dtype=torch.int32, device=scores.device)
        piece, texts = Piece(sequence, len(text) - 1, sequence.tokens[-1:], 1), Texts(text.int(), pages, [0])
        token, count = choose(scores, [piece], texts, masks, pages.new_empty(1)), sequence.request.logprobs
        if token.item() == NO_TOKEN:
            return sequence.failure(no_token_message(sequence, self._model.dtype))
        return sequence.extend(token.tolist(), None if count is None else Scoring(scores, token, count).rows())

    def _score(self, ids: Tensor, count: int) -> list[Logprobs]:
        logits, following = self._model(ids, use_cache=False).logits[0, :-1], ids[0, 1:]
        parts = zip(logits.split(SCORED_AT_ONCE), following.split(SCORED_AT_ONCE), strict=True)
        return [row for part in parts for row in Scoring(*part, count).rows()]

    def _select(self, adapter: str | None) -> None:
        if adapter is not None:
            self._model.enable_adapters()
            self._model.set_adapter(adapter)
        elif getattr(self._model, "peft_config", None):
            self._model.disable_adapters()
