"""A block's structure, found by running it: which layers share an input, and where a scale on that input can go."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from awq.hf.experts import ExpertGroup, find_experts, parked_copy
from awq.hf.tree import is_within, replace, set_parameter, tensors_in, weight_of, working_copy
from awq.hf.weightless import tolerated_layers
from awq.quantize.inputs.batch import PROBE_TOKENS
from awq.quantize.trace.blocks import linear_layers
from awq.quantize.trace.chain import Call
from awq.quantize.trace.visits import Visit, trace, watching_weights

TOLERANCE = 1e-3  # relative; fp32 noise is near 1e-6, and a wrong fold is off by tenths
MAX_TRIAL_GAIN = 1024.0  # a trial makes the source this much larger, so that it meets any clamp that real text might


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
        """Divide the input by `scales` [K]. The caller multiplies the weights of all that read it."""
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
    readers: tuple[str, ...] = ()  # skipped modules, such as routers, whose weight [*, K] must take the scales too


@dataclass(frozen=True)
class Experts(ExpertGroup):
    """Routed experts with the fold of their input. A shared expert on that input is a stage with the same fold."""

    fold: Fold | None
    readers: tuple[str, ...]


@dataclass(frozen=True)
class Structure:
    """A block's stages and experts, in the order that they run."""

    stages: list[Stage]
    experts: list[Experts]
    refused: dict[str, str]  # what was to be quantized and can't be, with the reason


def probing_copy(block: nn.Module, device: torch.device) -> nn.Module:
    """The block in fp32 on `device`, but for its routed experts, which may be too many for that."""
    return parked_copy(block, find_experts(block), device)


@torch.no_grad()
def find_structure(
    block: nn.Module, hidden: Tensor, call: Call, wanted: Collection[str] | None = None, fixed: Collection[str] = ()
) -> Structure:
    """Run a copy of the block on the `hidden` states of a probe, on their device.

    `wanted` names the linear layers and groups of experts to quantize, all by default. `fixed` modules must not change.
    """
    groups = find_experts(block)
    copy = probing_copy(block, hidden.device)
    layers = [name for name in linear_layers(copy) if wanted is None or name in wanted]
    groups = [group for group in groups if wanted is None or group.module in wanted]
    entries = {group.entry: group for group in groups}
    with watching_weights(copy, layers) as read_directly:
        visits = trace(copy, hidden, call, entries)

    runs = defaultdict(list)
    for visit in visits:
        runs[visit.name].append(visit)
    # An encoder of sound has its own number of frames, and a decoder's block attends to them.
    sizes = {
        PROBE_TOKENS,
        *(
            each.shape[1]
            for each in tensors_in((hidden, call.args, call.kwargs))
            if each.dim() == 3 and each.shape[1] > PROBE_TOKENS
        ),
    }
    read_directly -= set(tolerated_layers(copy))
    problems = {name: _layer_problem(copy, name, runs[name], sizes, read_directly) for name in layers}
    problems |= {group.module: _experts_problem(block, copy, group, runs[name]) for name, group in entries.items()}
    refused = {name: problem for name, problem in problems.items() if problem}
    layers = [name for name in layers if name not in refused]
    entries = {name: group for name, group in entries.items() if group.module not in refused}

    by_input = defaultdict(list)
    for position, visit in enumerate(visits):
        by_input[visit.input_identity].append(position)
    sharing = [[p for p in same if visits[p].name in (*layers, *entries)] for same in by_input.values()]

    prober = _Prober(copy, hidden, call, visits)
    found = Structure([], [], refused)
    for positions in sorted(filter(None, sharing)):
        first = positions[0]
        names = tuple(visits[p].name for p in positions if visits[p].name in layers)
        routed = [entries[visits[p].name] for p in positions if visits[p].name in entries]
        others = dict.fromkeys(visits[p].name for p in by_input[visits[first].input_identity])
        readers = tuple(name for name in others if name not in (*names, *fixed) and _has_matrix(copy, name))
        sources = [visit.name for visit in reversed(visits[:first]) if _is_source(copy, visit.name, layers, fixed)]
        fold = prober.find_fold(first, sources, names, readers, routed)
        readers = readers if fold else ()
        if names:
            found.stages.append(Stage(names, fold, _find_residual(visits, first) if len(names) == 1 else None, readers))
        found.experts.extend(Experts(**vars(group), fold=fold, readers=readers) for group in routed)
    return found


def _layer_problem(
    block: nn.Module, name: str, runs: Sequence[Visit], sizes: Collection[int], read_directly: Collection[str]
) -> str | None:
    if name in read_directly:
        return "the model reads its weight directly"
    if not runs:
        return "no token reaches it"
    if len(runs) > 1 or all(runs[0].input.shape[:-1].numel() % size for size in sizes) or "experts" in name.split("."):
        return "it doesn't see each token once"
    layer = linear_layers(block)[name]
    if type(layer) is not nn.Linear and not (
        runs[0].is_plain
        and runs[0].input.shape[-1] == layer.weight.shape[1]
        and _close(runs[0].output, F.linear(runs[0].input, layer.weight, layer.bias))
    ):
        return "it does more than a linear layer"
    return None


