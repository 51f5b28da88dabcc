"""Sampling in plain PyTorch, a row at a time, by sorting."""

import torch
from torch import Tensor

from awq.ops.kv_cache import slots_of
from awq.ops.sampling.rows import MASK_BITS, NO_TOKEN, ROW, SamplingInputs, SamplingRow

WORD = 2**32


def sample(logits: Tensor, inputs: SamplingInputs, out: Tensor) -> Tensor:
    rows = map(SamplingRow._make, ROW.iter_unpack(inputs.settings.cpu().numpy().tobytes()))
    tokens = [_draw(_scores(each.float(), row, inputs), row) for each, row in zip(logits, rows, strict=True)]
    return out.copy_(torch.tensor(tokens))


def _scores(scores: Tensor, row: SamplingRow, inputs: SamplingInputs) -> Tensor:
    tokens, slots = torch.arange(len(scores), device=scores.device), len(inputs.text)
    places = slots_of(inputs.pages, max(row.text_start, 0), row.text_length)
    text = torch.cat([inputs.text, inputs.text.new_tensor([NO_TOKEN])])[places.clamp(-1, slots)]
    seen, answered = (_tally(part, torch.ones_like(part), scores) for part in (text, text[max(row.prompt_length, 0) :]))
    repeated = torch.where(scores < 0, scores * row.repetition_penalty, scores / row.repetition_penalty)
    scores = repeated.where(seen > 0, scores) - (row.presence_penalty + row.frequency_penalty * answered) * (
        answered > 0
    )
    if 0 <= row.mask < len(inputs.masks):
        scores = scores.masked_fill(
            inputs.masks[row.mask, tokens // MASK_BITS] >> tokens % MASK_BITS & 1 == 0, -torch.inf
        )
    own = slice(max(row.bias_start, 0), max(row.bias_end, 0))
    return scores + _tally(inputs.bias_tokens[own], inputs.bias_values[own], scores)


def _tally(tokens: Tensor, values: Tensor, like: Tensor) -> Tensor:
    """The sum of the values for each token of the vocabulary."""
    is_known = (tokens >= 0) & (tokens < len(like))
    return torch.zeros_like(like).index_add_(0, tokens[is_known], values[is_known].float())


def _draw(scores: Tensor, row: SamplingRow) -> int:
    if not scores.max().isfinite():
        return NO_TOKEN
    scores, tokens = (
        each[: row.top_k if row.top_k > 0 else None] for each in scores.sort(descending=True, stable=True)
    )
    if not row.temperature > 0:
        return int(tokens[0])
    weights = ((scores - scores[0]).double() / row.temperature).exp()
    is_kept = (weights >= row.min_p) & ((weights.cumsum(0) - weights < row.top_p * weights.sum()) | (row.top_p >= 1))
    return int(tokens[(weights * is_kept / _noise(row, tokens)).argmax()])  # if none is kept, the first


def _noise(row: SamplingRow, tokens: Tensor) -> Tensor:
    first_key = _mix(row.seed % WORD ^ _mix(tokens.new_tensor(row.text_length % WORD)))
    second_key = _mix((row.seed // WORD + first_key) % WORD)
    hashes = _mix((_mix(tokens ^ first_key) + second_key) % WORD)
    return -(-(hashes.double() + 0.5) / WORD).log1p()


def _mix(x: Tensor) -> Tensor:
    x = (x ^ x >> 16) * 0x7FEB352D % WORD
    x = (x ^ x >> 15) * (0x846CA68B - WORD) % WORD  # the same product modulo 2^32, within int64
    return x ^ x >> 16
