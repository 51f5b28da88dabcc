"""Putting quantized weights in the place of a model's layers."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from awq.errors import CheckpointError, InputError
from awq.formats import GEMM, TRANSFORMED
from awq.formats.base import Format
from awq.formats.plain import QuantizedWeight
from awq.hf.activations import gate_activation
from awq.hf.ends import Ends, embedding_scale, untie
from awq.hf.experts import (
    SPELLINGS,
    call_experts_once,
    count_experts,
    experts_activation,
    fused_group,
)
from awq.hf.looped_experts import LoopedExperts
from awq.hf.normed_experts import NormedExperts, norm_of
from awq.hf.stacking import stacking_of
from awq.hf.tree import replace
from awq.hf.weightless import answer_with_none
from awq.modules.embedding import QuantEmbedding, TiedHead
from awq.modules.experts import NAMES, QuantExperts
from awq.modules.quant_linear import QuantLinear
from awq.ops.dispatch import warn_once
from awq.ops.moe.stack import Expert

Reader = Callable[[str], QuantizedWeight]
Obstacle = Callable[[Collection[str]], str | None]  # why some experts' layers can't be stacked


def install(
    root: nn.Module, layers: Collection[str], read: Reader, format: Format = GEMM, obstacle: Obstacle = lambda _: None
) -> None:
    """Replace the named layers of `root`, in the order given, reading one weight at a time. They keep their biases.

    A layer is a Linear, a Conv1D, an embedding or `<block>.experts.<index>.<layer>`.
    """
    experts = defaultdict(set)
    for name in layers:
        module, *rest = name.rsplit(".", 2)
        if module.rpartition(".")[2] == "experts" and rest[0].isdigit():
            experts[module].add(name)
    if experts and format == TRANSFORMED:
        raise CheckpointError(f"awq can't run {next(iter(experts))} in W4A8 or W4A4: experts take 16-bit inputs only.")
    done: set[str] = set()
    layer: nn.Module
    for module, names in experts.items():
        if _install_experts(root, module, names, read, format, obstacle(names)):
            done |= names
    for name in layers:
        if name not in done:
            dense: Any = root.get_submodule(name)
            if isinstance(dense, nn.Embedding):
                layer = QuantEmbedding(read(name), dense.weight.dtype, embedding_scale(dense))
            else:
                layer = QuantLinear(read(name), dense.bias, format)
            replace(root, name, layer.train(dense.training))
    answer_with_none(root)


def install_ends(model: nn.Module, ends: Ends, quantized: Collection[str], ties: bool) -> None:
    """Finish a model whose `quantized` layers are installed. With `ties`, its head takes the embedding's weight."""
    if ties and ends.embedding and ends.head:
        embedding: Any = model.get_submodule(ends.embedding)
        head: Any = model.get_submodule(ends.head)
        replace(model, ends.head, TiedHead(embedding, head.bias).train(head.training))
    if ends.are_tied and (ends.embedding in quantized or ends.head in quantized):
        untie(model)


def replace_experts(
    block: Any, experts: Iterable[Expert], names: Sequence[str] = NAMES, format: Format | None = None
) -> QuantExperts:
    """Gives a block of transformers, such as `MixtralSparseMoeBlock`, these weights in place of its `experts`.

    They keep their biases, and any norm of their outputs.
    """
    if (activation := _activation(block)) is None:
        raise InputError(f"awq has no grouped kernel for the experts of a {type(block).__name__}.")
    count, biases, norm = count_experts(block.experts), _biases(block), norm_of(block.experts)
    block.experts = (NormedExperts if norm else QuantExperts)(experts, count, activation, names, format, biases)
    if norm:
        block.experts.post_expert_norm = norm
    block.experts.train(block.training)
    call_experts_once(block)
    return block.experts


def _activation(block: Any) -> str | None:
    """The op's name for the activation of a block's experts, or None if it can't run them even once quantized."""
    if (group := fused_group(block)) is None:
        return experts_activation(block)
    has_all_biases_or_none = len({bias is None for bias in group.biases(block, 0)}) == 1
    return gate_activation(group.gate(block), group.spelling == NAMES) if has_all_biases_or_none else None


def _biases(block: Any) -> list[Tensor] | None:
    if (stacking := stacking_of(block.experts)) is None or not stacking.biases:
        return None
    tensors = stacking.tensors(block.experts)
    return [tensors[f"{layer}.bias"] for layer in stacking.layers]


def _install_experts(
    root: nn.Module, module: str, layers: set[str], read: Reader, format: Format, obstacle: str | None
) -> bool:
    """Replaces a block's experts, or returns False if they are a list whose layers have to be replaced one by one."""
    block: Any = root.get_submodule(module.rpartition(".")[0])
    is_list = isinstance(block.experts, nn.ModuleList)
    prefixes = [f"{module}.{index}." for index in range(count_experts(block.experts))]
    spellings = [stacking.layers] if (stacking := stacking_of(block.experts)) else SPELLINGS
    names = next((names for names in spellings if layers == {p + name for p in prefixes for name in names}), None)

    if names and not obstacle and _activation(block):
        replace_experts(block, (tuple(read(prefix + name) for name in names) for prefix in prefixes), names, format)
        return True
    if not is_list:
        _loop_over_experts(block, module, read, format)
    reason = obstacle or ("are of a kind that has no kernel" if names else "are not all quantized")
    warn_once(f"The experts of a {type(block).__name__} {reason}, so they run one by one, which is slower.")
    return not is_list


def _loop_over_experts(block: Any, module: str, read: Reader, format: Format) -> None:
    fused = block.experts
    if (group := fused_group(block)) is None or group.norm(block):
        raise CheckpointError(f"awq can't run {module} quantized: a {type(fused).__name__} has more than plain layers.")

    def layers(index: int) -> dict[str, nn.Module]:
        biases = (bias if bias is None else bias.clone() for bias in group.biases(block, index))
        pairs = zip(group.spelling, biases, strict=True)
        return {name: QuantLinear(read(f"{module}.{index}.{name}"), bias, format) for name, bias in pairs}

    block.experts = LoopedExperts(map(layers, range(group.count)), group.gate(block)).train(block.training)
    call_experts_once(block)
    fused._parameters.clear()  # its gate function may keep the module alive
