"""Which of torch's and transformers' activation modules the kernels compute."""

from typing import Any, cast

from awq.hf.looped_experts import Gate
from awq.ops.moe.activation import CLAMPED, CLAMPED_LIMIT, CLAMPED_SLOPE, UNGATED

_KINDS = {  # by class name
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
    "PytorchGELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def kernel_activation(module: object) -> str | None:
    """The ops' name for the module's function, or None if no kernel computes it."""
    return _KINDS.get(_stock_name(type(module)))


def gate_activation(gate: Gate, is_gated: bool) -> str | None:
    """The same for all that lies between the matmuls of a quantized expert, which may have no layer for a gate."""
    if gate.is_activation and is_gated:
        return kernel_activation(gate.function)
    if gate.is_activation:
        return UNGATED if _stock_name(type(gate.function)) == "ReLUSquaredActivation" else None
    if _stock_name(gate.function) != "GptOssExperts._apply_gate":
        return None
    experts = cast(Any, gate.function).__self__
    return CLAMPED if (experts.alpha, experts.limit) == (CLAMPED_SLOPE, CLAMPED_LIMIT) else None


def _stock_name(definition: Any) -> str:
    """The name of a class or a method of torch or transformers, and nothing for any other."""
    return definition.__qualname__ if definition.__module__.startswith(("torch.", "transformers.")) else ""
