"""Quantizing a model, block by block, with one block on the device at a time."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from awq.config import GROUP_SIZES, PER_CHANNEL, QuantConfig
from awq.errors import InputError
from awq.formats.gemm import CODES_PER_WORD
from awq.messages import listing
from awq.models.blocks import BlockChain, find_blocks, linear_layers, unsupported
from awq.models.structure import Stage, find_stages
from awq.models.tree import replace, weight_of, working_copy
from awq.modules.linear import QuantLinear
from awq.progress import progress
from awq.quantize.block import BlockQuantizer
from awq.quantize.statistics import Batch

logger = logging.getLogger(__name__)


def plan(model: nn.Module, requested: QuantConfig) -> QuantConfig:
    """Settle the group size and the full names of the layers left whole, from the model's shapes alone."""
    layers = {
        f"{prefix}.{name}": layer
        for prefix, block in find_blocks(model).items()
        for name, layer in linear_layers(block).items()
    }
    if not layers:
        raise unsupported(model, "its blocks have no linear layers")
    patterns = requested.modules_to_not_convert
    for pattern in patterns:
        if not any(_matches(pattern, name) for name, _ in model.named_modules()):
            raise InputError(
                f"modules_to_not_convert has {pattern!r}, which names no module. "
                f"Give whole parts of a name, such as those of {next(iter(layers))}."
            )
    skipped = tuple(name for name in layers if any(_matches(pattern, name) for pattern in patterns))
    layers = {name: layer for name, layer in layers.items() if name not in skipped}
    if not layers:
        raise InputError("modules_to_not_convert leaves no layer to quantize. Name fewer modules.")
    if odd := [name for name, layer in layers.items() if layer.out_features % CODES_PER_WORD]:
        raise InputError(
            f"The AWQ format needs a multiple of {CODES_PER_WORD} outputs, which {listing(odd)} don't have. "
            "Leave them whole with modules_to_not_convert."
        )
    return QuantConfig(_group_size(layers, requested.group_size), skipped)


def checkpoint_size(model: nn.Module, config: QuantConfig) -> int:
    """Bytes of tensors that the planned checkpoint will hold."""
    size = sum(parameter.nbytes for parameter in model.parameters())
    for prefix, block in find_blocks(model).items():
        for name, layer in linear_layers(block).items():
            if f"{prefix}.{name}" not in config.modules_to_not_convert:
                weights = layer.weight.numel()
                groups = weights // config.inputs_per_group(layer.in_features)
                size += (weights + groups) // 2 + groups * 2 - layer.weight.nbytes
    return size


@torch.no_grad()
def quantize_blocks(chain: BlockChain, config: QuantConfig, samples: Sequence[Tensor], device: torch.device) -> None:
    """Quantize a planned model in place, on batches of token ids. If this fails, the model is left as it was."""
    model = chain.model
    probe, probe_calls = chain.probe()
    batches = []
    for input_ids in samples:
        hidden, calls = chain.record(input_ids)
        hidden = hidden.to(device).float()
        batches.append(Batch(hidden, hidden, calls))

    changes: dict[str, nn.Module | Tensor] = {}
    unscaled: dict[str, None] = {}
    with (
        _exact_fp32(),
        torch.autocast(device.type, enabled=False),
        progress("Quantizing", len(chain.blocks), "block") as bar,
    ):
        for index, (prefix, original) in enumerate(chain.blocks.items()):
            block = working_copy(original, device, torch.float32)
            skipped = [name for name in linear_layers(block) if f"{prefix}.{name}" in config.modules_to_not_convert]
            stages = find_stages(model, block, probe.to(device), probe_calls[index].to(device), skipped)
            unscaled.update({name: None for stage in stages if stage.fold is None for name in stage.layers})
            quantizer = BlockQuantizer(prefix, index, block, config, model.dtype)
            quantizer.run(stages, batches)
            changes.update({f"{prefix}.{name}": new for name, new in _results(quantizer, stages, original).items()})
            del block, quantizer  # before the next block is copied
            bar.update()
    if unscaled:
        logger.info("No earlier weight can take a scale for %s, so they were rounded unscaled.", listing(unscaled))
    for name, new in changes.items():
        replace(model, name, new)


def _results(quantizer: BlockQuantizer, stages: Sequence[Stage], original: nn.Module) -> dict[str, nn.Module | Tensor]:
    """What replaces parts of the original block, on its device and in its types."""

    def like_original(name: str) -> nn.Parameter:
        template = original.get_parameter(name)
        return nn.Parameter(quantizer.block.get_parameter(name).to(template), template.requires_grad)

    results: dict[str, nn.Module | Tensor] = {}
    for name, weight in quantizer.weights.items():
        bias = None if original.get_submodule(name).bias is None else like_original(f"{name}.bias")
        results[name] = QuantLinear(weight.to(weight_of(original, name).device), bias)
    for norm in {stage.fold.source for stage in stages if stage.fold} - quantizer.weights.keys():
        for name, _ in original.get_submodule(norm).named_parameters(prefix=norm):
            results[name] = like_original(name)
    return results


def _matches(pattern: str, name: str) -> bool:
    """By whole parts: `layers.1` is not in `layers.10`, nor `gate` in `gate_proj`."""
    return f".{pattern.strip('.')}." in f".{name}." and bool(name)


def _group_size(layers: dict[str, nn.Linear], requested: int | None) -> int:
    fitting = [size for size in GROUP_SIZES if all(layer.in_features % size == 0 for layer in layers.values())]
    if requested == PER_CHANNEL or requested in fitting:
        return requested
    if requested is None and fitting:
        return fitting[0]
    size = requested or min(GROUP_SIZES)
    name, layer = next((name, layer) for name, layer in layers.items() if layer.in_features % size)
    choices = "".join(f"{size}, " for size in fitting) + ("or " if fitting else "")
    raise InputError(
        f"The group size {size} doesn't divide the {layer.in_features} inputs of {name}. "
        f"Use a group size of {choices}-1 for per channel."
    )


@contextmanager
def _exact_fp32() -> Iterator[None]:
    """TF32 keeps 10 bits, too few for a Gram matrix or for checking a fold. The caller's setting is restored."""
    try:
        before = torch.get_float32_matmul_precision()
    except RuntimeError:  # the caller used torch's per-backend switch, which must not be mixed with the global one
        matmul = torch.backends.cuda.matmul
        before, exact = matmul.fp32_precision, "ieee"

        def choose(precision: str) -> None:
            matmul.fp32_precision = precision
    else:
        choose, exact = torch.set_float32_matmul_precision, "highest"
    if before == exact:
        yield
        return
    choose(exact)
    try:
        yield
    finally:
        choose(before)
