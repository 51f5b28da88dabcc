"""How Qwen2-MoE adds the expert that every token goes through to those that the router chose."""

from torch import Tensor

from awq.ops.dispatch import check_floats, check_tensor, register, run_kernel
from awq.ops.shared_expert import reference


def add_shared_expert(x: Tensor, gate: Tensor, shared: Tensor, routed: Tensor) -> Tensor:
    """`routed + sigmoid(x @ gate.T) * shared`, where `gate` is [1, features] and the others are [tokens, features]."""
    return _add_shared_expert(x, gate, shared, routed)


def _run(x: Tensor, gate: Tensor, shared: Tensor, routed: Tensor) -> Tensor:
    check_floats("x", x, "tokens, features")
    check_tensor("gate", gate, (1, x.shape[1]), x.dtype, x.device)
    for name, outputs in (("shared", shared), ("routed", routed)):
        check_tensor(name, outputs, x.shape, x.dtype, x.device)
    if len(x) == 0:
        return _fake(x)
    return run_kernel(reference.add_shared_expert, *(tensor.contiguous() for tensor in (x, gate, shared, routed)))


def _fake(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


_add_shared_expert = register(
    "add_shared_expert", "(Tensor x, Tensor gate, Tensor shared, Tensor routed) -> Tensor", _run, _fake
)
