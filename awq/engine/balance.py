"""Offsets and scales that prepare keys for rounding. Without rounding, they leave attention as it is.

Keys have a few outlier channels, large and nearly constant, and the queries' channels differ as much in size. The
offset takes out the constant part, and the scale moves rounding errors to where the queries are small.
"""

import random
from dataclasses import dataclass

import torch
from torch import Tensor

from awq.engine.model import Decoder
from awq.engine.runner import Runner
from awq.engine.weights import Architecture, LayerWeights
from awq.ops.rotary.reference import turn

SAMPLE_TOKENS = 256
SKIPPED = 4  # a text's first keys are unlike the rest
SINK_SHARE = 0.3  # the first key is an attention sink, so its error counts as this share of all keys'
COMMON_SHARE = 8  # most tokenizers number their tokens by frequency; the sample takes from the first eighth
NEAR = 512  # a position p counts as 1 / (p + NEAR): the first ones alike, and then each doubling alike
POSITIONS = 2048  # sampled, to stand for all
FLOOR = 1e-4  # of a channel's mean square, as a share of its head's; it bounds the scales to about 0.1 to 10


@dataclass(frozen=True)
class Moments:
    """One layer's moments before the rotary embedding. All are fp32 [key heads, head size]."""

    key_mean: Tensor
    key_square: Tensor
    query_square: Tensor  # over all the query heads that share the key head


def find_balances(decoder: Decoder) -> list[tuple[Tensor, Tensor]]:
    """Each layer's offsets and scales. They depend on the model alone."""
    # Later frequencies are slower, so a channel turns about as far in their span.
    span = decoder.weights.rotary.spans[0]
    text = _sample(decoder.architecture, min(SAMPLE_TOKENS, span))
    rows = slice(min(SKIPPED, len(text) - 1), len(text))
    runner = Runner(decoder, torch.zeros(1, dtype=torch.int32, device=decoder.device))
    typical = decoder.rotary_tables(_typical_positions(span))
    balances = []

    def observe(layer: LayerWeights, q: Tensor, keys: Tensor) -> None:
        cos_sin = runner.cache.rotary_tables[layer.rotary_table][rows]
        order = _in_halves(decoder.architecture, cos_sin.shape[1]).to(q.device)
        q, keys = q[..., order], keys[: len(text), :, order]
        moments = _moments(q[rows], keys[rows], cos_sin)
        can_shift = not decoder.architecture.score_cap and layer.sinks is None
        offsets, scales = _balance(moments, keys[0].float(), typical[layer.rotary_table], can_shift)
        balances.append((offsets[:, order.argsort()], scales[:, order.argsort()]))

    runner.read(text, observer=observe)  # in one chunk
    return balances


def _sample(architecture: Architecture, length: int) -> list[int]:
    """A text of random tokens. It shows the outlier channels nearly as well as a real one, and needs no tokenizer."""
    chance, count = random.Random(0), max(1, architecture.vocabulary // COMMON_SHARE)
    bos = architecture.bos_token
    text = [int(chance.random() * count) for _ in range(length)]
    return [bos, *text[1:]] if bos is not None and 0 <= bos < architecture.vocabulary else text


def _in_halves(architecture: Architecture, rotated: int) -> Tensor:
    """A head's channels in the order that the rest of this file takes: each pair's first, their second, the others."""
    turning, still = torch.arange(architecture.head_size, device="cpu").tensor_split([rotated])
    return torch.cat([turning.view(-1, 2).T.flatten() if architecture.interleaves_rotary else turning, still])


def _moments(q: Tensor, k: Tensor, cos_sin: Tensor) -> Moments:
    """The moments of queries and keys [tokens, their heads, head size] that `cos_sin` [tokens, R] has rotated."""
    cos, sin = cos_sin[:, None].chunk(2, dim=-1)
    gain = cos.square() + sin.square()  # YaRN and LongRoPE also stretch
    q, k = (turn(x.float(), cos / gain, -sin / gain) for x in (q, k))
    return Moments(k.mean(0), k.square().mean(0), q.square().mean(0).unflatten(0, (k.shape[1], -1)).mean(1))


def _typical_positions(span: int) -> Tensor:
    """Positions from 0 to `span - 1` that thin out as NEAR says, on the CPU."""
    growth = ((span - 1 + NEAR) / NEAR) ** torch.linspace(0, 1, POSITIONS, dtype=torch.float64, device="cpu")
    return (NEAR * (growth - 1)).round().long()


def _balance(moments: Moments, sink: Tensor, cos_sin: Tensor, can_shift: bool) -> tuple[Tensor, Tensor]:
    """The offsets and scales for keys at the positions of `cos_sin` [positions, R], after the first key, `sink`.

    Only a channel that rotates little over those positions keeps its mean, so only that gets an offset.
    """
    cos, sin = cos_sin.chunk(2, dim=-1)
    gain = (cos.square() + sin.square()).mean(0)
    offsets = turn(moments.key_mean, cos.mean(0), sin.mean(0)).lerp(sink, SINK_SHARE) * can_shift
    excess = SINK_SHARE * sink.square() - offsets.square()
    keys = (1 - SINK_SHARE) * _by_pair(moments.key_square, gain) + _by_pair(excess, torch.ones_like(gain))
    scales = (_relative(keys) / _relative(_by_pair(moments.query_square, gain))) ** 0.25
    is_sound = (offsets.isfinite() & scales.isfinite()).all(-1, keepdim=True)  # not if a head is dead, or overflows
    return offsets.where(is_sound, 0), scales.where(is_sound, 1)


def _by_pair(squares: Tensor, gain: Tensor) -> Tensor:
    """Mean squares after the rotation, which mixes the two channels of a pair."""
    a, b, still = squares.tensor_split([len(gain), 2 * len(gain)], dim=-1)
    mixed = (a + b) / 2 * gain
    return torch.cat([mixed, mixed, still], dim=-1)


def _relative(squares: Tensor) -> Tensor:
    return (squares / squares.mean(-1, keepdim=True)).clamp_min(FLOOR)
