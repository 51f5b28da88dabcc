import ctypes.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.cpu_checks import CHECKS, INSTRUCTION_SETS, TOKENS, assert_matches, assert_same, kernel_for, matmul
from support.matmuls import normal

from awq import _native
from awq.errors import KernelError
from awq.formats.plain import QuantizedWeight
from awq.ops.cpu_structs import CpuMatmul
from awq.ops.cpu_support import launcher
from awq.ops.w4a16 import PackedWeight, cpu
from awq.quant.choices import BITS
from awq.quant.spec import Shape, WeightSpec

native = _native.load("cpu")

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def run_python(code, **environment):
    """The lines that a fresh interpreter prints."""
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


# The extension on its own, without awq or torch.
LOAD_ALONE = f"""
from importlib import util
native = util.module_from_spec(util.spec_from_file_location("_cpu", {native.__file__!r}))
"""


@pytest.mark.parametrize("check", CHECKS)
def test_kernel(instruction_set, check):
    check()


@pytest.mark.parametrize("dtype", cpu.DTYPES)
def test_tensors_need_no_alignment(instruction_set, dtype):
    weight = QuantizedWeight.random(40, 96, 32)

    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view_as(tensor)

    for tokens in TOKENS:
        arguments = normal(tokens, 96, dtype=dtype), cpu.pack(weight), normal(40, dtype=dtype)
        kernel = kernel_for(weight, dtype)
        assert_same(kernel(*map(shifted, arguments)), kernel(*arguments))


def test_a_layer_of_real_size(instruction_set):
    weight = QuantizedWeight.random(1024, 14336, 128)
    gated = torch.nn.functional.silu(normal(13, 14336)) * normal(13, 14336, seed=1)
    for x in (gated[:1], gated[:1].bfloat16(), gated):
        assert_matches(x, weight, threads=2)


def test_python_threads_may_call_at_once():
    weight = QuantizedWeight.random(256, 512, 64)
    kernel, packed = kernel_for(weight, torch.float32), cpu.pack(weight)
    inputs = [normal(tokens, 512, seed=seed) for seed in range(8) for tokens in TOKENS]
    with ThreadPoolExecutor(3) as pool:
        outputs = list(pool.map(lambda x: kernel(x, packed, None), inputs))
    for x, y in zip(inputs, outputs, strict=True):
        assert_same(y, matmul(x, weight))


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    outputs=st.integers(1, 70),
    groups=st.one_of(
        st.tuples(st.integers(1, 4), st.sampled_from([32, 64, 96, 128, 256])),
        st.tuples(st.just(1), st.integers(1, 200)),
    ),
    dtype=st.sampled_from([torch.float16, torch.bfloat16]),
    transposed=st.booleans(),
    bits=st.sampled_from(BITS),
)
def test_unpack_undoes_pack(outputs, groups, dtype, transposed, bits):
    shape = (outputs, groups[0] * groups[1], groups[1])
    plain = QuantizedWeight.random(*shape, bits=bits)
    parts = plain.q, plain.zeros, normal(*plain.scales.shape, dtype=dtype)
    weight = QuantizedWeight(*(part.T.contiguous().T if transposed else part for part in parts), bits=bits)

    packed = cpu.pack(weight)
    restored = cpu.unpack(PackedWeight(packed, weight.spec, weight.shape))

    assert (packed.dtype, packed.shape) == (torch.int32, (cpu.packed_size(weight.spec, weight.shape),))
    assert_same((restored.q, restored.zeros, restored.scales), (weight.q, weight.zeros, weight.scales.float()))


def test_a_weight_of_several_slabs_packs_into_its_share_of_bits():
    weight = QuantizedWeight.random(1000, 4096, 128)
    assert_same(cpu.unpack(PackedWeight(cpu.pack(weight), weight.spec, weight.shape)).q, weight.q)
    assert cpu.packed_size(WeightSpec(128), Shape(4096, 4096)) * 32 / 4096**2 == 4.25


def test_another_dtype_is_refused():
    with pytest.raises(KernelError, match=r"not torch\.float64"):
        kernel_for(QuantizedWeight.random(16, 32, 32), torch.float64)


@pytest.mark.parametrize(
    "change",
    [{"tokens": 0}, {"inputs": -64}, {"group_size": 0}, {"group_size": 16}, {"dtype": 3}, {"bits": 7}],
    ids=str,
)
def test_the_extension_refuses_bad_arguments(change):
    launch, words = launcher(CpuMatmul), cpu.pack(QuantizedWeight.random(16, 64, 32))
    fields = {"x": torch.ones(64), "weight": words, "bias": None, "y": torch.empty(16)}
    fields |= {"tokens": 1, "outputs": 16, "inputs": 64, "bits": 4, "group_size": 32, "dtype": 0, "rounds_inputs": 0}
    launch(**fields)
    with pytest.raises(ValueError, match="doesn't take"):
        launch(**fields | change)
    with pytest.raises(ValueError, match="null address"):
        launch(**fields | {"y": None})


