import pytest
from support.sweep_cases import check_sweep

from awq.ops.dispatch import slow_calls
from awq.quant.blocks import IQ4_LEVELS

LEVELS = pytest.mark.parametrize(("max_code", "table"), [(3, None), (15, None), (255, None), (15, IQ4_LEVELS)])


@LEVELS
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 128, 300), (3, 16, 256), (5, 67, 257), (2, 8, 70_000)])
def test_a_sweep_rounds_each_channel_in_turn(shape, max_code, table, device):
    before = slow_calls()
    check_sweep(shape, max_code, table, device)
    assert slow_calls() == before


@LEVELS
def test_the_reference_does_the_same(max_code, table, monkeypatch):
    monkeypatch.setattr("awq.ops.rounding.run_kernel", lambda reference, *arguments: reference(*arguments))
    check_sweep((2, 67, 33), max_code, table)
