"""NaN and overflow stop the run, and name the layer. `layers` has one name for each problem."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from awq.errors import InputError
from awq.quantize.solve.codes import Codes
from awq.quantize.solve.hessian import Statistics, energies


def refusal(block: str, layer: str, problem: str) -> InputError:
    name = f"{block}.{layer}".removeprefix(".")
    return InputError(
        f"Can't quantize {name}. {problem}. Check that the original model gives sensible text, "
        "or skip the layer with modules_to_not_convert."
    )


def require_finite(block: str, layers: Sequence[str], problem: str, tensor: Tensor) -> None:
    if tensor.numel():
        extremes = torch.stack(tensor.flatten(1).aminmax(dim=1))  # these keep a NaN, and need no copy
        for layer, finite in zip(layers, extremes.isfinite().all(0).tolist(), strict=True):
            if not finite:
                raise refusal(block, layer, problem)


def require_finite_weights(block: str, layers: Sequence[str], weights: Tensor) -> None:
    require_finite(block, layers, "Its weights are NaN or infinite", weights)


def require_finite_energies(block: str, layers: Sequence[str], inputs: Tensor) -> None:
    require_finite(block, layers, "Its inputs are NaN or overflow", inputs)


def require_finite_inputs(block: str, layers: Sequence[str], statistics: Statistics) -> None:
    require_finite_energies(block, layers, energies(statistics.hessian))
    require_finite(block, layers, "Its outputs are NaN or overflow", statistics.drift)


def require_finite_scales(block: str, layers: Sequence[str], codes: Codes) -> None:
    for tensor in (codes.scales, codes.zeros):  # a minimum that overflows shows in the latter
        require_finite(block, layers, "Its weights are too large for fp16 scales", tensor)


@contextmanager
def naming(block: str, layer: str) -> Iterator[None]:
    try:
        yield
    except torch.linalg.LinAlgError as error:
        raise refusal(block, layer, "Its inputs span too wide a range for float32") from error