def test_the_extension_refuses_what_is_no_launch():
    for launches, threads in [(b"", 0), (bytes(3), 1), (bytes(16), 1), (b"\xff" * 800, 1)]:
        with pytest.raises(ValueError, match="doesn't take"):
            native.run(launches, threads)
    with pytest.raises(TypeError):
        native.run("text", 1)


def test_running_out_of_memory_is_an_error(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2**31 - 1)
    x = torch.ones(1)  # never read: the working memory, over a petabyte, is asked for first
    with pytest.raises(MemoryError, match="working memory"):
        launcher(CpuMatmul)(
            x=x,
            weight=x,
            bias=None,
            y=x,
            tokens=192,
            outputs=2**40,
            inputs=32,
            bits=4,
            group_size=32,
            dtype=0,
            rounds_inputs=0,
        )


def test_the_instruction_sets_are_known_and_in_order():
    available = native.instruction_sets()
    assert available == INSTRUCTION_SETS[: len(available)]
    for name in ("sse9", "", *INSTRUCTION_SETS[len(available) :]):
        with pytest.raises(ValueError, match="instruction_sets"):
            native.use_instruction_set(name)


@pytest.mark.parametrize(
    ("cap", "rank"), [(" ", -1), (" Portable ", 0), (INSTRUCTION_SETS[-1].upper().replace("-", "_"), -1)]
)
def test_the_environment_caps_the_instruction_set(cap, rank):
    printed = run_python(LOAD_ALONE + "print(native.instruction_set())", AWQ_CPU_ISA=cap)
    assert printed == [native.instruction_sets()[rank]]


def test_an_unknown_cap_is_an_error_and_not_a_slow_path():
    code = """
import torch
from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16
try:
    w4a16.linear(torch.ones(1, 32), w4a16.pack(QuantizedWeight.random(16, 32, 32)))
except InputError as error:
    print(error)
"""
    (message,) = run_python(code, AWQ_CPU_ISA="avx3")
    assert message.startswith(f"AWQ_CPU_ISA is 'avx3', which is not one of {', '.join(INSTRUCTION_SETS)}.")


@pytest.mark.skipif(not torch.backends.openmp.is_available(), reason="this torch has no OpenMP")
def test_torchs_openmp_runtime_is_found():
    assert native.is_threaded()
    assert "OpenMP runtime (lib" in native.threading()


@on_linux
@pytest.mark.parametrize("preload", [None, "omp"], ids=["torch's own", "LLVM's, preloaded"])
def test_the_kernel_and_torch_share_one_pool(preload):
    library = preload and ctypes.util.find_library(preload)
    if preload and not library:
        pytest.skip("needs LLVM's OpenMP runtime (Debian: libomp5)")
    code = """
import os, torch
from awq import _cpu
from awq.formats.plain import QuantizedWeight
from awq.ops import w4a16

torch.set_num_threads(1)
packed, x = w4a16.pack(QuantizedWeight.random(512, 512, 128)), torch.randn(1, 512)
alone = w4a16.linear(x, packed)
torch.set_num_threads(3)
at_start = set(os.listdir("/proc/self/task"))
threaded = w4a16.linear(x, packed)
after_kernel = set(os.listdir("/proc/self/task"))
torch.ones(1 << 20).add_(1)
print(len(after_kernel - at_start), set(os.listdir("/proc/self/task")) == after_kernel, torch.equal(threaded, alone))
print(_cpu.threading())
"""
    environment = {"MKL_DYNAMIC": "false"} | ({"LD_PRELOAD": library} if library else {})
    outcome, runtime = run_python(code, **environment)
    assert outcome == "2 True True"
    assert not library or library in runtime


def test_without_openmp_one_thread_does_the_work_and_says_so_once():
    code = f"""{LOAD_ALONE}
threading = native.threading()  # before torch has brought a runtime in

import logging, sys, torch
from awq.formats.plain import QuantizedWeight
from awq.ops import cpu_support, w4a16

native.is_threaded, native.threading = lambda: False, lambda: threading
cpu_support._native.load = lambda backend: native
logging.basicConfig(stream=sys.stdout, format="%(message)s")
torch.set_num_threads(2)
for outputs in (512, 528):
    weight, x = QuantizedWeight.random(outputs, 512, 128), torch.randn(1, 512)
    y = w4a16.linear(x, w4a16.pack(weight))
    torch.testing.assert_close(y, w4a16.reference.linear(x, weight))
"""
    (warning,) = run_python(code)
    assert "run on one thread, as torch has loaded no" in warning
