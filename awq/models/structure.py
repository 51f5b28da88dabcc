"""A block's structure, found by running it: which layers share an input, and where a scale on that input can go."""

from collections.abc import Collection, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PretrainedConfig, PreTrainedModel

from awq.models.blocks import Call, linear_layers, unsupported
from awq.models.tree import set_parameter, weight_of, working_copy

TOLERANCE = 1e-3  # relative; fp32 noise is near 1e-6, and a wrong fold is off by tenths


@dataclass(frozen=True)
class Fold:
    """An earlier module that can divide a stage's input by a scale per channel, by dividing its own parameters."""

    source: str
    channels: Tensor  # int64 [K]: the source's output channel behind each input; grouped-query heads share one
    offset: float = 0.0  # the source multiplies by `offset + weight`; 1 for Gemma's norms

    def source_scales(self, block: nn.Module, scales: Tensor) -> Tensor:
        """Scales per input [K], as scales per output of the source. Inputs that share a channel must agree."""
        result = scales.new_ones(len(weight_of(block, self.source)))
        return result.index_put_((self.channels,), scales)

    def apply(self, block: nn.Module, scales: Tensor) -> None:
        """Divide the input by `scales` [K]. The caller multiplies the stage's weights."""
        divisor, weight = self.source_scales(block, scales), weight_of(block, self.source)
        gain = (weight + self.offset) / (divisor if weight.dim() == 1 else divisor[:, None])
        set_parameter(block, f"{self.source}.weight", gain - self.offset)
        if (bias := getattr(block.get_submodule(self.source), "bias", None)) is not None:
            set_parameter(block, f"{self.source}.bias", bias / divisor)


@dataclass(frozen=True)
class Stage:
    """Linear layers that read one input, and so are quantized together."""

    layers: tuple[str, ...]
    fold: Fold | None
    residual: str | None  # if the one layer's output is added to the residual stream: a module that reads it before

    def scale(self, block: nn.Module, scales: Tensor) -> None:
        """Multiply the layers' input channels by `scales` [K], leaving the block's function unchanged."""
        assert self.fold is not None
        self.fold.apply(block, scales)
        for name in self.layers:
            set_parameter(block, f"{name}.weight", weight_of(block, name) * scales)


@dataclass(frozen=True)
class _Visit:
    name: str
    input: Tensor
    output: Tensor


@torch.no_grad()
def find_stages(
    model: PreTrainedModel, block: nn.Module, hidden: Tensor, call: Call, skipped: Collection[str] = ()
) -> list[Stage]:
    """The stages of an fp32 block, in the order that they run. Skipped layers are neither scaled nor folded into."""
    visits = _trace(block, hidden, call)
    layers = [name for name in linear_layers(block) if name not in skipped]
    for name in layers:
        if [visit.input.shape[:-1].numel() for visit in visits if visit.name == name] != [hidden.shape[:-1].numel()]:
            raise unsupported(model, f"its layer {name} doesn't see each token exactly once")

    groups: dict[int, list[int]] = {}  # by the identity of the input, which the trace keeps alive
    for position, visit in enumerate(visits):
        if visit.name in layers:
            groups.setdefault(id(visit.input), []).append(position)

    stages = []
    for positions in groups.values():
        first = positions[0]
        names = tuple(visits[position].name for position in positions)
        sources = [visit.name for visit in reversed(visits[:first]) if visit.name not in skipped]
        candidates = (
            Stage(names, fold, None)
            for source in sources
            for fold in _possible_folds(model.config, block, source, visits[first].input.shape[-1])
        )
        fold = next((stage.fold for stage in candidates if _keeps_function(stage, block, hidden, call, visits)), None)
        stages.append(Stage(names, fold, _find_residual(visits, first) if len(names) == 1 else None))
    return stages


def _trace(block: nn.Module, hidden: Tensor, call: Call) -> list[_Visit]:
    """Each run of a module that has a weight, then the block's output as the input of a nameless last visit."""
    visits = []
    with ExitStack() as hooks:
        for name, module in block.named_modules():
            if isinstance(getattr(module, "weight", None), nn.Parameter):

                def record(module: nn.Module, args: tuple[Any, ...], output: Any, name: str = name) -> None:
                    if args and isinstance(args[0], Tensor) and isinstance(output, Tensor):
                        visits.append(_Visit(name, args[0], output.clone()))  # the block may change it in place

                hooks.enter_context(module.register_forward_hook(record))
        output = call(block, hidden.clone())
    return [*visits, _Visit("", output, output - hidden)]


def _possible_folds(config: PretrainedConfig, block: nn.Module, source: str, width: int) -> Iterator[Fold]:
    """Guesses, each to be checked. In a fused layer the values, or the up projection, come last."""
    weight = weight_of(block, source)
    inputs = torch.arange(width, device=weight.device)
    if not isinstance(block.get_submodule(source), nn.Linear):
        if weight.shape == (width,):
            yield from (Fold(source, inputs, offset) for offset in (0.0, 1.0))
        return
    outputs = len(weight)
    if outputs >= width:
        yield Fold(source, inputs + (outputs - width))
    text = config.get_text_config()
    heads, kv_heads = getattr(text, "num_attention_heads", None), getattr(text, "num_key_value_heads", None)
    if isinstance(heads, int) and isinstance(kv_heads, int) and heads > kv_heads > 0:
        values = width // heads * kv_heads
        if width % heads == 0 and heads % kv_heads == 0 and outputs >= values:
            per_head = inputs[:values].view(kv_heads, 1, -1).expand(-1, heads // kv_heads, -1)
            yield Fold(source, per_head.flatten() + (outputs - values))


def _keeps_function(stage: Stage, block: nn.Module, hidden: Tensor, call: Call, before: list[_Visit]) -> bool:
    """Whether random scales leave the block's output, and that of every linear layer but the source, as it was."""
    assert stage.fold is not None
    source = stage.fold.source
    outputs = len(weight_of(block, source))
    scales = 4 ** (torch.rand(outputs, generator=torch.Generator().manual_seed(0), device="cpu") - 0.5)
    trial = working_copy(block, hidden.device, torch.float32)
    stage.scale(trial, scales.to(hidden.device)[stage.fold.channels])
    watched = {"", *linear_layers(block)} - {source}
    after = _trace(trial, hidden, call)
    return all(_close(new.output, old.output) for new, old in zip(after, before, strict=True) if old.name in watched)


def _find_residual(visits: list[_Visit], position: int) -> str | None:
    """An earlier module whose input, plus this layer's output, is a later module's input."""
    added = visits[position].output
    earlier = [visit for visit in visits[:position] if visit.input.shape == added.shape]
    later = [visit for visit in visits[position + 1 :] if visit.input.shape == added.shape]
    return next((old.name for old in earlier for new in later if _close(new.input - old.input, added)), None)


def _close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= TOLERANCE * expected.norm())
