import pytest
import torch

from awq.ops.dispatch import slow_calls
from awq.ops.rounding import sweep


def one_by_one(base, aim, feedback, zeros, max_code):
    error, misses = base.clone(), aim.clone()
    for k in reversed(range(base.shape[1])):
        misses[:, k] += (feedback[:, k, k + 1 :, None] * error[:, k + 1 :]).sum(1)
        level = misses[:, k].round().clamp(-zeros, max_code - zeros)
        error[:, k] -= level
        misses[:, k] -= level
    return error, misses


@pytest.mark.parametrize("max_code", [3, 15, 255])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 128, 300), (3, 16, 256), (5, 37, 257), (2, 8, 70_000)])
def test_a_sweep_rounds_each_channel_in_turn(shape, max_code, device):
    """All values are multiples of a power of two, so that every sum is exact in any order. That includes ties."""
    problems, channels, columns = shape
    generator = torch.Generator().manual_seed(0)
    base, aim = (torch.randint(-80, 80, shape, generator=generator) / 8 for _ in range(2))
    feedback = torch.randint(-4, 5, (problems, channels + 3, channels), generator=generator)[:, 3:] / 32
    zeros = torch.randint(max_code + 1, (problems, columns), generator=generator).float()
    problem = [tensor.to(device) for tensor in (base, aim, feedback.mT, zeros)]
    before = slow_calls()
    found = sweep(*problem, max_code)
    assert slow_calls() == before
    torch.testing.assert_close(
        found, one_by_one(base, aim, feedback.mT, zeros, max_code), rtol=0, atol=0, check_device=False
    )
    assert torch.equal(problem[0].cpu(), base) and torch.equal(problem[1].cpu(), aim)
