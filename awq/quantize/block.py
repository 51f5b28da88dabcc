"""Quantizing one block: for each stage in turn, measure, refit, scale and round."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from awq.config import QuantConfig
from awq.errors import InputError
from awq.formats.plain import QuantizedWeight
from awq.models.structure import Fold, Stage
from awq.models.tree import set_parameter, weight_of
from awq.quantize import statistics
from awq.quantize.rounding import SCALE_DTYPE, SMALLEST_STEP, round_weight
from awq.quantize.scaling import search_scales
from awq.quantize.statistics import Batch, Statistics

# Damping, as a share of the typical channel's energy, is these factors times the inputs per calibration token:
# the less text there is, the less its correlations are trusted.
DAMPING = 4.0
RESIDUAL_DAMPING = 16.0  # for the refit only: a layer's inputs explain little of the residual stream's error
RELATIVE_DAMPING = 1e-3  # of each channel's own energy; keeps fp32 factorizations sound beside huge outliers
MAX_FOLD_ERROR = 2.0**-8  # relative, from storing a folded scale


class BlockQuantizer:
    """Works on an fp32 copy of a block, whose parameters always equal what the checkpoint will hold."""

    def __init__(self, name: str, index: int, block: nn.Module, config: QuantConfig, dtype: torch.dtype) -> None:
        self.name, self.index, self.block, self.config = name, index, block, config
        self.dtype = dtype  # in which norms and biases will be stored
        self.weights: dict[str, QuantizedWeight] = {}

    def run(self, stages: Sequence[Stage], batches: Sequence[Batch]) -> None:
        """Quantize the stages, and move both streams past the block."""
        targets = [statistics.advance_original(self.block, self.index, stages, batch) for batch in batches]
        for stage in stages:
            self._quantize_stage(stage, batches, [remaining.pop(0) for remaining in targets])
        for batch in batches:
            statistics.advance_quantized(self.block, self.index, batch)

    def _quantize_stage(self, stage: Stage, batches: Sequence[Batch], targets: Sequence[Tensor]) -> None:
        weight = torch.cat([weight_of(self.block, name) for name in stage.layers])
        measured = statistics.collect(self.block, self.index, stage, weight, batches, targets)
        self._require_finite(stage, "Its inputs are NaN or overflow", measured.gram.diagonal(), measured.drift)
        weight += _correction(measured, RESIDUAL_DAMPING if stage.residual else DAMPING)
        gram = _damp(measured.gram, measured.tokens, DAMPING)
        del measured

        group_size = self.config.inputs_per_group(weight.shape[1])
        if stage.fold is not None:
            scales = self._fold(stage.fold, search_scales(weight, gram, group_size, stage.fold.channels))
            weight *= scales
            gram.div_(scales).div_(scales[:, None])
        rounded = round_weight(weight, gram, group_size)
        self._require_finite(stage, "Its weights are too large for fp16 scales", rounded.scales)

        rows = [len(weight_of(self.block, name)) for name in stage.layers]
        parts = zip(*(tensor.split(rows) for tensor in (rounded.q, rounded.zeros, rounded.scales)), strict=True)
        for name, part in zip(stage.layers, parts, strict=True):
            self._set_weight(name, QuantizedWeight(*part))

    def _fold(self, fold: Fold, wanted: Tensor) -> Tensor:
        """Fold the nearest scales that the source's storage can express, and return them."""
        divisor = fold.source_scales(self.block, wanted)
        quantized = self.weights.get(fold.source)
        if quantized is None:
            gain = weight_of(self.block, fold.source) + fold.offset
            divisor = gain / ((gain / divisor - fold.offset).to(self.dtype).float() + fold.offset)
            divisor = divisor.where(divisor.isfinite() & (divisor > 0), 1)
        else:
            steps = quantized.scales.float().amax(1) / divisor
            divisor = divisor.where((steps.to(SCALE_DTYPE) / steps - 1).abs() <= MAX_FOLD_ERROR, 1)

        scales = divisor[fold.channels]
        fold.apply(self.block, scales)
        for name, parameter in list(self.block.get_submodule(fold.source).named_parameters(prefix=fold.source)):
            set_parameter(self.block, name, parameter.to(self.dtype).float())
        if quantized is not None:  # dividing a row's steps divides the row, and no code changes
            steps = (quantized.scales / divisor[:, None]).clamp(min=SMALLEST_STEP).to(SCALE_DTYPE)
            self._set_weight(fold.source, QuantizedWeight(quantized.q, quantized.zeros, steps))
        return scales

    def _set_weight(self, layer: str, weight: QuantizedWeight) -> None:
        self.weights[layer] = weight
        set_parameter(self.block, f"{layer}.weight", weight.dequantize())

    def _require_finite(self, stage: Stage, problem: str, *tensors: Tensor) -> None:
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise InputError(
                f"Can't quantize {self.name}.{stage.layers[0]}. {problem}. Check that the original model gives "
                "sensible text, or leave the layer whole with modules_to_not_convert."
            )


def _correction(measured: Statistics, damping: float) -> Tensor:
    """The change of weight [N, K] that best undoes the drift, by ridge regression."""
    root = torch.linalg.cholesky(_damp(measured.gram.clone(), measured.tokens, damping))
    return torch.cholesky_solve(measured.drift, root).T


def _damp(gram: Tensor, tokens: int, factor: float) -> Tensor:
    """In place. The result is positive definite even if most channels, or all, are always zero."""
    energy = gram.diagonal()
    typical = energy.where(energy > 0, torch.nan).nanmedian().nan_to_num(1)
    energy.mul_(1 + RELATIVE_DAMPING).add_(typical * (factor * len(gram) / tokens))
    return gram
