"""Gradients through routed experts, which stay outside their block and come to the device one at a time."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from awq.hf.normed_experts import finish
from awq.quant.spec import WeightSpec
from awq.quantize.run.distributed import Workers
from awq.quantize.solve.precision import fast_fp32
from awq.quantize.solve.routing import TOKENS_AT_ONCE, RoutedExperts, Routing, rows_of
from awq.quantize.solve.streams import BlockRunner
from awq.quantize.survey.losses import SpecLosses, predict_losses
from awq.quantize.survey.watch import Sums

MEASURED_EXPERTS = 4  # stand for all of a layer's


class ExpertGradients:
    """A block goes back twice: to learn the gradient at the experts' output, and with what they make of that.

    In between, `go_back` runs the experts. The routing weights count as constants.
    """

    def __init__(self, runner: BlockRunner, mixture: RoutedExperts, routing: Routing, hooks: ExitStack) -> None:
        self._runner, self._mixture, self._routing = runner, mixture, routing
        self._at_output: dict[int, Tensor] = {}  # by batch, as is the next
        self._at_input: dict[int, Tensor] = {}
        hooks.enter_context(mixture.entry.register_forward_hook(self._connect, with_kwargs=True))

    def go_back(
        self, choices: Sequence[Sequence[WeightSpec | None]], tokens: int, workers: Workers
    ) -> list[SpecLosses]:
        """Returns the losses of all the experts' gate and up, and those of their down, for the `choices` of each."""
        routing, mixture, device = self._routing, self._mixture, self._runner.device
        at_output = torch.cat([routing.inputs[:0], *(self._at_output[number] for number in routing.sizes)])
        at_input = torch.zeros_like(routing.inputs)
        # An expert's share in the loss is about that of its tokens' squared gradients.
        shares = (routing.weights.square() @ at_output.square().sum(1).cpu()).to(device)
        workers.add_up(shares)
        ranked = workers.agree(shares.argsort(descending=True, stable=True))[: max(1, int(shares.count_nonzero()))]
        measured = ranked[:: -(-len(ranked) // MEASURED_EXPERTS)].tolist() if all(choices) else []
        weight = float((shares.sum() / shares[measured].sum()).nan_to_num(0, 0, 0))
        losses = [dict.fromkeys(specs, 0.0) for specs in choices]
        for expert in range(mixture.experts.count):
            *first, down = mixture.original_weights(expert)
            layers = (torch.cat(first), down)
            sums = [Sums(len(layer), layer.shape[1], device) for layer in layers] if expert in measured else []
            for rows in routing.tokens_of(expert).split(TOKENS_AT_ONCE):
                x = rows_of(routing.inputs, rows, device)
                gradient = rows_of(at_output, rows, device) * routing.weights[expert, rows, None].to(device)
                with torch.enable_grad(), fast_fp32(device):
                    both = torch.cat(mixture.raised(expert, x, first), 1).requires_grad_()
                    inner = mixture.gate(*map(Tensor.clone, both.chunk(len(first), 1)))
                    if mixture.norm is not None:
                        output = nn.functional.linear(inner, down, mixture.biases(expert)[-1])
                        (gradient,) = torch.autograd.grad(finish(mixture.norm, expert, output), output, gradient)
                    (at_both,) = torch.autograd.grad(inner, both, gradient @ down)
                    at_input[rows.to(at_input.device)] += (at_both @ layers[0]).to(at_input.device)
                for each, inputs, at in zip(sums, (x, inner.detach()), (at_both, gradient), strict=False):
                    each.add(inputs, at.square())
            for layer, each, total in zip(layers, sums, losses, strict=False):
                channels = torch.arange(layer.shape[1], device=device)
                for spec, loss in predict_losses([layer], each.total(workers), tokens, [*total], channels)[0].items():
                    total[spec] += weight * loss
        self._at_input = dict(zip(routing.sizes, at_input.split(list(routing.sizes.values())), strict=True))
        return losses

    def _connect(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> Any:
        """Adds a zero to the output, through which a gradient can reach the input."""
        x, number = args[0] if args else kwargs["hidden_states"], self._runner.current
        zero = x - x.detach()

        def swap(gradient: Tensor) -> Tensor:
            self._at_output[number] = self._runner.keep(gradient.flatten(0, -2))
            found = self._at_input.get(number)
            return torch.zeros_like(gradient) if found is None else self._runner.fetch(found).view(gradient.shape)

        if zero.requires_grad:
            zero.register_hook(swap)
        first = output if isinstance(output, Tensor) else output[0]
        first = first + zero.view(first.shape)
        return first if isinstance(output, Tensor) else (first, *output[1:])
