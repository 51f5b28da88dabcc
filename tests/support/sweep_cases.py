"""The quantizer's sweep against rounding one channel at a time."""

import torch

from awq.ops.rounding import sweep


def one_by_one(base, aim, feedback, max_code, table):
    error, misses = base.clone(), aim.clone()
    for k in reversed(range(base.shape[1])):
        misses[:, k] += (feedback[:, k, k + 1 :, None] * error[:, k + 1 :]).sum(1)
        if table is None:
            level = misses[:, k].round().clamp(0, max_code)
        else:
            level = table[(misses[:, k, :, None] - table).abs().argmin(2)]
        error[:, k] -= level
        misses[:, k] -= level
    return error, misses


def check_sweep(shape, max_code, table, device="cpu"):
    """All values are multiples of a power of two, so that every sum is exact in any order. That includes ties."""
    problems, channels, _ = shape
    generator, table = torch.Generator().manual_seed(0), table and torch.tensor(table, dtype=torch.float32)
    low, high = (0, max_code) if table is None else (int(table[0]), int(table[-1]))
    base, aim = (torch.randint(8 * low - 16, 8 * high + 16, shape, generator=generator) / 8 for _ in range(2))
    feedback = torch.randint(-4, 5, (problems, channels + 3, channels), generator=generator)[:, 3:].mT / 64
    problem = [tensor.to(device, copy=True) for tensor in (base, aim, feedback)]
    found = sweep(*problem, max_code, None if table is None else table.to(device))
    torch.testing.assert_close(
        found, one_by_one(base, aim, feedback, max_code, table), rtol=0, atol=0, check_device=False
    )
    assert torch.equal(problem[0].cpu(), base) and torch.equal(problem[1].cpu(), aim)
