"""Putting quantized weights in the place of a model's layers."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import Any

from torch import nn

from awq.errors import CheckpointError
from awq.formats import GEMM, TRANSFORMED
from awq.formats.base import Format
from awq.formats.plain import QuantizedWeight
from awq.hf.tree import replace
from awq.modules.experts import NAMES, can_replace_experts, replace_experts
from awq.modules.looped_experts import LoopedExperts
from awq.modules.quant_linear import QuantLinear
from awq.ops.dispatch import warn_once

Reader = Callable[[str], QuantizedWeight]
_EXPERT_LAYERS = (NAMES, ("w1", "w3", "w2"))  # gate, up and down; the second is Mixtral's in transformers 4


def install(
    root: nn.Module, layers: Collection[str], read: Reader, format: Format = GEMM, activation_order: bool = False
) -> None:
    """Replace the named layers of `root`, in the order given, reading one weight at a time. They keep their biases.

    A layer is a Linear, a Conv1D or `<block>.experts.<index>.<layer>`.
    """
    experts = defaultdict(set)
    for name in layers:
        module, *layer = name.rsplit(".", 2)
        if module.rpartition(".")[2] == "experts" and layer[0].isdigit():
            experts[module].add(name)
    if experts and format == TRANSFORMED:
        raise CheckpointError(f"awq can't run {next(iter(experts))} in W4A8 or W4A4: experts take 16-bit inputs only.")
    done: set[str] = set()
    for module, names in experts.items():
        if _install_experts(root, module, names, read, format, activation_order):
            done |= names
    for name in layers:
        if name not in done:
            dense: Any = root.get_submodule(name)
            replace(root, name, QuantLinear(read(name), dense.bias, format).train(dense.training))


def _install_experts(
    root: nn.Module, module: str, layers: set[str], read: Reader, format: Format, ordered: bool
) -> bool:
    """False if they are a list of modules, whose layers have to be replaced one by one."""
    block: Any = root.get_submodule(module.rpartition(".")[0])
    is_list = isinstance(block.experts, nn.ModuleList)
    count = len(block.experts if is_list else block.experts.down_proj)
    prefixes = [f"{module}.{index}." for index in range(count)]
    names = next((names for names in _EXPERT_LAYERS if layers == {p + name for p in prefixes for name in names}), None)

    if names and not ordered and can_replace_experts(block):
        gate, up, down = names
        weights = ((read(prefix + gate), read(prefix + up), read(prefix + down)) for prefix in prefixes)
        replace_experts(block, weights, names, format)
        return True
    kind = type(block.experts).__name__
    if not is_list:
        if len(list(block.experts.parameters())) > 2 or not hasattr(block.experts, "_apply_gate"):
            raise CheckpointError(f"awq can't run {module} quantized: a {kind} has more than three plain layers.")
        experts = ({name: QuantLinear(read(prefix + name), None, format) for name in NAMES} for prefix in prefixes)
        block.experts = LoopedExperts(block.experts, experts).train(block.training)
    reason = "have activation order" if ordered else "are not all plain, gated and quantized"
    warn_once(f"The experts of a {type(block).__name__} {reason}, so they run one by one, which is slower.")
    return not is_list
