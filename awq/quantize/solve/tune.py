"""Gradient descent on what is still continuous in a rounded block: each group's scale, and the norms' gains."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from awq.quantize.run.distributed import Workers
from awq.quantize.solve.codes import rescaled
from awq.quantize.solve.fp32_block import WorkingBlock
from awq.quantize.solve.sensitivity import output_weights, repeatable_gradients
from awq.quantize.solve.streams import BlockRunner
from awq.quantize.trace.structure import Stage

LEARNING_RATE = 1e-3  # of the factors; it falls to zero over the pass


class Tuner:
    """Fits the quantized stream's output to the original stream, which has already passed the block."""

    def __init__(self, block: WorkingBlock, runner: BlockRunner, stages: Sequence[Stage], workers: Workers) -> None:
        self._block, self._runner, self._workers = block, runner, workers
        layers, folds = block.layers, [stage.fold for stage in stages if stage.fold]
        self._offsets = {fold.source: fold.offset for fold in folds if fold.source not in layers}  # by norm
        self._factors = {name: torch.ones_like(layer.scales, dtype=torch.float32) for name, layer in layers.items()}
        self._factors |= {name: torch.ones_like(block.weight(name)) for name in self._offsets}

    def tune(self, unseen: Sequence[int]) -> bool:
        """Change the block only if, as it would be stored, it is then better on the `unseen` batches. Says whether."""
        block, before = self._block, self._total_loss(unseen, {})
        if not (before > 0 and self._factors):
            return False
        self._descend()
        layers = {name: rescaled(old, self._factors[name]) for name, old in block.layers.items()}
        norms = {name: block.as_stored(f"{name}.weight", self._tuned(name)) for name in self._offsets}
        if not self._total_loss(unseen, norms | {name: layer.dequantize() for name, layer in layers.items()}) < before:
            return False
        for name, layer in layers.items():
            block.set_layer(name, layer)
        for name, gain in norms.items():
            block.store(f"{name}.weight", gain)
        return True

    def _descend(self) -> None:
        runner, factors = self._runner, list(self._factors.values())
        counts = torch.tensor([len(runner.fitted), 1], device=runner.device)
        self._workers.add_up(counts)
        steps = -(-int(counts[0]) // int(counts[1]))
        optimizer = torch.optim.Adam(factors, betas=(0.8, 0.99), eps=1e-20)
        for step in range(steps):
            for factor in factors:
                factor.requires_grad_().grad = torch.zeros_like(factor)
            if runner.fitted:
                with repeatable_gradients(runner.device):
                    tuned = {name: self._tuned(name) for name in self._factors}
                    self._loss(runner.fitted[step % len(runner.fitted)], tuned).backward(inputs=factors)
            self._workers.add_up(*(factor.grad for factor in factors if factor.grad is not None))
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * (1 - step / steps)
            optimizer.step()
        self._factors = {name: self._workers.agree(factor.detach()) for name, factor in self._factors.items()}

    def _tuned(self, name: str) -> Tensor:
        start, factor = self._block.weight(name), self._factors[name]
        if name in self._offsets:
            return (start + self._offsets[name]) * factor - self._offsets[name]
        return (start.unflatten(1, (factor.shape[1], -1)) * factor[..., None]).flatten(1)

    def _total_loss(self, numbers: Sequence[int], weights: Mapping[str, Tensor]) -> float:
        total = torch.zeros(1, dtype=torch.float32, device=self._runner.device)
        for number in numbers:
            total += self._loss(number, weights)
        self._workers.add_up(total)
        return float(total)

    def _loss(self, number: int, weights: Mapping[str, Tensor]) -> Tensor:
        runner, batch = self._runner, self._runner.batches[number]
        output = runner.run(number, batch.quantized, {f"{name}.weight": weight for name, weight in weights.items()})
        target = runner.fetch(batch.original)
        return ((output - target).square() * output_weights(target)).sum()
