"""The second half of a layer: one gated MLP, or a mixture of them. Both map [tokens, hidden] to the same."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from awq.modules.activations import kernel_activation
from awq.modules.experts import QuantExperts, experts_activation
from awq.modules.fused import FusedLinear
from awq.ops import moe
from awq.ops.activation import gated_activation
from awq.ops.shared_expert import add_shared_expert


class GatedMLP:
    def __init__(self, gate_up: FusedLinear, activation: nn.Module, down: FusedLinear) -> None:
        self._gate_up, self._activation, self._down = gate_up, activation, down
        self._kernel = kernel_activation(activation)

    def __call__(self, x: Tensor) -> Tensor:
        gate_up = self._gate_up(x)
        if self._kernel:
            return self._down(gated_activation(gate_up, self._kernel))
        gate, up = gate_up.chunk(2, dim=1)
        return self._down(self._activation.forward(gate) * up)


class Mixture:
    """Reads a sparse block of transformers. `make_mlp` reads its shared expert, if it has one."""

    def __init__(self, block: Any, make_mlp: Callable[[nn.Module], GatedMLP]) -> None:
        settings = block if isinstance(block.gate, nn.Linear) else block.gate  # transformers 4, or 5
        self._routing = block.gate.weight.detach(), settings.top_k, getattr(settings, "norm_topk_prob", True)
        experts = block.experts
        self._experts: tuple[Any, Any]
        if isinstance(experts, QuantExperts):
            self._experts = experts.stack, experts.activation
        else:
            self._experts = (experts.gate_up_proj.detach(), experts.down_proj.detach()), experts_activation(block)
        self._shared: tuple[Tensor, GatedMLP] | None = None
        if hasattr(block, "shared_expert"):
            self._shared = block.shared_expert_gate.weight.detach(), make_mlp(block.shared_expert)

    def __call__(self, x: Tensor) -> Tensor:
        routed = moe.experts(x, *moe.route(x, *self._routing), *self._experts)
        if self._shared is None:
            return routed
        gate, mlp = self._shared
        return add_shared_expert(x, gate, mlp(x), routed)
