"""Hadamard matrices, as two Kronecker factors.

That of size n is `kron(core, sylvester(n / m))`, where the core is the smallest of `_core`'s that leaves a power of
two. It is what the public op computes, so a new construction may only serve sizes that have none yet.
"""

import math
from typing import Any

import torch
from torch import Tensor

from awq.ops.kronecker import layout

MAX_CORE = 1024
_ON_HOST: dict[str, Any] = {"dtype": torch.float32, "device": "cpu"}  # whatever torch's defaults are

# Williamson's four symmetric circulants of order 43, which give the order 172. Class j holds ±3^(j + 7i), and each
# circulant is -1 on the classes listed.
_WILLIAMSON_PRIME, _WILLIAMSON_ROOT, _WILLIAMSON_CLASSES = 43, 3, 7
_WILLIAMSON_MINUSES = ((0, 1, 2), (0, 3, 4), (2, 3, 5), (0, 2, 3, 6))


def hadamard_factors(size: int) -> tuple[Tensor, Tensor] | None:
    """Two fp32 matrices of ±1, split as suits the kernels; or None if no construction gives this size."""
    order = size // (size & -size)
    while (core := _core(order)) is None:
        order *= 2
        if size % order or order > MAX_CORE:
            return None
    columns = _cheapest_columns(size, size // order)
    return torch.kron(core, _sylvester(size // order // columns)), _sylvester(columns)


def rotation_factors(size: int) -> tuple[Tensor, Tensor] | None:
    """Two orthogonal fp32 factors that spread each channel over all; or None if the kernels take none of this size.

    Where no Hadamard matrix fits the kernels, the left one is Hartley's, whose entries are at most √2 times as large.
    """
    factors = hadamard_factors(size)
    if factors is None or not layout.has_kernel(*map(len, factors)):
        columns = _cheapest_columns(size, size & -size)
        if not layout.has_kernel(size // columns, columns):
            return None
        factors = _hartley(size // columns), _sylvester(columns)
    left, right = (factor / math.sqrt(len(factor)) for factor in factors)
    return left, right


def _cheapest_columns(size: int, most: int) -> int:
    """A power of two up to `most`. A transform costs the sum of its factors' sizes for each value."""
    choices = [columns for columns in layout.COLUMNS if columns <= most] or [most]
    return min(choices, key=lambda columns: (size // columns > layout.MAX_ROWS, size // columns + columns, -columns))


def _core(order: int) -> Tensor | None:
    if order == 1:
        return _sylvester(1)
    if order % 4 or order > MAX_CORE:
        return None
    if _is_prime(order - 1):
        return _conference(order - 1) + torch.eye(order, **_ON_HOST)  # Paley's first construction
    if order % 8 and _is_prime(order // 2 - 1):  # his second
        diagonal = torch.kron(torch.eye(order // 2, **_ON_HOST), torch.tensor([[1, -1], [-1, -1]], **_ON_HOST))
        return torch.kron(_conference(order // 2 - 1), _sylvester(2)) + diagonal
    return _williamson() if order == 4 * _WILLIAMSON_PRIME else None


def _sylvester(order: int) -> Tensor:
    matrix = torch.ones(1, 1, **_ON_HOST)
    while len(matrix) < order:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix


def _conference(prime: int) -> Tensor:
    """Orthogonal rows of order prime + 1, with zeros on the diagonal and ±1 elsewhere."""
    squares = {number * number % prime for number in range(1, prime)}
    character = [0] + [1 if number in squares else -1 for number in range(1, prime)]
    matrix = torch.ones(prime + 1, prime + 1, **_ON_HOST)
    matrix[0, 0], matrix[1:, 0], matrix[1:, 1:] = 0, character[-1], _circulant(character)
    return matrix


def _williamson() -> Tensor:
    prime = _WILLIAMSON_PRIME
    classes = {pow(_WILLIAMSON_ROOT, power, prime): power % _WILLIAMSON_CLASSES for power in range(prime - 1)}
    a, b, c, d = (
        _circulant([-1 if classes.get(number) in minuses else 1 for number in range(prime)])
        for minuses in _WILLIAMSON_MINUSES
    )
    return torch.cat([torch.cat(row, 1) for row in ((a, b, c, d), (-b, a, -d, c), (-c, d, a, -b), (-d, -c, b, a))])


def _circulant(first_row: list[int]) -> Tensor:
    row = torch.tensor(first_row, **_ON_HOST)
    return torch.stack([row.roll(shift) for shift in range(len(row))])


def _hartley(order: int) -> Tensor:
    numbers = torch.arange(order, **_ON_HOST)
    angles = numbers[:, None] * numbers % order * (2 * math.pi / order)
    return angles.cos() + angles.sin()


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))
