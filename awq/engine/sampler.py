"""Sampling in a few kernels, with nothing read by the host. The filters give what transformers' do."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 32  # logits that the first stage of top-k represents by their maximum
MIN_BLOCKS_PER_PICK = 4  # with fewer, two stages save nothing


@dataclass(frozen=True)
class SamplingParams:
    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0  # 0 for all
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    suppressed: tuple[int, ...] = ()  # stop tokens, which can't be chosen before the minimum length


class Sampler:
    """A batch's sampler. Its state lies in tensors that never move, so `choose` can be part of a CUDA graph.

    Random numbers are drawn outside the graph, from the sampler's own generator, so steps that run ahead of a stop
    token leave no trace in torch's.
    """

    def __init__(
        self, params: SamplingParams, batch: int, vocabulary: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._params = params
        self._candidates = min(params.top_k or vocabulary, vocabulary)
        self._is_sorted = self._candidates < vocabulary or params.top_p < 1
        self._offsets = torch.arange(BLOCK, device=device)
        self._generator = torch.Generator(device)
        self._noise = torch.ones(batch, self._candidates if params.do_sample else 0, device=device, dtype=torch.float)
        penalized = vocabulary if params.repetition_penalty != 1 else 0
        self._penalties = torch.ones(batch, penalized, device=device, dtype=torch.float)
        suppressed = sorted({token for token in params.suppressed if 0 <= token < vocabulary})
        self._suppressed = torch.tensor(suppressed, dtype=torch.int64, device=device)
        self._stop_bias = torch.zeros(batch, len(suppressed), dtype=dtype, device=device)
        self._seen = 0  # at least the number of different tokens in any sequence

    @property
    def top(self) -> int:
        """How many of the largest logits the next choice can depend on; 0 for all."""
        params = self._params
        if params.repetition_penalty < 1:
            return 0
        lowered = len(params.suppressed) + (self._seen if params.repetition_penalty > 1 else 0)
        return lowered + (self._candidates if params.do_sample else 1)

    def reset(self, prompts: Sequence[Sequence[int]]) -> None:
        """Starts on new prompts: reseeds, penalizes their tokens alone, and suppresses the stop tokens."""
        device = self._noise.device
        if self._params.do_sample:
            self._generator.manual_seed(int(torch.randint(2**62, (), device=device)))
        if self._params.repetition_penalty != 1:
            width = self._penalties.shape[1]
            seen = [row * width + token for row, prompt in enumerate(prompts) for token in set(prompt) if token < width]
            indices = torch.tensor(seen, dtype=torch.int64, device=device)
            self._penalties.fill_(1).view(-1).index_fill_(0, indices, self._params.repetition_penalty)
            self._seen = max(len(set(prompt)) for prompt in prompts)
        self._stop_bias.fill_(-torch.inf)

    def allow_stopping(self) -> None:
        self._stop_bias.zero_()

    def advance(self) -> None:
        """The part of a step that a graph can't hold: it draws the noise, and counts a token for `top`."""
        self._seen += 1
        if self._params.do_sample:
            self._noise.exponential_(generator=self._generator)

    def choose(self, logits: Tensor, out: Tensor) -> None:
        """Writes a token for each row of logits [B, vocabulary], which it may change, to int64 [B, 1]."""
        params, scores = self._params, logits
        if params.suppressed:
            scores.index_add_(1, self._suppressed, self._stop_bias)
        if params.repetition_penalty != 1:  # it multiplies negative scores and divides positive ones
            pick = torch.minimum if params.repetition_penalty > 1 else torch.maximum
            scores = pick(scores * self._penalties, scores / self._penalties)
        if not params.do_sample:
            _argmax(scores, out)
        elif self._is_sorted:
            scores, tokens = self._top_k(scores)
            torch.gather(tokens, 1, self._exponential_race(scores).argmax(1, keepdim=True), out=out)
        else:
            _argmax(self._exponential_race(scores), out)
        if params.repetition_penalty != 1:
            self._penalties.scatter_(1, out, params.repetition_penalty)

    def _top_k(self, scores: Tensor) -> tuple[Tensor, Tensor]:
        """The k best scores and their tokens, in order. They all lie in the k blocks with the largest maxima."""
        k, (batch, vocabulary) = self._candidates, scores.shape
        if vocabulary % BLOCK or vocabulary < k * BLOCK * MIN_BLOCKS_PER_PICK:
            return scores.topk(k)
        blocks = scores.view(batch, -1, BLOCK).amax(2).topk(k, sorted=False).indices
        tokens = torch.add(self._offsets, blocks[..., None], alpha=BLOCK).view(batch, -1)
        best, order = scores.gather(1, tokens).topk(k)
        return best, tokens.gather(1, order)

    def _exponential_race(self, scores: Tensor) -> Tensor:
        """The filtered probabilities over exponential noise: each has the largest ratio as often as it should."""
        params = self._params
        if params.temperature != 1:
            scores = scores.float() / params.temperature
        probabilities = scores.softmax(1, dtype=torch.float32)
        if params.top_p < 1:  # a token goes when the better ones have reached top_p, so the best always stays
            reached = probabilities.cumsum(1)[:, :-1] >= params.top_p
            probabilities[:, 1:].masked_fill_(reached, 0)
        if params.min_p:
            probabilities.masked_fill_(probabilities < params.min_p * probabilities.amax(1, keepdim=True), 0)
        return probabilities.div_(self._noise)


def _argmax(scores: Tensor, out: Tensor) -> None:
    if scores.is_cpu:  # numpy's is vectorized and torch's is not
        scores.numpy().argmax(1, out=out.numpy()[:, 0])
    else:
        torch.argmax(scores, 1, keepdim=True, out=out)
