"""Which outputs of each layer matter to the whole model's KL, as the survey finds, and what gradients need."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from awq.quantize.solve.hessian import Statistics, energies
from awq.quantize.solve.observer import token_weights
from awq.quantize.solve.precision import fast_fp32
from awq.quantize.trace.structure import Stage

METRIC_DAMPING = 0.1  # of each output's own weight
FLOOR = 1e-3  # of the mean
TINY = 1e-30


@contextmanager
def repeatable_gradients(device: torch.device) -> Iterator[None]:
    """A GPU's fused attention adds its gradients in an order that differs from run to run.

    The pass back stays on this thread, whose CUDA context is set.
    """
    with (
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
        fast_fp32(device),
        ExitStack() as settings,
    ):
        if device.type == "cuda":
            settings.enter_context(sdpa_kernel(SDPBackend.MATH))
        yield


def output_weights(output: Tensor) -> Tensor:
    """How much an error counts in each token [samples, length, ..., 1] of a block's output. What reads it is a norm."""
    energy = output.square().mean(-1, keepdim=True)
    weights = 1 / (energy + energy.mean() * 1e-6 + TINY)
    first = token_weights(output.shape, weights.flatten(0, -2))
    return weights if first is None else weights * first.view_as(weights)


class Sensitivity:
    """Every layer of a block has an importance for each output. Some also have a metric, of how errors combine.

    That pays most for queries and keys, which matter only in the few directions where the other is large.
    """

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = dict(tensors)

    @staticmethod
    def describe(importance: Mapping[str, Tensor], metrics: Mapping[str, Statistics]) -> dict[str, Tensor]:
        """The tensors to make one from, for the sums of some layers' squared gradients."""
        tensors = {f"{name}.importance": each.clone() for name, each in importance.items()}
        for name, statistics in metrics.items():
            own = energies(statistics.hessian)
            own.mul_(1 + METRIC_DAMPING + own.shape[1] / statistics.tokens.clamp(min=1)).add_(own.mean() * FLOOR)
            if own.isfinite().all() and own.all():
                tensors[f"{name}.metric"] = statistics.hessian
        return tensors

    def importance(self, stage: Stage) -> Tensor:
        """The importance of each of the stage's outputs [N]."""
        importance = torch.cat([self._tensors[f"{name}.importance"] for name in stage.layers])
        return (importance / importance.mean()).nan_to_num(1, 1, 1) + FLOOR

    def metrics(self, layers: Sequence[str]) -> dict[tuple[int, int], Tensor]:
        """How the errors of these layers' outputs combine, by range of rows. They are given away."""
        found, start = {}, 0
        for name in layers:
            outputs = len(self._tensors[f"{name}.importance"])
            if (metric := self._tensors.pop(f"{name}.metric", None)) is not None:
                found[start, start + outputs] = metric
            start += outputs
        return found
