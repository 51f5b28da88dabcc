"""A layer's experts with 4-bit weights, and how they take the place of transformers' own."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from awq.errors import AWQError, InputError
from awq.formats import GEMM
from awq.formats.base import Format
from awq.formats.plain import QuantizedWeight
from awq.modules.activations import kernel_activation
from awq.ops import moe, w4a16
from awq.ops.moe.stack import Expert
from awq.quant.spec import Shape, WeightSpec

NAMES = ("gate_proj", "up_proj", "down_proj")


class QuantExperts(nn.Module):
    """Holds its weights once, in the layout of its device's kernels. `experts` is read one at a time.

    Its state dict is in `format`, under `<index>.<name>`, with `names` for gate, up and down.
    """

    gate_up: Tensor
    down: Tensor
    scale_rest: Tensor | None  # int8 [experts, scales]: what packing rounds off fp32 scales, as in QuantLinear

    def __init__(
        self,
        experts: Iterable[Expert],
        count: int,
        activation: str = "silu",
        names: Sequence[str] = NAMES,
        format: Format = GEMM,
    ) -> None:
        super().__init__()
        self.num_experts, self.activation, self.names, self.format = count, activation, tuple(names), format
        self._pack(experts)

    @property
    def stack(self) -> moe.Stack:
        """For `awq.ops.moe.experts`."""
        buffers: dict[str, Any] = self._buffers  # faster than Module.__getattr__
        if buffers["down"].is_cpu is not self._has_cpu_layout:  # accelerate moves buffers one by one, past `_apply`
            self._pack(self._unpacked(self.down.device))
        return moe.Stack(buffers["gate_up"], buffers["down"], *self._form)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return moe.experts(hidden_states, top_k_index, top_k_weights, self.stack, self.activation)

    def unpack(self, index: int) -> Expert:
        """Exactly the gate, up and down that the module was given for one expert."""
        return self._unpack(index, self.down.device)

    def extra_repr(self) -> str:
        hidden, intermediate, group_size, *_ = self._form
        return (
            f"num_experts={self.num_experts}, hidden={hidden}, intermediate={intermediate}, "
            f"group_size={group_size}, activation={self.activation}"
        )

    def _pack(self, experts: Iterable[Expert]) -> None:
        """The module changes only at the end, and so stays whole if memory runs out."""
        rests: list[Tensor] = []
        symmetries: set[bool] = set()

        def rounded(weight: QuantizedWeight) -> QuantizedWeight:
            symmetries.add(weight.symmetric)
            if weight.scales.dtype != torch.float32:
                return weight
            scales = w4a16.round_scales(weight.scales)
            rests.append((weight.scales.view(torch.int32) - scales.view(torch.int32)).to(torch.int8).flatten())
            return dataclasses.replace(weight, scales=scales)

        stack = moe.pack(((rounded(gate), rounded(up), rounded(down)) for gate, up, down in experts), self.num_experts)
        rest = torch.cat(rests).view(self.num_experts, -1).to(stack.down.device) if rests else None
        for name, tensor in {"gate_up": stack.gate_up, "down": stack.down, "scale_rest": rest}.items():
            self.register_buffer(name, tensor, persistent=tensor is None)  # else accelerate tries to move a None
        self._form, self._has_cpu_layout, self._symmetric = stack[2:], stack.down.is_cpu, all(symmetries)

    def _unpack(self, index: int, device: torch.device) -> Expert:
        pairs, last = self.gate_up[index, None], self.down[index, None]
        if self.down.is_cpu is not self._has_cpu_layout:  # a layout is read on its own kind of device
            pairs, last = (row.to("cpu" if self._has_cpu_layout else "cuda") for row in (pairs, last))
        unpacked = moe.unpack(moe.Stack(pairs, last, *self._form), 0)
        gate, up, down = expert = [
            dataclasses.replace(weight.to(device), symmetric=self._symmetric) for weight in unpacked
        ]
        if self.scale_rest is not None:
            rests = self.scale_rest[index].to(device).split([weight.scales.numel() for weight in expert])
            for weight, rest in zip(expert, rests, strict=True):
                weight.scales.view(torch.int32).add_(rest.view_as(weight.scales))
        return gate, up, down

    def _unpacked(self, device: torch.device) -> Iterator[Expert]:
        return (self._unpack(index, device) for index in range(self.num_experts))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantExperts":
        """Behind `.to()`, `.cuda()` and the like: another kind of device has another layout."""
        device = fn(self.down.new_empty(0)).device
        if (device.type == "cpu") is not self._has_cpu_layout:
            self._pack(self._unpacked(device))
        super()._apply(fn, recurse)
        w4a16.cuda.settle(self.down)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        for index, expert in enumerate(self._unpacked(self.down.device)):
            for name, weight in zip(self.names, expert, strict=True):
                parts = self.format.pack(weight)
                destination.update({f"{prefix}{index}.{name}.{part}": tensor for part, tensor in parts.items()})

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        format = self.format
        hidden, intermediate, first_group, last_group, _ = self._form
        first, last = (WeightSpec(size, symmetric=self._symmetric) for size in (first_group, last_group))
        shapes = [(first, Shape(intermediate, hidden))] * 2 + [(last, Shape(hidden, intermediate))]
        layers = {
            f"{prefix}{index}.{name}.": shape
            for index in range(self.num_experts)
            for name, shape in zip(self.names, shapes, strict=True)
        }
        parts = {layer + name: part for layer, shape in layers.items() for name, part in format.layout(*shape).items()}
        unexpected_keys.extend(key for key in state_dict if key.startswith(prefix) and key not in parts)
        if missing := [key for key, part in parts.items() if part.required and key not in state_dict]:
            missing_keys.extend(missing)
            return

        def read(layer: str) -> QuantizedWeight:
            keys = {name: layer + name for name in format.layout(*layers[layer]) if layer + name in state_dict}
            tensors = {name: state_dict[key].to(self.down.device) for name, key in keys.items()}
            return format.unpack(tensors, *layers[layer])

        weights = map(read, layers)
        try:
            self._pack(zip(weights, weights, weights, strict=True))
        except AWQError as error:
            error_msgs.append(f"{prefix.rstrip('.')}: {error}")


def can_replace_experts(block: nn.Module) -> bool:
    """Whether `QuantExperts` computes what `block.experts` does: gated MLPs with no biases, and a known activation."""
    return experts_activation(block) is not None


def replace_experts(
    block: Any, experts: Iterable[Expert], names: Sequence[str] = NAMES, format: Format = GEMM
) -> QuantExperts:
    """Gives a block of transformers, such as `MixtralSparseMoeBlock`, these weights in place of its `experts`."""
    if (activation := experts_activation(block)) is None:
        raise InputError(f"awq has no grouped kernel for the experts of a {type(block).__name__}.")
    is_list = isinstance(block.experts, nn.ModuleList)
    count = len(block.experts if is_list else block.experts.down_proj)
    block.experts = QuantExperts(experts, count, activation, names, format).train(block.training)
    if is_list:
        stock: type = type(block)
        block.__class__ = _without_loop(stock)
    return block.experts


def experts_activation(block: Any) -> str | None:
    """The ops' name for the activation of a block's unquantized experts, or None if the op can't run them."""
    experts: Any = getattr(block, "experts", None)
    if isinstance(experts, nn.ModuleList):
        is_known = type(block).__name__ in _LOOPING_BLOCKS and type(block).__module__.startswith("transformers.")
        return kernel_activation(experts[0].act_fn) if is_known and len(experts) else None
    if experts is None or {name for name, _ in experts.named_parameters()} != {"gate_up_proj", "down_proj"}:
        return None
    # transformers marks the experts that all its own grouped matmuls can run, and how they differ from Mixtral's.
    is_plain = getattr(getattr(experts, "_apply_gate", None), "__name__", None) == "_default_apply_gate"
    if not is_plain or getattr(experts, "is_transposed", False) or not getattr(experts, "is_concatenated", True):
        return None
    return kernel_activation(getattr(experts, "act_fn", None))


