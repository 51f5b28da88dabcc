"""Attention beside torch's SDPA backends, with Llama-3-8B's heads. A token count is the longest sequence's keys."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from awq.bench.shapes import DEFAULT, MODELS
from awq.bench.spec import OURS, SLACK, Call, Op, Point, Settings, Unavailable, Workload
from awq.bench.timing import copies_past_cache
from awq.ops import kv
from awq.ops.attention import cached_attention, reference
from awq.ops.kv_cache import LayerCache
from awq.ops.w4a16.reference import TOLERANCE

MODEL = MODELS[DEFAULT]
HEADS, KEY_HEADS, HEAD_SIZE = MODEL.heads, MODEL.key_heads, MODEL.head_size
SHORTEST_SHARE = 32  # in a mixed batch, lengths rise evenly from the longest over this
MAX_COPIES = 64
FULL_BITS = 16
BACKENDS = {"sdpa-flash": SDPBackend.FLASH_ATTENTION, "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION}


@dataclass
class _Sequences:
    """All providers read the same padded tensors: q [B, longest, heads, D], caches [2, B, heads, longest, D]."""

    query_lengths: list[int]
    key_lengths: list[int]
    q: Tensor
    caches: list[Tensor]

    @functools.cached_property
    def real_rows(self) -> Tensor:
        longest = self.q.shape[1]
        rows = [index * longest + row for index, length in enumerate(self.query_lengths) for row in range(length)]
        return torch.tensor(rows, device=self.q.device)

    @functools.cached_property
    def indices(self) -> tuple[Tensor, Tensor, Tensor]:
        """A sequence's slots start past all heads of the one before."""
        key_starts = [index * KEY_HEADS * max(self.key_lengths) for index in range(len(self.key_lengths))]
        lists = ([0, *itertools.accumulate(self.query_lengths)], key_starts, self.key_lengths)
        first, second, third = (torch.tensor(numbers, dtype=torch.int32, device=self.q.device) for numbers in lists)
        return first, second, third

    def by_slot(self, half: Tensor) -> Tensor:
        """From [B, heads, longest, width] to a view [slots, heads, width]."""
        sequences, heads, longest, width = half.shape
        return half.as_strided((((sequences - 1) * heads + 1) * longest, heads, width), (width, longest * width, 1))


def _ours(batch: _Sequences, attend: Callable[..., Tensor], caches: Iterable[Iterable[Tensor]]) -> list[Call]:
    def call(cache: list[Tensor], q: Tensor) -> Tensor:
        return attend(q, *cache, *batch.indices, max(batch.query_lengths))

    return [functools.partial(call, [batch.by_slot(half) for half in cache]) for cache in caches]


def _ours_quantized(batch: _Sequences, codes: Tensor, grids: Tensor) -> list[Call]:
    copies = min(copies_past_cache(codes.nbytes, codes.device), MAX_COPIES)
    tensors = codes[0], grids[0], codes[1], grids[1]
    return _ours(batch, kv.quantized_attention, ([tensor.clone() for tensor in tensors] for _ in range(copies)))


def _sdpa(backend: SDPBackend, batch: _Sequences) -> list[Call]:
    """Padding follows each sequence, so a causal mask is all that it needs. Its rows are dropped after the timing."""
    if backend is SDPBackend.CUDNN_ATTENTION and not batch.q.is_cuda:
        raise Unavailable("needs a GPU")
    q = batch.q.transpose(1, 2)

    def call(keys: Tensor, values: Tensor, _: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            out = functional.scaled_dot_product_attention(q, keys, values, is_causal=q.shape[2] > 1, enable_gqa=True)
        return out.transpose(1, 2)

    return [functools.partial(call, *cache) for cache in batch.caches]


def _point(settings: Settings, sequences: int, decode: bool, mixed: bool, bits: int, longest: int) -> Point:
    shortest = max(1, longest // SHORTEST_SHARE) if mixed else longest
    key_lengths = torch.linspace(shortest, longest, sequences).round().int().tolist()
    query_lengths = [1] * sequences if decode else key_lengths
    generator = torch.Generator(settings.device).manual_seed(longest)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=settings.device, dtype=settings.dtype)

    cache = normal(2, sequences, KEY_HEADS, longest, HEAD_SIZE)
    if bits < FULL_BITS:  # the peers get the same values, in 16 bits
        codes, grids = kv.reference.quantize(cache.float(), bits, kv.grid_dtype(cache.dtype))
        cache = kv.reference.dequantize(codes, grids, bits).to(cache.dtype)
    copies = min(copies_past_cache(cache.nbytes, settings.device), MAX_COPIES)
    padded_q = normal(sequences, max(query_lengths), HEADS, HEAD_SIZE)
    batch = _Sequences(query_lengths, key_lengths, padded_q, [cache.clone() for _ in range(copies)])
    q = padded_q.flatten(0, 1)[batch.real_rows]
    query_starts, key_starts, lengths = batch.indices
    params = reference.AttentionParams(query_starts, key_starts, lengths, longest, True, 0, HEAD_SIZE**-0.5, 0.0)
    expected = reference.cached_attention(
        q.float(), LayerCache(batch.by_slot(cache[0]), batch.by_slot(cache[1])), params
    )

    scores = HEADS * sum(length if decode else length * (length + 1) // 2 for length in key_lengths)
    providers = {OURS: functools.partial(_ours, batch, cached_attention, batch.caches)}
    cache_bytes = cache.nbytes
    if bits < FULL_BITS:
        providers = {OURS: functools.partial(_ours_quantized, batch, codes, grids), "awq-16-bit": providers[OURS]}
        cache_bytes = codes.nbytes + grids.nbytes
    moved = 2 * q.nbytes + cache_bytes * sum(key_lengths) // (sequences * longest)
    providers |= {name: functools.partial(_sdpa, backend, batch) for name, backend in BACKENDS.items()}

    def without_padding(out: Tensor) -> Tensor:
        return out.flatten(0, 1)[batch.real_rows] if out.dim() == 4 else out

    return Point(q, expected, 4 * scores * HEAD_SIZE, moved, providers, without_padding)


def _op(
    purpose: str,
    sequences: int,
    tokens: tuple[int, ...],
    decode: bool = False,
    mixed: bool = False,
    bits: int = FULL_BITS,
) -> Op:
    def workloads(settings: Settings) -> Iterator[Workload]:
        point = functools.partial(_point, settings, sequences, decode, mixed, bits)
        yield Workload(
            f"{sequences} x {HEADS}/{KEY_HEADS} heads of {HEAD_SIZE}", point, SLACK * TOLERANCE[settings.dtype]
        )

    return Op(purpose, "device", workloads, {"cuda": tokens, "cpu": (512,)})


OPS = {
    "decode-attention": _op("one query against a cache", 1, (512, 8192, 32768), decode=True),
    "batch-decode-attention": _op("the same for 16 sequences", 16, (2048,), decode=True),
    "kv8-attention": _op("one query against an 8-bit cache", 1, (512, 8192, 32768), decode=True, bits=8),
    "kv4-attention": _op("one query against a 4-bit cache", 1, (512, 8192, 32768), decode=True, bits=4),
    "prefill-attention": _op("one causal sequence", 1, (2048, 8192)),
    "mixed-attention": _op("16 causal sequences of different lengths, which SDPA must pad", 16, (2048,), mixed=True),
}
