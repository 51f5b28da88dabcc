import pytest
import torch
from support.cpu_checks import INSTRUCTION_SETS, poisoned_outputs
from support.every_plan import gpu_dtypes

from awq import _native
from awq.ops import dispatch


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request):
    native = _native.load("cpu")
    if request.param not in native.instruction_sets():
        pytest.skip(f"this CPU lacks {request.param}")
    before = native.instruction_set()
    native.use_instruction_set(request.param)
    assert native.instruction_set() == request.param
    with poisoned_outputs():
        yield
    native.use_instruction_set(before)


@pytest.fixture(params=[torch.float16, torch.bfloat16], ids=["fp16", "bf16"])
def dtype(request, device, caplog):
    if device == "cuda" and request.param not in gpu_dtypes():
        pytest.skip("Turing has no bf16")
    dispatch.warn_once.cache_clear()
    yield request.param
    assert not caplog.get_records("call"), "nothing took a slow path"