class GroupedBlock(nn.Module):
    """Goes before the class of a transformers 4 block, whose own code loops over a list of experts."""

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return _new_block, (type(self).__bases__[-1],), self.__getstate__()


class _SoftmaxBlock(GroupedBlock):
    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.flatten(0, -2)
        if self.training and (jitter := getattr(self, "jitter_noise", 0)):
            x = x * torch.empty_like(x).uniform_(1 - jitter, 1 + jitter)
        logits = self.gate(x)
        weights, indices = logits.float().softmax(dim=1).topk(self.top_k)
        if getattr(self, "norm_topk_prob", True):
            weights = weights / weights.sum(dim=1, keepdim=True)
        y = self.experts(x, indices, weights)
        if hasattr(self, "shared_expert"):
            y = y + self.shared_expert_gate(x).sigmoid() * self.shared_expert(x)
        return y.view_as(hidden_states), logits


class _DeepseekBlock(GroupedBlock):
    def moe(self: Any, hidden_states: Tensor, topk_indices: Tensor, topk_weights: Tensor) -> Tensor:
        return self.experts(hidden_states, topk_indices, topk_weights)


_LOOPING_BLOCKS: dict[str, type[GroupedBlock]] = {
    **{f"{family}SparseMoeBlock": _SoftmaxBlock for family in ("Mixtral", "Qwen2Moe", "Qwen3Moe", "Olmoe")},
    "DeepseekV3MoE": _DeepseekBlock,
}


@functools.cache
def _without_loop(stock: type) -> type:
    """A subclass, since transformers finds the blocks whose router logits it records by their class."""
    return type(stock.__name__, (_LOOPING_BLOCKS[stock.__name__], stock), {"__module__": __name__})


def _new_block(stock: type) -> object:
    return object.__new__(_without_loop(stock))
