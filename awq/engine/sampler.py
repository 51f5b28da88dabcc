"""From the pieces' logits to their tokens and logprobs, with each sequence's own settings."""

from array import array
from collections.abc import Iterable, Mapping, Sequence

import numpy
import torch
from torch import Tensor

from awq.engine.model import Decoder
from awq.engine.request import Logprobs
from awq.engine.runner import Texts
from awq.engine.sequence import Piece, TokenSequence
from awq.engine.transfer import Download, upload
from awq.ops import sampling
from awq.ops.sampling.rows import MASK_BITS, ROW, ROW_WORDS, SamplingInputs

LARGEST = 1e30  # a setting past this acts alike, and might not fit fp32
SCORED_AT_ONCE = 256  # rows; it bounds the memory of their logits


def choose(
    logits: Tensor, pieces: Sequence[Piece], texts: Texts, masks: Mapping[TokenSequence, bytes], out: Tensor
) -> Tensor:
    """Samples after the last `samples` tokens of each piece, whose logits are the rows, into the start of `out`."""
    (rows, vocabulary), mask_rows = logits.shape, {sequence: row for row, sequence in enumerate(masks)}
    settings, bias_tokens, bias_values = [], array("i"), array("f")
    for (sequence, start, tokens, samples), text_start in zip(pieces, texts.starts, strict=True):
        params, end, mask = sequence.request.sampling, start + len(tokens), mask_rows.get(sequence, -1)
        for length in range(end - samples + 1, end + 1):
            first_bias = len(bias_tokens)
            if biases := _biases(sequence, length):
                bias_tokens.extend(biases)
                bias_values.extend(biases.values())
            settings.append(
                ROW.pack(
                    *(params.seed % 2**64, min(params.temperature, LARGEST), params.top_p, params.min_p),
                    *(min(params.repetition_penalty, LARGEST), params.presence_penalty, params.frequency_penalty),
                    *(params.top_k if params.top_k < vocabulary else 0, sequence.prompt_length, text_start, length),
                    *(first_bias, len(bias_tokens), mask, 0),
                )
            )
    parts: list[bytes | array] = [b"".join(settings), bias_tokens, bias_values, b"".join(masks.values())]
    columns = [numpy.frombuffer(part, numpy.int32) for part in parts]
    packed, biased, values, bits = upload(columns, logits.device).split([len(column) for column in columns])
    inputs = SamplingInputs(
        settings=packed.view(rows, ROW_WORDS),
        text=texts.tokens,
        pages=texts.pages,
        bias_tokens=biased,
        bias_values=values.view(torch.float32),
        masks=bits.view(len(masks), -(-vocabulary // MASK_BITS)),
    )
    return sampling.sample(logits, inputs, out[:rows])


def logits_for(decoder: Decoder, hidden: Tensor, pieces: Sequence[Piece]) -> Tensor:
    """The logits of the rows that the pieces sample from. The CPU's head leaves out those that can't matter."""
    return decoder.logits(hidden, _decisive_logits(pieces) if decoder.weights.cpu_head else 0)


def _decisive_logits(pieces: Iterable[Piece]) -> int:
    """How many of each row's largest logits the pieces' tokens can depend on; 0 for all."""
    most = 0
    for sequence, start, tokens, samples in (piece for piece in pieces if piece.samples):
        request, params = sequence.request, sequence.request.sampling
        shifts = (1 - params.repetition_penalty, -params.presence_penalty, -params.frequency_penalty)
        kept = params.top_k if params.temperature else 1
        if (
            not kept
            or sequence.constraint
            or request.logprobs is not None
            or max(*shifts, *params.logit_bias.values()) > 0
        ):
            return 0
        seen = len(set(sequence.tokens)) + samples if any(shifts) else 0
        most = max(most, kept + seen + len(_biases(sequence, start + len(tokens) - samples + 1)))
    return most


def _biases(sequence: TokenSequence, length: int) -> Mapping[int, float]:
    """For the token that follows so many."""
    request = sequence.request
    if request.stop_tokens and length < sequence.prompt_length + request.min_new_tokens:
        return request.sampling.logit_bias | dict.fromkeys(request.stop_tokens, -numpy.inf)
    return request.sampling.logit_bias


class Scoring:
    """The logprobs of a token for each row of logits, and of the row's `count` likeliest, on their way to the host."""

    def __init__(self, logits: Tensor, tokens: Tensor, count: int) -> None:
        logprobs = logits.log_softmax(1, dtype=torch.float32)
        own = logprobs.gather(1, tokens.long().clamp_(0, logits.shape[1] - 1)[:, None])[:, 0]
        self._download = Download(own, *logprobs.topk(min(count, logits.shape[1])))

    def rows(self) -> list[Logprobs]:
        rows = zip(*self._download.lists(), strict=True)
        return [Logprobs(own, list(zip(tokens, values, strict=True))) for own, values, tokens in rows]
