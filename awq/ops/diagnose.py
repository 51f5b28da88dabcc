"""Loads each backend, runs its kernels against the reference, and names the fix for what fails."""

import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from awq import _native
from awq.errors import AWQError, KernelError
from awq.formats.plain import ACTIVATION_BITS, FACTOR_DTYPE, QuantizedWeight
from awq.ops import cuda_support, integer, kronecker, moe, w4a16
from awq.ops.activation.reference import gated_activation
from awq.ops.attention.reference import AttentionParams, cached_attention
from awq.ops.dispatch import Function, kernel_of
from awq.ops.kv_cache import LayerCache
from awq.ops.moe.reference import quantized_experts
from awq.ops.norm.reference import rms_norm
from awq.ops.rotary.reference import rotate_and_cache
from awq.ops.w4a16 import cpu, cuda, reference
from awq.ops.w4a16.reference import TOLERANCE, relative_error

Report = dict[str, Any]

OUTPUTS, INPUTS, GROUP_SIZE, HEAD_SIZE = 96, 256, 64, 64
COLUMNS = 16  # and as many rows
TOKEN_COUNTS = (1, 40)  # few tokens and many have different kernels


def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return names[0] if names else platform.processor() or platform.machine()


def check_cpu() -> Report:
    report: Report = {"built": _native.is_built("cpu"), "loaded": False, "ok": False, "needed": True, "problem": None}
    try:
        native = _native.load("cpu")
        report.update(loaded=True, processor=cpu_name())
        report |= _run_kernels(torch.device("cpu"), cpu.DTYPES)
        report.update(ok=True, instruction_set=native.instruction_set(), threading=native.threading())
    except AWQError as error:
        report["problem"] = str(error)
    return report


def check_cuda() -> Report:
    """`needed` says whether this machine has a GPU that the kernels should run on."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    report: Report = {"built": _native.is_built("cuda"), "loaded": False, "ok": False, "needed": count > 0}
    try:
        native = _native.load("cuda")
    except KernelError as error:
        return report | {"problem": str(error)}
    driver = native.driver_version()
    devices = [_check_gpu(torch.device("cuda", index)) for index in range(count)]
    problems = [device["problem"] for device in devices if device["problem"]] if devices else [_why_no_gpu(driver)]
    return report | {
        "loaded": True,
        "ok": not problems,
        "problem": " ".join(problems) or None,
        "toolkit": cuda_support.version_text(native.TOOLKIT),
        "architectures": native.ARCHITECTURES.split(),
        "driver": cuda_support.version_text(driver) if driver else None,
        "devices": devices,
    }


def _why_no_gpu(driver: int) -> str:
    if not driver:
        return "There is no NVIDIA driver. If this machine has an NVIDIA GPU, install one."
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch to use the GPU."
    return (
        f"torch (CUDA {torch.version.cuda}) sees no GPU with this driver (CUDA {cuda_support.version_text(driver)}). "
        "Check nvidia-smi and CUDA_VISIBLE_DEVICES, and that the driver is new enough for torch."
    )


def _check_gpu(device: torch.device) -> Report:
    capability = "{}.{}".format(*torch.cuda.get_device_capability(device))
    report: Report = {"name": torch.cuda.get_device_name(device), "capability": capability, "problem": None}
    try:
        report["code"] = cuda_support.device_code(device)
        report |= _run_kernels(device, cuda_support.dtypes(device))
    except AWQError as error:
        report["problem"] = str(error)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        report["problem"] = f"torch can't use {device}: {cause}. Install a torch that supports this card."
    return report


def _run_kernels(device: torch.device, dtypes: Sequence[torch.dtype]) -> Report:
    """Checks each kernel through its backend, as an op would hide a failure behind its fallback."""
    for dtype in dtypes:
        for tokens in TOKEN_COUNTS:
            x = torch.randn(tokens, INPUTS, generator=torch.Generator().manual_seed(0)).to(device, dtype)
            results = _results(x)
            for name, (result, expected) in results.items():
                error = relative_error(result, expected.float())
                if not error <= (moe.reference.TOLERANCE if name == quantized_experts.__name__ else TOLERANCE)[dtype]:
                    raise KernelError(
                        f"{name} in {dtype} on {device} is off by {error:.1e}. Reinstall awq; if it stays, report it."
                    )
    return {"kernels": list(results), "dtypes": [str(dtype).removeprefix("torch.") for dtype in dtypes]}


def _results(x: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """Each kernel's result for [tokens, INPUTS], and its reference's."""
    weight = QuantizedWeight.random(OUTPUTS, INPUTS, GROUP_SIZE, x.device)
    backend = cuda if x.is_cuda else cpu
    matmul = backend.kernel(x.device, x.dtype, weight.spec, weight.shape)
    results = {"w4a16": (matmul(x, backend.pack(weight), None), reference.linear(x, weight))}

    positions = torch.arange(len(x), dtype=torch.int32, device=x.device)
    heads = x.unflatten(1, (-1, HEAD_SIZE))
    cache, table = heads[:, :1].contiguous(), heads[:, 1].float().contiguous()
    bounds = positions.new_tensor([0, len(x)])
    params = AttentionParams(bounds, bounds[:1], bounds[1:], len(x), causal=True, window=0, scale=0.1, softcap=0.0)
    gate, down = (QuantizedWeight.random(INPUTS, INPUTS, GROUP_SIZE, x.device, seed) for seed in range(2))
    stack = moe.pack([(gate, down, down), (down, gate, gate)], 2)
    choices = (positions[:, None] % 2, torch.ones(len(x), 1, device=x.device))
    calls: dict[Function, tuple[Any, ...]] = {
        rms_norm: (x, None, x[0].float(), 1e-5),
        gated_activation: (x, "silu"),
        rotate_and_cache: (
            x,
            positions,
            positions,
            table,
            LayerCache(cache.clone(), cache.clone()),
            False,
            None,
            None,
            0.0,
        ),
        cached_attention: (heads, LayerCache(cache, cache), params),
        quantized_experts: (x, *choices, stack, "silu"),
    }
    for function, arguments in calls.items():
        results[function.__name__] = kernel_of(function, x.is_cpu)(*arguments), function(*arguments)
    return results | _integer_results(torch.cat([x, -x]))


def _integer_results(x: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    """The matmul's reference takes the kernel's own codes, as a value near a tie may be rounded either way."""
    weight, factor = QuantizedWeight.random(OUTPUTS, INPUTS, INPUTS, x.device), x[0].view(-1, COLUMNS).to(FACTOR_DTYPE)
    factors = kronecker.pack(factor / COLUMNS, factor.T)
    transform, quantize, matmul = (
        kernel_of(function, x.is_cpu)
        for function in (kronecker.reference.transform, kronecker.reference.quantize, integer.reference.linear)
    )
    expected = kronecker.reference.transform(x.float(), factors, COLUMNS, 1.0)
    results = {"kronecker": (transform(x, factors, COLUMNS, 1.0), expected)}
    for bits in ACTIVATION_BITS:
        expected = integer.reference.multiply(quantize(x, factors, COLUMNS, 1.0, bits), weight)
        results[f"w4a{bits}"] = matmul(x, w4a16.pack(weight), None, factors, COLUMNS, 1.0, bits), expected
    return results
