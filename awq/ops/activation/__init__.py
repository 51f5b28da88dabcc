"""The activation of a gated MLP, computed in fp32."""

from torch import Tensor

from awq.errors import InputError
from awq.ops.activation import reference
from awq.ops.dispatch import check_floats, register, run_kernel


def gated_activation(gate_up: Tensor, kind: str) -> Tensor:
    """`activation(gate) * up`, from [tokens, gate then up] to [tokens, features]."""
    return _gated_activation(gate_up, kind)


def _run(gate_up: Tensor, kind: str) -> Tensor:
    check_floats("gate_up", gate_up, "tokens, 2 * features")
    if gate_up.shape[1] % 2 or kind not in reference.KINDS:
        found = f"{gate_up.shape[1]} and {kind!r}"
        raise InputError(f"A gated activation takes an even width and one of {reference.KINDS}, not {found}.")
    if len(gate_up) == 0:
        return _fake(gate_up, kind)
    return run_kernel(reference.gated_activation, gate_up.contiguous(), kind)


def _fake(gate_up: Tensor, kind: str) -> Tensor:
    return gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)


_gated_activation = register("gated_activation", "(Tensor gate_up, str kind) -> Tensor", _run, _fake)
