"""Attention beside torch's SDPA backends, with Llama-3-8B's heads. A token count is the longest sequence's keys."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from awq.bench.spec import OURS, SLACK, Call, Op, Point, Settings, Unavailable, Workload
from awq.bench.timing import copies_past_cache
from awq.ops.attention import cached_attention, reference
from awq.ops.w4a16.reference import TOLERANCE

HEADS, KEY_HEADS, HEAD_SIZE = 32, 8, 128
SHORTEST_SHARE = 32  # in a mixed batch, lengths rise evenly from the longest over this
MAX_COPIES = 64
BACKENDS = {"sdpa-flash": SDPBackend.FLASH_ATTENTION, "sdpa-cudnn": SDPBackend.CUDNN_ATTENTION}


@dataclass
class _Batch:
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
    def indices(self) -> list[Tensor]:
        """A sequence's slots start past all heads of the one before."""
        key_starts = [index * KEY_HEADS * max(self.key_lengths) for index in range(len(self.key_lengths))]
        lists = ([0, *itertools.accumulate(self.query_lengths)], key_starts, self.key_lengths)
        return [torch.tensor(numbers, dtype=torch.int32, device=self.q.device) for numbers in lists]

    def packed_arguments(self, cache: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        longest = max(self.key_lengths)
        shape = (((len(self.key_lengths) - 1) * KEY_HEADS + 1) * longest, KEY_HEADS, HEAD_SIZE)
        keys, values = (half.as_strided(shape, (HEAD_SIZE, longest * HEAD_SIZE, 1)) for half in cache)
        query_starts, key_starts, key_lengths = self.indices
        return keys, values, query_starts, key_starts, key_lengths


def _ours(batch: _Batch) -> list[Call]:
    def call(arguments: tuple[Tensor, Tensor, Tensor, Tensor, Tensor], q: Tensor) -> Tensor:
        return cached_attention(q, *arguments, max(batch.query_lengths))

    return [functools.partial(call, batch.packed_arguments(cache)) for cache in batch.caches]


def _sdpa(backend: SDPBackend, batch: _Batch) -> list[Call]:
    """Padding follows each sequence, so a causal mask is all that it needs. Its rows are dropped after the timing."""
    if backend is SDPBackend.CUDNN_ATTENTION and not batch.q.is_cuda:
        raise Unavailable("needs a GPU")
    q = batch.q.transpose(1, 2)

    def call(keys: Tensor, values: Tensor, _: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            out = functional.scaled_dot_product_attention(q, keys, values, is_causal=q.shape[2] > 1, enable_gqa=True)
        return out.transpose(1, 2)

    return [functools.partial(call, *cache) for cache in batch.caches]


def _point(settings: Settings, sequences: int, decode: bool, mixed: bool, longest: int) -> Point:
    shortest = max(1, longest // SHORTEST_SHARE) if mixed else longest
    key_lengths = torch.linspace(shortest, longest, sequences).round().int().tolist()
    query_lengths = [1] * sequences if decode else key_lengths
    generator = torch.Generator(settings.device).manual_seed(longest)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=settings.device, dtype=settings.dtype)

    cache = normal(2, sequences, KEY_HEADS, longest, HEAD_SIZE)
    copies = min(copies_past_cache(cache.nbytes, settings.device), MAX_COPIES)
    padded_q = normal(sequences, max(query_lengths), HEADS, HEAD_SIZE)
    batch = _Batch(query_lengths, key_lengths, padded_q, [cache.clone() for _ in range(copies)])
    q = padded_q.flatten(0, 1)[batch.real_rows]
    arguments = batch.packed_arguments(cache)
    expected = reference.cached_attention(q.float(), *arguments, longest, True, 0, HEAD_SIZE**-0.5, 0.0)

    scores = HEADS * sum(length if decode else length * (length + 1) // 2 for length in key_lengths)
    moved = 2 * q.nbytes + 2 * sum(key_lengths) * KEY_HEADS * HEAD_SIZE * q.element_size()
    providers = {OURS: functools.partial(_ours, batch)}
    providers |= {name: functools.partial(_sdpa, backend, batch) for name, backend in BACKENDS.items()}

    def without_padding(out: Tensor) -> Tensor:
        return out.flatten(0, 1)[batch.real_rows] if out.dim() == 4 else out

    return Point(q, expected, 4 * scores * HEAD_SIZE, moved, providers, without_padding)


def _op(purpose: str, sequences: int, tokens: tuple[int, ...], decode: bool = False, mixed: bool = False) -> Op:
    def workloads(settings: Settings) -> Iterator[Workload]:
        point = functools.partial(_point, settings, sequences, decode, mixed)
        yield Workload(
            f"{sequences} x {HEADS}/{KEY_HEADS} heads of {HEAD_SIZE}", point, SLACK * TOLERANCE[settings.dtype]
        )

    return Op(purpose, "device", workloads, {"cuda": tokens, "cpu": (512,)})


OPS = {
    "decode-attention": _op("one query against a cache", 1, (512, 8192, 32768), decode=True),
    "batch-decode-attention": _op("the same for 16 sequences", 16, (2048,), decode=True),
    "prefill-attention": _op("one causal sequence", 1, (2048, 8192)),
    "mixed-attention": _op("16 causal sequences of different lengths, which SDPA must pad", 16, (2048,), mixed=True),
}