def _experts_problem(block: nn.Module, copy: nn.Module, group: ExpertGroup, runs: Sequence[Visit]) -> str | None:
    if len(runs) != 1:
        return "it doesn't see each token once"
    if group.stacking:
        return None
    name, large = f"{group.module}.0", runs[0].input.flatten(0, -2) * 100  # large enough to show a clamp
    expected = working_copy(block.get_submodule(name), large.device, torch.float32)(large)
    return None if _close(copy.get_submodule(name)(large), expected) else "its experts aren't plain gated MLPs"


def _has_matrix(block: nn.Module, name: str) -> bool:
    weight = getattr(block.get_submodule(name), "weight", None)
    return isinstance(weight, nn.Parameter) and weight.dim() == 2


def _is_source(block: nn.Module, name: str, layers: Collection[str], fixed: Collection[str]) -> bool:
    """A layer that is quantized, or a norm. A skipped layer would be rounded again by a fold."""
    weight = getattr(block.get_submodule(name), "weight", None)
    is_norm = isinstance(weight, nn.Parameter) and weight.dim() == 1
    return (is_norm or name in layers) and not any(is_within(name, module) for module in fixed)


@dataclass(frozen=True)
class _Prober:
    """Guesses folds, and tries them on an fp32 block whose `visits` are known."""

    block: nn.Module
    hidden: Tensor
    call: Call
    visits: list[Visit]

    def find_fold(
        self,
        position: int,
        sources: Sequence[str],
        layers: Sequence[str],
        readers: Sequence[str],
        routed: Sequence[ExpertGroup],
    ) -> Fold | None:
        experts = [f"{group.module}.{index}" for group in routed for index in range(group.count)]
        guesses = (fold for source in sources for fold in self._guesses(source, self.visits[position]))
        return next((fold for fold in guesses if self._keeps_function(fold, [*layers, *experts], readers)), None)

    def _guesses(self, source: str, reader: Visit) -> Iterator[Fold]:
        weight, width = weight_of(self.block, source), reader.input.shape[-1]
        inputs = torch.arange(width, device=weight.device)
        if weight.dim() == 1:
            yield from (Fold(source, inputs, offset) for offset in (0.0, 1.0) if len(weight) == width)
            return
        if len(weight) >= width:  # in a fused layer the values, or the up projection, mostly come last
            yield Fold(source, inputs + (len(weight) - width))
        if (channels := self._marked_channels(source, reader)) is not None:
            yield Fold(source, channels)
        if len(weight) == 2 * width:
            yield Fold(source, inputs)

    def _marked_channels(self, source: str, reader: Visit) -> Tensor | None:
        """Multiply each of the source's outputs by a factor of its own, and see which arrives at each input.

        The first token attends to itself alone, so this follows values through attention in any layout of heads.
        """
        outputs = len(weight_of(self.block, source))
        marks = 1 + torch.arange(1, outputs + 1, device=self.hidden.device) / outputs
        with self.block.get_submodule(source).register_forward_hook(lambda module, args, output: output * marks):
            marked = [visit for visit in trace(self.block, self.hidden, self.call) if visit.name == reader.name]
        if not marked:
            return None
        ratios = marked[0].input.flatten(0, -2)[0] / reader.input.flatten(0, -2)[0]
        channels = ((ratios - 1) * outputs).round() - 1
        return channels.long() if ((channels >= 0) & (channels < outputs)).all() else None

    def _keeps_function(self, fold: Fold, quantized: Sequence[str], readers: Sequence[str]) -> bool:
        """Whether random scales leave the block's output, and that of every matrix but the source, as it was."""
        block, outputs = self.block, len(weight_of(self.block, fold.source))
        scales = MAX_TRIAL_GAIN ** -torch.rand(outputs, generator=torch.Generator().manual_seed(0), device="cpu")
        scales = scales.to(self.hidden.device)[fold.channels]
        with ExitStack() as undo:
            for module in (fold.source, *readers):
                for name, parameter in block.get_submodule(module).named_parameters(prefix=module):
                    undo.callback(replace, block, name, parameter)
            fold.apply(block, scales)
            for name in readers:
                set_parameter(block, f"{name}.weight", weight_of(block, name) * scales)
            for name in quantized:  # the same as scaling their weights, without a copy of them
                undo.enter_context(block.get_submodule(name).register_forward_pre_hook(lambda _, x: x[0] * scales))
            after = trace(block, self.hidden, self.call)

        def watched(visits: Sequence[Visit]) -> list[Tensor]:
            matrices = [visit for visit in visits if visit.name != fold.source and _has_matrix(block, visit.name)]
            return [visit.output for visit in (*matrices, visits[-1])]

        new, old = watched(after), watched(self.visits)
        return len(new) == len(old) and all(map(_close, new, old))


def _find_residual(visits: list[Visit], position: int) -> str | None:
    """An earlier module whose input, plus this layer's output, is a later module's input."""
    added = visits[position].output
    once = [visit.name for visit in visits]
    earlier = [visit for visit in visits[:position] if visit.input.shape == added.shape and once.count(visit.name) == 1]
    later = [visit for visit in visits[position + 1 :] if visit.input.shape == added.shape]
    return next((old.name for old in earlier for new in later if _close(new.input - old.input, added)), None)


def _close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or not found.is_floating_point():
        return torch.equal(found, expected)
    return bool((found - expected).norm() <= TOLERANCE * expected.norm())
