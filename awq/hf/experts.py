"""Routed experts, whether transformers keeps them as a list of modules or fused in 3-D parameters."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from awq.hf.activations import kernel_activation
from awq.hf.grouped_blocks import is_known_block, without_loop
from awq.hf.looped_experts import Gate, ParkedExpert, ParkedExperts
from awq.hf.normed_experts import NORM, finish, norm_of
from awq.hf.stacking import FUSED_DOWN, FUSED_GATE_UP, Stacking, stacking_of
from awq.hf.tree import working_copy
from awq.modules.experts import NAMES

# The names of gate, up and down in a list of experts. The second is Mixtral's in transformers 4.
SPELLINGS = (NAMES, ("w1", "w3", "w2"))


@dataclass(frozen=True)
class ExpertGroup:
    """Experts that each compute `down(Gate(gate(x), up(x)))`, or the same without a gate. Names are within a block."""

    module: str  # if fused, it is called with tokens [T, H], expert indices [T, k] and weights [T, k]
    count: int
    spelling: tuple[str, ...]  # of an expert's layers, down last
    stacking: Stacking | None  # None: it is a list

    @property
    def entry(self) -> str:
        """The module that is given all the tokens. For a list, that is the one that routes them and loops over it."""
        return self.module if self.stacking else self.module.rpartition(".")[0]

    def names(self, index: int) -> list[str]:
        return [f"{self.module}.{index}.{name}" for name in self.spelling]

    def layers(self) -> list[str]:
        return [name for index in range(self.count) for name in self.names(index)]

    def weights(self, block: nn.Module, index: int) -> list[Tensor]:
        """Views [N, K] of the block's own tensors."""
        if self.stacking is None:
            return [block.get_parameter(f"{name}.weight").detach() for name in self.names(index)]
        tensors = self.stacking.tensors(block.get_submodule(self.module))
        return [tensors[f"{name}.weight"][index] for name in self.spelling]

    def biases(self, block: nn.Module, index: int) -> list[Tensor | None]:
        tensors = self.stacking.tensors(block.get_submodule(self.module)) if self.stacking else {}
        return [tensors[key][index] if (key := f"{name}.bias") in tensors else None for name in self.spelling]

    def gate(self, block: nn.Module) -> Gate:
        experts: Any = block.get_submodule(self.module)
        return _gate_of(experts, self.stacking) if self.stacking else Gate(experts[0].act_fn)

    def norm(self, block: nn.Module) -> nn.Module | None:
        """What follows each expert's down, in a few families."""
        return norm_of(block.get_submodule(self.module))

    def is_linear_in_up(self, block: nn.Module) -> bool:
        """Whether scaling a row of up's weight scales that input of down, and does nothing else."""
        return self.spelling in SPELLINGS and self.gate(block).is_activation and self.biases(block, 0)[1] is None


def find_experts(block: nn.Module) -> list[ExpertGroup]:
    """The groups of experts that awq can quantize. Works on a skeleton too."""
    groups = []
    for name, module in block.named_modules():
        parent, _, last = name.rpartition(".")
        if last != "experts":
            continue
        if isinstance(module, nn.ModuleList):
            fitting = [names for names in SPELLINGS if module and all(_is_gated(expert, names) for expert in module)]
            groups += [ExpertGroup(name, len(module), names, None) for names in fitting if parent]
        elif group := fused_group(block.get_submodule(parent), name):
            groups.append(group)
    return groups


def fused_group(block: Any, name: str = "experts") -> ExpertGroup | None:
    """The group of `block.experts`, if those are fused, have nothing but their layers, and are called as is known."""
    experts = block.experts
    # transformers gives this method to the experts that its own grouped matmuls can run.
    if (stacking := stacking_of(experts)) is None or not (hasattr(experts, "_apply_gate") or is_known_block(block)):
        return None
    own = {key for key, _ in experts.named_parameters() if not key.startswith(f"{NORM}.")}
    is_normed = getattr(experts, "has_post_expert_norm", False)
    is_plain = own == stacking.holders.keys() and is_normed == (norm_of(experts) is not None)
    return ExpertGroup(name, stacking.count, stacking.layers, stacking) if is_plain else None


def parked_copy(block: nn.Module, groups: Iterable[ExpertGroup], device: torch.device) -> nn.Module:
    """The block in fp32 on `device`. These experts' weights stay where they are, and are converted one at a time."""
    groups, stand_ins = list(groups), {}
    for group in groups:
        gate, norm = group.gate(block), group.norm(block)
        experts = (
            ParkedExpert(group.weights(block, n), group.biases(block, n), gate, partial(finish, norm, n))
            for n in range(group.count)
        )
        stand_ins[group.module] = ParkedExperts(experts)
    copy = working_copy(block, device, torch.float32, stand_ins)
    for group in groups:
        if group.stacking:
            call_experts_once(copy.get_submodule(group.module.rpartition(".")[0]))
    return copy


def call_experts_once(block: nn.Module) -> None:
    """Have a block call its `experts` as most fused ones are called, if it doesn't."""
    if is_known_block(block):
        stock: type = type(block)
        block.__class__ = without_loop(stock)


def count_experts(experts: Any) -> int:
    """The number of unquantized experts in a list or a fused module."""
    return stacking.count if (stacking := stacking_of(experts)) else len(experts)


def fused_weights(experts: nn.Module) -> tuple[Tensor, Tensor]:
    """The gate and up, and the down, of a fused module in the usual layout, without their gradients."""
    return getattr(experts, FUSED_GATE_UP).detach(), getattr(experts, FUSED_DOWN).detach()


def witness_layer(module: str) -> str:
    """The name of one of a fused module's layers. A checkpoint that has it quantized has them all so."""
    return f"{module}.0.{NAMES[-1]}"


def can_replace_experts(block: nn.Module) -> bool:
    """Whether the op runs `block.experts` even unquantized: gated MLPs with no biases, and a known activation."""
    return experts_activation(block) is not None


def experts_activation(block: Any) -> str | None:
    """The ops' name for the activation of a block's unquantized experts, or None if the op can't run them."""
    experts: Any = getattr(block, "experts", None)
    if isinstance(experts, nn.ModuleList):
        return kernel_activation(experts[0].act_fn) if is_known_block(block) and len(experts) else None
    if experts is None or (group := fused_group(block)) is None or not group.is_linear_in_up(block):
        return None
    return None if group.norm(block) else kernel_activation(group.gate(block).function)


def is_router(block: nn.Module, name: str) -> bool:
    """Whether a module chooses experts, or is part of one that does."""
    parts = name.split(".")
    return any(
        part == "router" or (part == "gate" and hasattr(block.get_submodule(".".join(parts[:depth])), "experts"))
        for depth, part in enumerate(parts)
    )


def _is_gated(expert: nn.Module, spelling: tuple[str, ...]) -> bool:
    parameters = {name for name, _ in expert.named_parameters()}
    return parameters == {f"{name}.weight" for name in spelling} and hasattr(expert, "act_fn")


def _gate_of(experts: Any, stacking: Stacking) -> Gate:
    own = getattr(experts, "_apply_gate", None)
    if own is not None and own.__name__ != "_default_apply_gate" and stacking.layers == NAMES:
        return Gate(own, is_activation=False, is_interleaved=stacking.is_interleaved)
    return Gate(experts.act_fn if hasattr(experts, "act_fn") else experts.mlp.activation_fn)
