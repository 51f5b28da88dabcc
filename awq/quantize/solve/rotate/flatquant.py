"""Learning a stage's scales, Kronecker factors and clip by gradient descent, as FlatQuant does."""

from collections.abc import Iterator

import torch
from torch import Tensor

from awq.formats.plain import FACTOR_DTYPE
from awq.quantize.solve.rotate.error_model import SMALLEST, Candidate, log_error
from awq.quantize.solve.rotate.hadamard import TransformProblem, evenly_spaced
from awq.quantize.solve.scales import MAX_ROWS

STEPS, WARM_STEPS = 160, 5
DRAWN = 128  # tokens, and rows of the weight, in each step
FACTOR_RATE, SCALE_RATE = 0.1, 0.03  # of Adam; they fall to zero. The clip moves as a scale does
TOKENS_PER_HELD_OUT = 8
MAX_CONDITION = 8.0  # of a factor. A kernel may round to 16 bits between the two, and the inverse magnifies that


def learn(problem: TransformProblem, start: Candidate) -> Candidate:
    """`start` itself, unless what is learned, as it would be stored, is better on tokens that were held out."""
    is_held_out = torch.arange(len(problem.tokens), device=problem.tokens.device) % TOKENS_PER_HELD_OUT == 0
    if is_held_out.all():
        return start
    with torch.enable_grad():
        found = _descend(problem, problem.tokens[~is_held_out], start)
    if not all(part.isfinite().all() for part in found):
        return start
    found = Candidate(problem.bounded(found.scales), _storable(found.left), _storable(found.right), found.clip)
    unseen = problem.tokens[is_held_out], evenly_spaced(problem.weight, MAX_ROWS)
    return found if log_error(found, *unseen, problem.spec) < log_error(start, *unseen, problem.spec) else start


def _descend(problem: TransformProblem, tokens: Tensor, start: Candidate) -> Candidate:
    moves = Candidate(*(torch.zeros_like(part, requires_grad=True) for part in start))

    def current() -> Candidate:
        scales = start.scales if problem.channels is None else start.scales * moves.scales[problem.channels].exp()
        left = start.left + moves.left @ start.left * len(start.left) ** -0.5
        right = start.right + moves.right @ start.right * len(start.right) ** -0.5
        return Candidate(scales, left, right, (start.clip * moves.clip.exp()).clamp(max=1))

    groups = [{"params": [moves.left, moves.right]}, {"params": [moves.scales, moves.clip]}]
    optimizer, generator = torch.optim.Adam(groups, betas=(0.9, 0.99)), torch.Generator().manual_seed(0)
    for step, drawn in enumerate(zip(_draws(tokens, generator), _draws(problem.weight, generator), strict=True)):
        for group, rate in zip(optimizer.param_groups, (FACTOR_RATE, SCALE_RATE), strict=True):
            group["lr"] = rate * min(1, (step + 1) / WARM_STEPS) * (1 - step / STEPS)
        optimizer.zero_grad()
        log_error(current(), *drawn, problem.spec).backward()
        optimizer.step()
    return Candidate(*(part.detach() for part in current()))


def _draws(matrix: Tensor, generator: torch.Generator) -> Iterator[Tensor]:
    """Rows for each step, drawn by their energy and scaled to one size. The error is the same on average."""
    sizes = matrix.norm(dim=1) + SMALLEST
    chosen = torch.multinomial(sizes.cpu().double().square(), STEPS * DRAWN, replacement=True, generator=generator)
    for rows in chosen.to(matrix.device).split(DRAWN):
        yield matrix[rows] / sizes[rows, None]


def _storable(factor: Tensor) -> Tensor:
    """The factor with singular values around 1, so that a transformed token is about as large as the token."""
    outer, values, inner = torch.linalg.svd(factor)
    values = (values / values.log().mean().exp()).clamp(MAX_CONDITION**-0.5, MAX_CONDITION**0.5)
    return (outer * values @ inner).to(FACTOR_DTYPE).float()
