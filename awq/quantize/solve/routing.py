"""Running a block whose routed experts stay outside it.

The block runs as far as the experts, to learn which token goes where. The experts then run one at a time on all their
tokens, and from then on the block is handed their outputs. So the device never holds more than a few experts.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from awq.hf.normed_experts import finish
from awq.hf.tree import forwarding_to
from awq.quantize.solve.precision import fast_fp32
from awq.quantize.solve.streams import BlockRunner
from awq.quantize.trace.chain import StopForward
from awq.quantize.trace.structure import Experts

TOKENS_AT_ONCE = 8192
MARK = 2.0**20  # so large that a shared expert's output beside it costs no precision


@dataclass(frozen=True)
class Routing:
    """The tokens of some batches, end to end."""

    inputs: Tensor  # [tokens, H], where streams are kept
    weights: Tensor  # [experts, tokens] on the host; 0 where a token isn't routed
    sizes: dict[int, int]  # tokens by batch

    def tokens_of(self, expert: int) -> Tensor:
        return self.weights[expert].nonzero()[:, 0]


def rows_of(matrix: Tensor, rows: Tensor, device: torch.device) -> Tensor:
    return matrix[rows.to(matrix.device)].to(device)


def peak(values: Tensor) -> Tensor:
    """The largest magnitude, or NaN if there is one."""
    return values.abs().amax()


class RoutedExperts:
    """Stands in for one group of experts in the runner's block, while `hooks` lasts."""

    def __init__(self, runner: BlockRunner, experts: Experts, original: nn.Module, hooks: ExitStack) -> None:
        self.experts, self._runner, self._original = experts, runner, original
        self.gate, self.is_linear_in_up = experts.gate(original), experts.is_linear_in_up(original)
        self.norm = experts.norm(original)
        self.inner_width, self.width = self.stored_weights(0)[0].shape
        self.entry = runner.block.get_submodule(experts.entry)
        self._outputs: dict[int, Tensor] = {}  # by batch; for any other, the experts add nothing
        self._visit: Callable[[Tensor, Tensor], None] | None = None
        self._marked = range(0)
        self.peaks = torch.zeros(experts.count, len(experts.spelling), device=runner.device)  # in the last `compute`
        if experts.stacking:
            hooks.enter_context(forwarding_to(self.entry, self._fused))
        else:
            self._loop = self.entry.forward
            hooks.enter_context(forwarding_to(self.entry, self._listed))
            for index, expert in enumerate(runner.block.get_submodule(experts.module).children()):
                hooks.enter_context(forwarding_to(expert, lambda x, index=index: self._mark(index, x)))

    def stored_weights(self, expert: int) -> list[Tensor]:
        return self.experts.weights(self._original, expert)

    def original_weights(self, expert: int) -> list[Tensor]:
        """An expert's weights, in fp32 on the device."""
        return [weight.to(self._runner.device).float().contiguous() for weight in self.stored_weights(expert)]

    def biases(self, expert: int) -> list[Tensor | None]:
        stored = self.experts.biases(self._original, expert)
        return [bias if bias is None else bias.to(self._runner.device).float() for bias in stored]

    def route(self, hidden: Iterable[tuple[int, Tensor]]) -> Routing:
        """The routing of the numbered batches, from their inputs to the block."""
        inputs, weights, sizes = [self._runner.keep(torch.empty(0, self.width, device=self._runner.device))], [], {}

        def visit(x: Tensor, routed: Tensor) -> None:
            inputs.append(self._runner.keep(x))
            weights.append(routed.T)
            sizes[self._runner.current] = len(x)
            raise StopForward

        self._visit = visit
        for number, states in hidden:
            with suppress(StopForward):
                self._runner.run(number, states)
        self._visit = None
        routed = torch.cat(weights, 1).cpu() if weights else torch.empty(self.experts.count, 0, device="cpu")
        return Routing(torch.cat(inputs).float(), routed, sizes)

    def compute(self, routing: Routing, weights_of: Callable[[int], Sequence[Tensor]]) -> None:
        """Run the experts, and keep their outputs for the block."""
        device, total = self._runner.device, torch.zeros_like(routing.inputs)
        self.peaks.zero_()
        with fast_fp32(device):
            for expert in range(self.experts.count):
                if not len(tokens := routing.tokens_of(expert)):
                    continue
                (*first, down), bias = weights_of(expert), self.biases(expert)[-1]
                for rows in tokens.split(TOKENS_AT_ONCE):
                    x = rows_of(routing.inputs, rows, device)
                    raised = self.raised(expert, x, first)
                    of_first, *others = map(peak, raised)  # now: some activations work in place
                    output = F.linear(inner := self.gate(*raised), down, bias)
                    found = torch.stack([peak(x).maximum(of_first), *others, peak(inner).maximum(peak(output))])
                    self.peaks[expert] = self.peaks[expert].maximum(found)
                    output = finish(self.norm, expert, output) * routing.weights[expert, rows, None].to(device)
                    total[rows.to(total.device)] += output.to(total.device)
        self._outputs = dict(zip(routing.sizes, total.split(list(routing.sizes.values())), strict=True))

    def forget(self) -> None:
        self._outputs = {}

    def raised(self, expert: int, x: Tensor, first: Sequence[Tensor]) -> list[Tensor]:
        """The outputs of an expert's layers before its down, if they had the weights `first`."""
        return [F.linear(x, weight, bias) for weight, bias in zip(first, self.biases(expert), strict=False)]

    def _output(self, like: Tensor) -> Tensor:
        kept = self._outputs.get(self._runner.current)
        return torch.zeros_like(like) if kept is None else kept.to(like.device, copy=True).view(like.shape)

    def _fused(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if self._visit is not None:
            x, count = hidden_states.flatten(0, -2), self.experts.count
            indices = top_k_index.long().flatten(0, -2)
            indices = indices.where((indices >= 0) & (indices < count), count)
            routed = x.new_zeros(len(x), count + 1)
            for index, weight in zip(
                indices.split(1, 1), top_k_weights.float().flatten(0, -2).split(1, 1), strict=True
            ):
                routed.scatter_add_(1, index, weight)  # one at a time, so that the order of the sum is fixed
            self._visit(x, routed[:, :count])
        return self._output(hidden_states)

    def _listed(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        """The model's own loop applies the routing weights. They show when each expert answers in its own channel."""

        def run(marked: range) -> tuple[Tensor, tuple[Any, ...] | None]:
            self._marked = marked
            result = self._loop(hidden_states.clone(), *args, **kwargs)
            return (result, None) if isinstance(result, Tensor) else (result[0], tuple(result[1:]))

        silent, rest = run(range(0))
        if self._visit is not None:
            every = range(self.experts.count)
            parts = [every[start : start + self.width] for start in every[:: self.width]]
            marks = [(run(part)[0] - silent).flatten(0, -2)[:, : len(part)] for part in parts]
            self._visit(hidden_states.flatten(0, -2), torch.cat(marks, 1) / MARK)
        output = silent + self._output(silent)
        return output if rest is None else (output, *rest)

    def _mark(self, expert: int, x: Tensor) -> Tensor:
        output = torch.zeros_like(x)
        if expert in self._marked:
            output[..., expert - self._marked.start] = MARK
        return output
