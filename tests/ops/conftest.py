import pytest
from support.cpu_checks import INSTRUCTION_SETS, poisoned_outputs

from awq import _native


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
