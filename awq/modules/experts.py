"""A layer's experts with 4-bit weights."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from awq.errors import InputError
from awq.formats import GEMM
from awq.formats.base import Format
from awq.formats.plain import QuantizedWeight
from awq.modules.activations import kernel_activation
from awq.modules.packed import Form, PackedModule, join_scales, split_scales
from awq.ops import moe
from awq.ops.moe.stack import Expert
from awq.quant.spec import Shape

NAMES = ("gate_proj", "up_proj", "down_proj")


class QuantExperts(PackedModule):
    """Experts that hold their weights once, in the layout of their device's kernels. `experts` is read one at a time.

    The state dict is in `format`, under `<index>.<name>`, with `names` for gate, up and down.
    """

    gate_up: Tensor  # the words of `stack`
    down: Tensor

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
        self._pack(weight for gate, up, down in experts for weight in (gate, up, down))

    @property
    def stack(self) -> moe.Stack:
        """The weights as `awq.ops.moe.experts` takes them."""
        return moe.Stack(self._packed("gate_up"), self._packed("down"))

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return moe.experts(hidden_states, top_k_index, top_k_weights, self.stack, self.activation)

    def unpack(self, index: int) -> Expert:
        """Exactly the gate, up and down that the module was given for one expert."""
        expert = moe.unpack(self.stack, index)
        if self.scale_rest is None:
            return expert
        rests = self.scale_rest[index].split([weight.scales.numel() for weight in expert])
        gate, up, down = map(join_scales, expert, rests)
        return gate, up, down

    def extra_repr(self) -> str:
        (spec, _), (_, (hidden, intermediate)) = self._forms.values()
        return (
            f"num_experts={self.num_experts}, hidden={hidden}, intermediate={intermediate}, "
            f"group_size={spec.group_size}, activation={self.activation}"
        )

    def _stored_layers(self) -> dict[str, Form]:
        (spec, both), down = self._forms.values()
        gate = spec, Shape(both.outputs // 2, both.inputs)
        forms = dict(zip(self.names, (gate, gate, down), strict=True))
        return {f"{index}.{name}.": form for index in range(self.num_experts) for name, form in forms.items()}

    def _weights(self) -> Iterator[QuantizedWeight]:
        return (weight for index in range(self.num_experts) for weight in self.unpack(index))

    def _pack(self, weights: Iterator[QuantizedWeight]) -> None:
        rests: list[Tensor] = []

        def rounded(weight: QuantizedWeight) -> QuantizedWeight:
            weight, rest = split_scales(weight)
            if rest is not None:
                rests.append(rest)
            return weight

        each = map(rounded, weights)
        stack = moe.pack(zip(each, each, each, strict=True), self.num_experts)
        rest = torch.cat(rests).view(self.num_experts, -1).to(stack.down.words.device) if rests else None
        self._hold(stack._asdict(), scale_rest=rest)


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
